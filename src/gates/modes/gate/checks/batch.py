"""The batch check: rows of different lengths, decoded together, give what each gives alone."""

import random
from collections.abc import Sequence
from itertools import cycle, islice
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from gates.common.errors import InputError
from gates.common.progress import progress
from gates.common.text import counted
from gates.compare.measures import finite_or_none, relative_l2, same_bits
from gates.engines.engine import Engine
from gates.engines.protocols import Generated, Session, Step, Tokens
from gates.kernels.contract import PAGE
from gates.modes.gate.checks.spec import CheckSpec, Need, Outcome
from gates.modes.gate.observations import Observations, SideRecord
from gates.modes.gate.paths import answers_on, sample
from gates.results.batch import BatchCheck, BatchSide
from gates.sides.job import Job
from gates.sides.side import Side
from gates.sides.workload import Workload

if TYPE_CHECKING:
    from gates.engines.server.remote import Remote

STEPS = 4
"""A graph is replayed from the second step, and the first row enters a new page at the third."""
MAX_RELATIVE_L2 = 0.1
# Each row costs a prefill and its steps twice over, which takes seconds on the CPU.
CPU_ROWS, CPU_LENGTH = 3, 256
_NOT_FINITE = "its logits are not finite"


def rows_for(job: Job, side: Side) -> list[list[int]]:
    batch_size = job.settings.generation.batch_size
    return batch_rows(job.usual_tokens, batch_size, job.model.context, job.vocab_size, side.device)


def batch_rows(
    prompts: Tokens, batch_size: int, context: int, vocab_size: int, device: torch.device
) -> list[list[int]]:
    """At least two rows, made from the ends of the prompts: a short one, then the longest, then others."""
    on_cpu = device.type == "cpu"
    count = max(2, min(batch_size, CPU_ROWS) if on_cpu else batch_size)
    longest = min(context - STEPS, CPU_LENGTH) if on_cpu else context - STEPS
    if longest < 2:
        raise InputError(
            f"The batch check needs a context of {STEPS + 2} tokens, but the model has {context}. "
            "Use another model."
        )
    sources = [prompts[0], max(prompts, key=len), *islice(cycle(reversed(prompts)), count - 2)]
    filler = random.Random(0)  # a repeated token would hide attention that reads the wrong position
    rows: list[list[int]] = []
    for source in sources:
        wanted = min(len(source) if rows else PAGE - 2, longest)
        taken = {len(row) for row in rows}
        nearby = range(max(1, wanted - count), min(longest, wanted + count) + 1)
        length = min((each in taken, abs(each - wanted), each) for each in nearby)[-1]
        rows.append([*filler.choices(range(vocab_size), k=max(0, length - len(source))), *source[-length:]])
    return rows


