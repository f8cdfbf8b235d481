"""Long prompts: invented logbooks, each with a task that rests on something near its start.

Stored baselines rest on these texts: to change one, add a new suite.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from random import Random

SPREAD = 16
"""The longest prompt over the shortest."""
FEWEST_TOKENS_A_LINE = 8
DEEP_SHARES = (5 / 8, 1 / 4)
"""The depths of the deep suite's further prompts, as shares of the first one's.

A fault of position or cache shows at every depth past its onset, so the longest prompt finds it. The second
lies in the same band of depth, so that no one answer decides there, and the third shows where it begins.
"""

NAMES = ("Ada", "Bruno", "Chiara", "Dmitri", "Elif", "Farid", "Greta", "Hana", "Ivo", "Jun", "Kofi", "Lena")
PLACES = ("mill", "harbour", "orchard", "school", "bakery", "quarry", "library", "ferry", "market", "clinic")
THINGS = ("lamps", "ropes", "blankets", "maps", "barrels", "ladders", "kettles", "baskets", "tiles", "oars")
COLOURS = ("red", "green", "blue", "yellow", "white", "black", "grey", "brown")
WEATHER = ("rain", "fog", "frost", "wind", "snow", "hail", "heat")

EVENTS = (
    "{name} carried {count} {colour} {things} to the {place} and came back before dark.",
    "The {weather} kept the {place} closed for {few} hours, so {name} mended the {things}.",
    "{name} counted the {things} at the {place} and found {count}, of which {few} were broken.",
    "A cart from the {place} brought {count} {things}, and {name} signed for them.",
    "{name} paid {count} crowns for {few} {colour} {things}, which the {place} had no use for.",
    "Nobody came to the {place} because of the {weather}. {name} painted the door {colour}.",
    "The {colour} {things} that {name} had lent to the {place} were returned {few} days late.",
    "{name} asked whether the {place} could spare {count} {things} until the {weather} was over.",
)
# Each has its heading, the form of its six lines, and what is asked at the end.
TASKS = (
    (
        "Instructions for the festival:",
        "{number}. {name} must bring {count} {colour} {things} to the {place}.",
        "Repeat all six instructions for the festival, word for word, as a numbered list.",
    ),
    (
        "Debts that are still open:",
        "{number}. {name} owes the {place} {count} crowns for {colour} {things}.",
        "Write a letter to the mayor that lists all six open debts, each with its name, place and amount.",
    ),
    (
        "What the storm destroyed:",
        "{number}. At the {place}, {count} {colour} {things} that belonged to {name}.",
        "Describe in detail all six losses in the storm: where each was, what was lost and whose it was.",
    ),
)


def long_prompt(index: int, longest: int, measure: Callable[[str], int]) -> str:
    """The suite's prompt `index`, cut to its share of `longest` tokens as `measure` counts them.

    Where even a logbook without days is longer than that, it is that logbook.
    """
    target = round(longest * SPREAD ** -_spaced(index))
    logbook, days = _logbook(index, target)
    while days and (length := measure(logbook(days))) > target:
        days = days * target // length
    return logbook(days)


def deep_prompts(depth: int, answer: int, measure: Callable[[str], int]) -> list[str]:
    """Those of the deep suite's long prompts that fit. With its `answer`, the first has `depth` tokens.

    The first one's length determines them all, so a stored file needs to keep only that.
    """

    def fitted(index: int, target: int) -> str | None:
        logbook, most = _logbook(index, target)
        days = bisect_right(range(most + 1), target, key=lambda count: measure(logbook(count))) - 1
        return logbook(days) if days > 0 else None

    if (first := fitted(0, depth - answer)) is None:
        return []
    depths = (int(share * (measure(first) + answer)) for share in DEEP_SHARES)
    return [first, *filter(None, (fitted(index, each - answer) for index, each in enumerate(depths, 1)))]


def _logbook(index: int, tokens: int) -> tuple[Callable[[int], str], int]:
    """The text of logbook `index` by its number of days, and a number of days that passes `tokens`."""
    random = Random(index)
    heading, form, question = TASKS[index % len(TASKS)]
    facts = "\n".join([heading, *(_filled(form, number, random) for number in range(1, 7))])
    share_before = random.random() / 4
    days = [
        _filled("Day {number}: " + _pick(EVENTS, random), number, random)
        for number in range(1, tokens // FEWEST_TOKENS_A_LINE)
    ]

    def logbook(count: int) -> str:
        before = int(count * share_before)
        parts = ("Here is a town's logbook.", "\n".join(days[:before]), facts, "\n".join(days[before:count]))
        return "\n\n".join([*filter(None, parts), f"That is the end of the logbook. {question}"])

    return logbook, len(days)


def _spaced(index: int) -> float:
    """0, 1/2, 1/4, 3/4, 1/8, …: however many are taken from the start, they cover the range evenly."""
    return int(f"{index:b}"[::-1], 2) / 2 ** index.bit_length()


def _pick(choices: Sequence[object], random: Random) -> str:
    """Of a seeded generator's methods, Python keeps only `random` the same in every version."""
    return str(choices[int(random.random() * len(choices))])


def _filled(form: str, number: int, random: Random) -> str:
    words = {"name": NAMES, "place": PLACES, "things": THINGS, "colour": COLOURS, "weather": WEATHER}
    picked = {key: _pick(choices, random) for key, choices in words.items()}
    count, few = _pick(range(10, 100), random), _pick(range(2, 10), random)
    return form.format(number=number, count=count, few=few, **picked)
