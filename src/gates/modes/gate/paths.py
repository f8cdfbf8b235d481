"""A server's answers on each path that a request can take: alone, under load, and from the prefix cache."""

from collections.abc import Callable, Iterable, Sequence
from itertools import cycle, islice
from typing import TYPE_CHECKING, TypeVar, cast

import pandas as pd

from gates.common.progress import progress
from gates.compare.top_k import compare_tops
from gates.engines.protocols import Advance, Generated, Top
from gates.results.paths import PathName
from gates.sides.workload import Workload

if TYPE_CHECKING:
    from gates.engines.server.live import LiveServer
    from gates.engines.server.remote import Remote

PATHS: dict[PathName, str] = {
    "alone": "alone",
    "under_load": "under load",
    "from_cache": "from the prefix cache",
}
SAMPLE = 16
"""The prompts that each path takes at first. Alone, one takes as long as a whole batch."""
LOAD = 32
"""The fewest requests that run at once under load."""
OWN_LIMIT = 0.05
"""The mean KL allowed between a server's answers and its own scoring. docs/method.md has healthy figures."""
_CACHED_AT_ONCE = 4  # llama-server keeps a prompt only until its slot takes another

T = TypeVar("T")


def sample(total: int, count: int | None = None) -> list[int]:
    """The indices of evenly spread prompts."""
    count = min(count or SAMPLE, total)
    return [index * total // count for index in range(count)]


def answers_on(
    server: "Remote", path: PathName, workload: Workload, chosen: Sequence[int]
) -> list[Generated]:
    """The answers to the `chosen` prompts. Each is asked for once, and a recording must hold it already."""
    known = server.paths.setdefault(path, {})
    if missing := [index for index in chosen if index not in known]:
        live = cast("LiveServer", server)

        def generate(part: Workload, _: list[int], advance: Advance, through_cache: bool) -> list[Generated]:
            return live.generate(
                part.prompts, part.settings, part.end_tokens, advance, through_cache=through_cache
            )

        known |= zip(missing, on_path(live, path, workload, missing, generate), strict=True)
    return [known[index] for index in chosen]


def on_path(
    server: "LiveServer",
    path: PathName,
    workload: Workload,
    chosen: list[int],
    send: Callable[[Workload, list[int], Advance, bool], list[T]],
) -> list[T]:
    """Calls `send(workload, indices, advance, through_cache)` so that the `chosen` prompts take `path`."""
    width, groups = 1, [chosen]
    if path == "under_load":  # too few prompts are sent several times
        width, groups = (
            max(LOAD, workload.settings.batch_size),
            [list(islice(cycle(chosen), max(LOAD, len(chosen))))],
        )
    elif path == "from_cache":
        width, groups = (
            _CACHED_AT_ONCE,
            [chosen[i : i + _CACHED_AT_ONCE] for i in range(0, len(chosen), _CACHED_AT_ONCE)],
        )
    found: list[T] = []
    with progress(
        f"Asking {PATHS[path]}", sum(map(len, groups)) * workload.settings.max_new_tokens
    ) as advance:
        for group in groups:
            part = workload.only(group).at_batch(width)
            if path == "from_cache":
                server.generate(part.prompts, part.cut_to(1).settings, part.end_tokens, through_cache=True)
            found += send(part, group, advance, path == "from_cache")
    return found[: len(chosen)]


def against_own_scoring(
    server: "Remote", name: str, workload: Workload, chosen: Sequence[int], answers: Sequence[Generated]
) -> pd.DataFrame:
    """`answers` to the `chosen` prompts against the server's own scoring of them, which `name` is kept by."""
    known = server.paths.setdefault(f"{name}, scored", {})
    if missing := {index: each for index, each in zip(chosen, answers, strict=True) if index not in known}:
        prompts, sequences = workload.only(missing).prompts, [each.tokens for each in missing.values()]
        with progress("Scoring the server's own answers", sum(map(len, sequences))) as advance:
            tops = server.score_top(
                prompts, sequences, workload.settings.batch_size, _tops(missing.values()), advance
            )
        known |= zip(missing, map(Generated, sequences, cycle([True]), tops), strict=True)
    return compare_tops(_tops(known[index] for index in chosen), _tops(answers), workload.end_tokens)


def own_noise(server: "Remote", workload: Workload, answers: Sequence[Generated]) -> float:
    """The mean KL between the run's `answers` and the server's own scoring of them."""
    chosen = sample(len(answers))
    steps = against_own_scoring(server, "run", workload, chosen, [answers[index] for index in chosen])
    return float(steps.kl.mean()) if len(steps) else 0.0


def _tops(answers: Iterable[Generated]) -> list[Top]:
    return [cast(Top, each.top) for each in answers]