def batch_side(engine: Engine, rows: Tokens, context: int, known: Sequence[str] = ()) -> BatchSide:
    """`known` are the problems that its generation showed."""
    lengths, slots = [len(row) for row in rows], list(range(len(rows)))
    together = engine.open([length + STEPS for length in lengths])
    batched = _run(together, together.prefill_many(slots, rows, STEPS))
    alone = engine.open([max(lengths) + STEPS])
    singles = [
        _run(alone, alone.prefill(0, row, STEPS), fed=batched.tokens[:, slot : slot + 1])
        for slot, row in enumerate(rows)
    ]
    errors, identical, argmax_equal, sampler_equal = [], True, True, True
    for slot, single in enumerate(singles):  # only now does the host wait for the device
        ours, theirs = single.logits[:, 0], batched.logits[:, slot]  # [steps, vocab]
        errors.append(relative_l2(ours, theirs))
        identical &= (same := bool(same_bits(ours, theirs).all()))
        best = ours.cpu().numpy().argmax(1).tolist()
        batched_best = best if same else theirs.cpu().numpy().argmax(1).tolist()
        argmax_equal &= best == batched_best
        sampler_equal &= [best, batched_best] == [
            single.tokens[:, 0].tolist(),
            batched.tokens[:, slot].tolist(),
        ]
    error = finite_or_none(torch.cat(errors).max().item())

    replays = together.graph_replays[len(rows)]
    replayed = replays > 0 and alone.graph_replays[1] > 0
    crossed = any((length - 1) // PAGE != (length + STEPS - 1) // PAGE for length in lengths)
    if error is None:
        problems = {_NOT_FINITE: True}
    else:
        problems = {
            f"batching moves its logits by a relative L2 of {error:.3g}": error > MAX_RELATIVE_L2,
            "batching changes an argmax": not argmax_equal,
            "batching changes bits that its kernels promise to keep": engine.invariant and not identical,
            "its sampler disagrees with the host's argmax": not sampler_equal,
            "it replayed no CUDA graph": engine.graphs and not replayed,
            "no row crossed a page boundary": context > PAGE and not crossed,
        }
    problems |= dict.fromkeys(known, True)
    return {
        "passed": not any(problems.values()),
        "bit_identical": identical and error is not None and not known,
        "invariant": engine.invariant,
        "relative_l2": error,
        "argmax_equal": argmax_equal,
        "sampler_equal": sampler_equal,
        "lengths": lengths,
        "steps": STEPS,
        "graph_replays": replays if engine.graphs else None,
        "problems": [problem for problem, found in problems.items() if found],
    }


def _run(session: Session, first: Step, fed: Tensor | None = None) -> Step:
    """After the prefill `first`, decode `fed` or else greedily. Logits are [STEPS + 1, rows, vocab]."""
    steps = [first.copy()]
    for step in range(STEPS):
        tokens = steps[-1].tokens if fed is None else fed[step]
        steps.append(session.decode(list(range(len(tokens))), tokens).copy())
    return Step(*map(torch.stack, zip(*steps, strict=True)))


def _server_side(
    server: "Remote", workload: Workload, generated: Sequence[Generated], chosen: list[int]
) -> BatchSide:
    """A server has no logits to compare, so the `chosen` prompts' tokens are, alone and among others."""
    was_alone = server.paths.get("alone", {}).get(chosen[0]) is generated[chosen[0]]
    again = answers_on(
        server, "under_load" if was_alone or len(generated) == 1 else "alone", workload, chosen
    )
    pairs = [(generated[index], each) for index, each in zip(chosen, again, strict=True)]
    differing, finite = sum(before != after for before, after in pairs), all(each.finite for each in again)
    problem = f"its tokens alone and concurrently differ on {differing} of {counted(len(chosen), 'prompt')}"
    return {
        "passed": finite and not differing,
        "bit_identical": not differing and all(_same_logprobs(*pair) for pair in pairs),
        "invariant": False,
        "relative_l2": None,
        "argmax_equal": not differing,
        "sampler_equal": not server.findings.not_greedy,
        "lengths": [len(workload.prompts[index]) for index in chosen],
        "steps": workload.settings.max_new_tokens,
        "graph_replays": None,
        "problems": [_NOT_FINITE] if not finite else [problem] if differing else [],
        "differing": differing,
    }


def _same_logprobs(first: Generated, second: Generated) -> bool:
    return first.top is not None and second.top is not None and first.top.logprobs.equal(second.top.logprobs)


def batch_check(baseline: BatchSide, candidate: BatchSide, invariant_servers: bool = False) -> BatchCheck:
    """A server's tokens may vary with its load, unless `invariant_servers`. A NaN fails in any case."""
    sides = {"baseline": baseline, "candidate": candidate}
    excused = [
        name
        for name, side in sides.items()
        if "differing" in side and not invariant_servers and _NOT_FINITE not in side["problems"]
    ]
    sentences = [
        f"The {name} {'varies, which decides nothing here' if name in excused else 'fails'}: "
        f"{'; '.join(side['problems'])}."
        for name, side in sides.items()
        if side["problems"]
    ]
    inexact = [
        f"the {name}'s differ by a relative L2 of up to {side['relative_l2']:.2g}"
        for name, side in sides.items()
        if side["passed"] and not side["bit_identical"] and "differing" not in side
    ]
    if inexact and not sentences:
        sentences.append(f"Batched logits keep their argmax but not their bits: {', and '.join(inexact)}.")
    sentences += [
        f"The {name} gives the same tokens alone and concurrently, "
        f"on {counted(len(side['lengths']), 'prompt')}."
        for name, side in sides.items()
        if side["passed"] and "differing" in side
    ]
    return {
        "passed": all(side["passed"] or name in excused for name, side in sides.items()),
        "decides": True,
        "summary": " ".join(sentences)
        or "On both sides, a row's logits are bit-identical alone and in a batch.",
        "bit_identical": baseline["bit_identical"] and candidate["bit_identical"],
        "baseline": baseline,
        "candidate": candidate,
    }


def _judge(seen: Observations, decides: bool) -> Outcome:
    baseline, candidate = (_side(seen, record) for record in seen.records)
    return Outcome(batch_check(baseline, candidate, seen.gate.batch_invariant))


def _side(seen: Observations, record: SideRecord) -> BatchSide:
    job, policy = seen.job, record.side.policy
    if not policy.remote:
        with progress(f"Checking the {record.side.name}'s batch invariance"):
            return batch_side(record.engine, rows_for(job, record.side), job.model.context, record.problems)
    server, total = cast("Remote", record.runner), len(job.prompts)
    if server.live:
        count = policy.server.alone_prompts or (total if seen.gate.batch_invariant else None)
        server.findings.batch = _server_side(server, job.workload, record.sequences, sample(total, count))
    if server.findings.batch is None:
        raise InputError(f"recording={policy.recording} holds no batch check. Record it again.")
    return server.findings.batch


CHECK = CheckSpec("batch", _judge, Need.TOKENS | Need.RUNNERS, placeholder={"bit_identical": None})
