"""The requests of the chat check: a sample of the run's own, and built-in ones for what a log lacks."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import chain, zip_longest

from gates.engines.server.client import Body

# Open questions, whose answers leave a sampler many choices. The two counts have no common factor.
_FORMS = (
    "Tell a long story about {}.",
    "Write a rambling letter to an old friend about {}.",
    "Invent a diary entry about {}.",
    "Describe a strange dream about {}.",
    "Make up some village gossip about {}.",
)
_SUBJECTS = (
    *("a ferry", "an orchard", "a locksmith", "the last tram", "a flooded cellar", "two rival bakers"),
    *("a lost glove", "a night market", "an old radio", "a stubborn goat", "the first snow", "a map"),
    "a piano tuner",
)
_CITIES = ("Lima", "Oslo", "Accra", "Hanoi")

END = "end"
"""The probe that forces the end token. It takes a logit bias, which a healthy server may refuse."""
MANY_BYTES = "Copy this line and nothing else: 潮汐 🦑 ǅ 𝔘 🧭"
"""Most tokenizers split some of these characters into several tokens."""


def _object(**properties: Body) -> Body:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def _tool(name: str, description: str, parameters: Body) -> Body:
    function = {"name": name, "description": description, "parameters": parameters, "strict": True}
    return {"type": "function", "function": function}


# Every value is one of a few, so that a grammar ends even a small model's answer soon.
_CITY = {"type": "string", "enum": list(_CITIES)}
_TOOLS = (
    _tool("get_weather", "The weather in a city", _object(city=_CITY)),
    _tool("get_time", "The time here", _object()),
)
_OPENINGS = ("", "Hello. ", "Quick question. ", "Use a tool. ", "I need to know. ")
SCHEMA_FORMAT = {
    "type": "json_schema",
    "json_schema": {"name": "trip", "strict": True, "schema": _object(city=_CITY, far={"type": "boolean"})},
}


def question(text: str) -> Body:
    return {"messages": [{"role": "user", "content": text}]}


def open_question(number: int) -> Body:
    return question(_FORMS[number % len(_FORMS)].format(_SUBJECTS[number % len(_SUBJECTS)]))


def tool_request(number: int, choice: str) -> Body:
    """`choice` is `auto`, `required` or `named`. Every other request needs the tool with no arguments."""
    asked = (f"What is the weather in {_CITIES[number // 2 % len(_CITIES)]}?", "What time is it?")[number % 2]
    request = question(_OPENINGS[number % len(_OPENINGS)] + asked) | {"tools": list(_TOOLS)}
    if choice == "named":
        name = _TOOLS[number % 2]["function"]["name"]
        return request | {"tool_choice": {"type": "function", "function": {"name": name}}}
    return request | ({"tool_choice": choice, "parallel_tool_calls": False} if choice == "required" else {})


def format_request(number: int) -> Body:
    """The question does not ask for JSON, so only a server that enforces the format gives it."""
    text = f"Is {_CITIES[number % len(_CITIES)]} far from here?"
    return question(text) | {"response_format": SCHEMA_FORMAT if number else {"type": "json_object"}}


def sample_of(requests: Mapping[int, Body], each_kind: int, most: int) -> list[int]:
    """The numbers of some requests of each kind, evenly spread. A kind is a set of fields and of roles."""
    kinds = defaultdict(list)
    for number, request in requests.items():
        roles = {message["role"] for message in request["messages"]}
        kinds[frozenset([*request, *roles])].append(number)
    spread = []
    # The rarest fields first, in case there are more kinds than places.
    for kind in sorted(kinds, key=lambda kind: -len(kind & {"tools", "response_format", "stop"})):
        numbers, count = kinds[kind], min(each_kind, len(kinds[kind]))
        spread.append([numbers[index * len(numbers) // count] for index in range(count)])
    in_turns = [number for number in chain.from_iterable(zip_longest(*spread)) if number is not None]
    return sorted(in_turns[:most])
