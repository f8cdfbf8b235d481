"""Gives each prompt its scorer, and scores both sides' answers."""

from collections.abc import Callable, Sequence
from functools import partial
from pkgutil import resolve_name
from typing import Any, NamedTuple

from gates.common.errors import InputError
from gates.common.text import quoted
from gates.prompts import Prompt, Request
from gates.prompts.source import excerpt
from gates.prompts.tasks import distinct_tasks, written
from gates.tasks.answers import Answer
from gates.tasks.scorers import SCORERS, Test, Unfit, scorer_for


class Task(NamedTuple):
    prompt: int
    scorer: str
    test: Test


class Item(NamedTuple):
    """One prompt or logged document, scored on both sides."""

    name: str
    """Where the user finds it."""
    scorer: str
    right: tuple[bool, bool]
    """Of the baseline, and of the candidate."""
    prompt: Prompt | None = None
    answers: tuple[Answer, Answer] | None = None
    """None, like `prompt`, for a logged document."""


def tasks_of(prompts: Sequence[Prompt], scorer: str) -> list[Task]:
    """One for each distinct prompt with `expected`. Raises `InputError` for one that cannot be scored."""
    own = None if scorer in ("auto", *SCORERS) else _imported(scorer)
    tasks = []
    for index in distinct_tasks(prompts):
        request = prompts[index].request
        name = scorer_for(request.expected) if scorer == "auto" else scorer
        try:
            tasks.append(Task(index, name, partial(_called, own, request) if own else SCORERS[name](request)))
        except Unfit as error:
            raise InputError(
                f"{request.where} expects {excerpt(written(request.expected))}, but the scorer {name} takes "
                f"{error}. Correct it, or set gate.tasks.scorer to one of: {', '.join(SCORERS)}."
            ) from None
    return tasks


def scored(task: Task, prompt: Prompt, baseline: Answer, candidate: Answer) -> Item:
    right = task.test(baseline), task.test(candidate)
    return Item(prompt.request.where, task.scorer, right, prompt, (baseline, candidate))


def _imported(path: str) -> Callable[[str, Any], object]:
    try:
        function = resolve_name(path)
    except Exception as error:  # importing runs the user's module
        cause = f"{type(error).__name__}: {error}"
    else:
        if callable(function):
            return function
        cause = "it cannot be called"
    raise InputError(
        f"gate.tasks.scorer={path} names no scorer ({cause}). Choose one of: auto, {', '.join(SCORERS)}. "
        "Or give your own as module.function, with its folder on PYTHONPATH."
    )


def _called(function: Callable[[str, Any], object], request: Request, answer: Answer) -> bool:
    try:
        right = function(answer.shown, request.expected)
        if right in (True, False):
            return bool(right)
        problem = f"returned {excerpt(str(right))}"
    except Exception as error:
        problem = f"raised {type(error).__name__} ({quoted(str(error))})"
    raise InputError(
        f"The function of gate.tasks.scorer {problem} for {request.where}. Make it take the answer as text "
        "and the expected value, and return True or False."
    )
