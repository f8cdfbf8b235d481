"""The batch check of a server: a prompt gives the same tokens alone as among other requests."""

from collections.abc import Sequence
from dataclasses import replace

from gates.common.errors import InputError
from gates.common.progress import progress
from gates.common.text import counted
from gates.engines.protocols import Generated
from gates.engines.server.live import LiveServer
from gates.engines.server.remote import Remote
from gates.results.batch import BatchSide
from gates.sides.job import Job

REPORTED_PROMPTS = 16
"""Enough where the check decides nothing: alone, a prompt takes as long as a whole batch."""


def served_batch_side(job: Job, remote: Remote, generated: Sequence[Generated]) -> BatchSide:
    """`generated` is what it gave for the run's prompts."""
    if isinstance(remote, LiveServer):
        remote.findings.batch = _compare(job, remote, generated)
    if remote.findings.batch is None:
        raise InputError(f"recording={remote.server['recording']} holds no batch check. Record it again.")
    return remote.findings.batch


def _compare(job: Job, server: LiveServer, generated: Sequence[Generated]) -> BatchSide:
    settings, total = job.settings.generation, len(job.prompts)
    by_default = REPORTED_PROMPTS if job.settings.gate.name == "release" else total
    count = min(server.settings.alone_prompts or by_default, total)
    chosen = [index * total // count for index in range(count)]
    prompts, first = [job.prompts[index].tokens for index in chosen], [generated[index] for index in chosen]
    # Where the run itself sent one request at a time, it is the second pass that must have company.
    copies = 1 if min(settings.batch_size, total) > 1 else 2
    doubled = [prompt for prompt in prompts for _ in range(copies)]
    with progress("Checking batch invariance", len(doubled) * settings.max_new_tokens) as advance:
        again = server.generate(doubled, replace(settings, batch_size=copies), job.model.end_tokens, advance)
    pairs = [(first[index // copies], each) for index, each in enumerate(again)]
    differing = len({index // copies for index, (before, after) in enumerate(pairs) if before != after})
    problem = f"its tokens alone and concurrently differ on {differing} of {counted(count, 'prompt')}"
    return {
        "passed": not differing,
        "bit_identical": not differing and all(_same_logprobs(*pair) for pair in pairs),
        "invariant": False,
        "relative_l2": None,
        "argmax_equal": not differing,
        "sampler_equal": not server.findings.not_greedy,
        "lengths": [len(prompt) for prompt in prompts],
        "steps": settings.max_new_tokens,
        "graph_replays": None,
        "problems": [problem] if differing else [],
        "differing": differing,
    }


def _same_logprobs(first: Generated, second: Generated) -> bool:
    return first.top is not None and second.top is not None and first.top.logprobs.equal(second.top.logprobs)
