"""Times running servers: the waits and speeds that a client sees."""

import operator
import statistics
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle, islice

from gates.common.progress import progress
from gates.engines.protocols import Tokens
from gates.engines.server.api import Drafts, Stream
from gates.engines.server.live import LiveServer
from gates.modes.gate.observations import SideRecord
from gates.modes.gate.timing import PHASES, Phase, Schedule, Timed, spread, timing_row
from gates.results.check import SIDES, SideName
from gates.results.throughput import ServedTiming
from gates.settings.gate import ThroughputSettings
from gates.sides.workload import Workload

CONTEXT, STEPS, REPEATS = 64, 16, 3
"""Short, since a server may be on a CPU, or have users."""
SPECULATIVE_STEPS = 64
"""A drafter needs some of the answer before it pays."""
LEAST_STEP_SECONDS = 1e-4
"""Faster than any server decodes."""


def time_servers(
    records: Sequence[SideRecord], settings: ThroughputSettings, workload: Workload, model_context: int
) -> Timed:
    """Times those of the sides that are running servers."""
    servers = {
        name: each.runner
        for name, each in zip(SIDES, records, strict=True)
        if isinstance(each.runner, LiveServer)
    }
    if not settings.enabled or not servers:
        return Timed([], False, [])
    room = min(model_context, *(each.server["context"] or model_context for each in servers.values()))
    speculative = any(each.speculative for each in servers.values())
    steps = min(settings.steps or (SPECULATIVE_STEPS if speculative else STEPS), room // 2)
    context = min(settings.context or CONTEXT, room - 2 - steps)
    schedule = Schedule(
        (1, max(2, workload.settings.batch_size)), context, steps, settings.repeats or REPEATS
    )
    notes = [
        f"A server's times are a client's, for prompts of {context} tokens and {steps} more after the first: "
        f"medians of {schedule.repeats} repeats, and ± is half of their range."
    ]
    if not (comparable := len(servers) == len(SIDES)):
        notes.append("Speed is compared only between two running servers.")
    return Timed([*_time(servers, workload.prompts, schedule)], comparable, notes)


def _texts(prompts: Tokens, length: int) -> Iterator[list[int]]:
    """Texts of `length` tokens that each end with a whole prompt, so that a real answer follows."""
    text: deque[int] = deque(maxlen=length)
    for prompt in cycle(prompts):
        text.extend(prompt)
        if len(text) == length:
            yield list(text)


def _time(
    servers: Mapping[SideName, LiveServer], prompts: Tokens, schedule: Schedule
) -> Iterator[ServedTiming]:
    """The servers take turns, so that drift hits both alike. The first round warms up."""
    texts = _texts(prompts, schedule.context)
    drafts: dict[tuple[int, SideName], Drafts] = {}
    rounds: dict[tuple[int, SideName], list[list[Stream]]] = {}
    with progress("Timing", len(schedule.batches) * len(servers) * (1 + schedule.repeats)) as advance:
        for batch in schedule.batches:
            before = {name: each.drafts() for name, each in servers.items() if each.speculative}
            for repeat in range(1 + schedule.repeats):
                rows = list(islice(texts, batch))
                for name in sorted(servers, reverse=bool(repeat % 2)):
                    rounds.setdefault((batch, name), []).append(
                        servers[name].stream(rows, 1 + schedule.steps)
                    )
                    advance(1)
            for name, start in before.items():
                drafts[batch, name] = Drafts(*map(operator.sub, servers[name].drafts(), start))
    for (batch, name), (_warm_up, *measured) in rounds.items():
        for phase in PHASES:
            speeds, latencies = zip(*(_figures(each, phase, schedule) for each in measured), strict=True)
            timing: ServedTiming = {
                **timing_row(name, phase, batch, schedule, speeds),
                "latency_seconds": statistics.median(latencies),
                "latency_spread": spread(latencies),
            }
            proposed, accepted = drafts.get((batch, name), Drafts())
            if phase == "decode" and proposed > 0:
                timing["acceptance"] = accepted / proposed
            yield timing


def _figures(streams: Sequence[Stream], phase: Phase, schedule: Schedule) -> tuple[float, float]:
    """Tokens a second of all requests together, and the median request's latency."""
    firsts, lasts = [each.seconds[0] for each in streams], [each.seconds[-1] for each in streams]
    if phase == "prefill":
        return len(streams) * schedule.context / max(firsts), statistics.median(firsts)
    # The tokens of an answer that a proxy held back come all at once, and took its whole time.
    least = LEAST_STEP_SECONDS * schedule.steps
    starts = [first if last - first > least else 0 for first, last in zip(firsts, lasts, strict=True)]
    each_token = [(last - start) / schedule.steps for start, last in zip(starts, lasts, strict=True)]
    return len(streams) * schedule.steps / (max(lasts) - min(starts)), statistics.median(each_token)
