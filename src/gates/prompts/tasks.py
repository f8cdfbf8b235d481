"""The prompts that are tasks: those that carry the answer which is expected."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gates.common.errors import InputError
from gates.prompts.encode import Prompt


def distinct_tasks(prompts: Sequence[Prompt]) -> list[int]:
    """The indices of the prompts with `expected`. A repeat is no further evidence, so it is left out."""
    first: dict[str, int] = {}
    for index, request in enumerate(prompt.request for prompt in prompts):
        if request.expected is not None:
            shape = [request.tools, request.options, request.parameters.get("response_format")]
            asked: Any = prompts[index].tokens or [request.conversation(), *shape]
            first.setdefault(json.dumps(asked, sort_keys=True), index)
    return list(first.values())


def only_tasks(prompts: Sequence[Prompt], file: str | None) -> list[Prompt]:
    """The distinct tasks, with notes on the other prompts."""
    if not (kept := distinct_tasks(prompts)):
        raise InputError(
            f"No prompt in {file} has an answer to be scored against. Give each a key or a column named "
            "expected, or judge these prompts with gate=release."
        )
    plain = sum(prompt.request.expected is None for prompt in prompts)
    left_out = {"have no expected answer": plain, "repeat an earlier one": len(prompts) - plain - len(kept)}
    notes = [
        f"{file}: {count:,} of its prompts {why} and are left out."
        for why, count in left_out.items()
        if count
    ]
    return [replace(prompts[index], notes=(*prompts[index].notes, *notes)) for index in kept]


def written(expected: Any) -> str:
    return expected if isinstance(expected, str) else json.dumps(expected, ensure_ascii=False)
