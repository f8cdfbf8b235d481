"""The paired rule: whether the candidate's drop in accuracy is within `max_drop`, with 95% confidence."""

from collections import Counter
from collections.abc import Iterator, Sequence

from gates.common.text import counted
from gates.compare.accuracy import Paired
from gates.prompts.tasks import written
from gates.results.tasks import ChangedAnswer, TasksCheck, TasksSide
from gates.tasks.scoring import Item

LEAST_ACCURACY = 0.05
"""A baseline that is right no more often than this leaves a broken candidate nothing to lose."""
LEAST_OF_A_SCORER = 20
"""A scorer that accepts none of this many answers of the baseline is taken not to fit them."""
MOST_CHANGED = 100
"""The lost prompts that a result lists, and likewise the gained ones."""
_LOST, _GAINED = (True, False), (False, True)


def tasks_check(items: Sequence[Item], max_drop: float) -> TasksCheck:
    lost, gained = ([item for item in items if item.right == kind] for kind in (_LOST, _GAINED))
    paired = Paired(len(items), len(lost), len(gained))
    baseline, candidate = _side(items, 0), _side(items, 1)
    theirs, ours = baseline["output_tokens"], candidate["output_tokens"]
    low, high = paired.interval()
    check: TasksCheck = {
        "passed": False,
        "decides": True,
        "summary": "",
        "inconclusive": False,
        "prompts_needed": None,
        "max_drop": max_drop,
        "label": " and ".join(dict.fromkeys(item.scorer for item in items)),
        "prompts": len(items),
        "baseline": baseline,
        "candidate": candidate,
        "lost": len(lost),
        "gained": len(gained),
        "drop": paired.drop,
        "interval": [low, high],
        "token_ratio": ours / theirs if ours and theirs else None,
        "changed": list(map(_changed, lost[:MOST_CHANGED] + gained[:MOST_CHANGED])),
    }
    measured = (
        f"Over {counted(len(items), 'prompt')}, accuracy goes from {baseline['accuracy']:.1%} to "
        f"{candidate['accuracy']:.1%}, a drop of {paired.drop:.1%} (95%: {low:.1%} to {high:.1%})"
    )
    limit = f"the limit of {100 * max_drop:g}%"
    if paired.is_beyond(max_drop):
        cut = sum(_failed_at_limit(item, 1) for item in lost)
        cause = f" {cut:,} of the {len(lost):,} lost answers hit the length limit." if cut else ""
        return check | {"summary": f"{measured}, beyond {limit}.{cause}"}
    if doubt := next(_doubts(items, paired, baseline["accuracy"], max_drop), None):
        return check | {"inconclusive": True, "summary": f"{measured}. {doubt}"}
    if paired.is_within(max_drop):
        return check | {"passed": True, "summary": f"{measured}, within {limit}."}
    needed = paired.prompts_needed(max_drop)
    remedy = f"About {needed:,} prompts would settle it." if needed else "More prompts would not settle it."
    summary = f"{measured}, which is not clear of {limit}. {remedy}"
    return check | {"inconclusive": True, "prompts_needed": needed, "summary": summary}


def _doubts(items: Sequence[Item], paired: Paired, accuracy: float, max_drop: float) -> Iterator[str]:
    """The reasons why even a small drop would show nothing. More prompts remove none of them."""
    longer = "Raise generation.max_new_tokens, and any max_tokens in the prompts."
    unfinished = sum(_failed_at_limit(item, 0) for item in items)
    if 2 * unfinished > len(items):
        yield f"That shows little: {unfinished:,} of the baseline's answers are cut off and wrong. {longer}"
    if accuracy <= max(LEAST_ACCURACY, max_drop):
        setting = "gate.tasks.scorer and the expected answers" if items[0].answers else "gate.tasks.filter"
        yield f"That shows nothing, as the baseline gets so few right. Check {setting}."
    working = {item.scorer for item in items if item.right[0]}
    for scorer, count in Counter(item.scorer for item in items).items():
        if count >= LEAST_OF_A_SCORER and scorer not in working:
            yield (
                f"The baseline gets none of the {count:,} prompts right that {scorer} scores, so they can "
                "only hide a drop. Correct them, or leave them out."
            )
    # A candidate that stops sooner wins wherever the baseline is cut off, which could hide what it loses.
    won = sum(item.right == _GAINED and _failed_at_limit(item, 0) for item in items)
    excess = won - sum(item.right == _LOST and _failed_at_limit(item, 1) for item in items)
    without_those = paired._replace(gained=paired.gained - max(0, excess))
    if paired.is_within(max_drop) and not without_those.is_within(max_drop):
        yield f"That rests on {counted(won, 'prompt')} gained where the baseline was cut off. {longer}"


def _failed_at_limit(item: Item, side: int) -> bool:
    return item.answers is not None and item.answers[side].cut and not item.right[side]


def _side(items: Sequence[Item], side: int) -> TasksSide:
    answers = [item.answers[side] for item in items if item.answers]
    lengths = [answer.tokens for answer in answers if answer.tokens is not None]
    return {
        "accuracy": sum(item.right[side] for item in items) / len(items),
        "cut": sum(answer.cut for answer in answers) if answers else None,
        "output_tokens": sum(lengths) if len(lengths) == len(items) else None,
    }


def _changed(item: Item) -> ChangedAnswer:
    changed: ChangedAnswer = {"name": item.name, "lost": item.right == _LOST}
    if item.prompt and item.answers:
        changed["text"], changed["expected"] = item.prompt.text, written(item.prompt.request.expected)
        changed["baseline_text"], changed["candidate_text"] = (answer.shown for answer in item.answers)
    return changed
