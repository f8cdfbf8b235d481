"""Advances two sides in turn, and compares them at each breakpoint."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from gates.modes.trace import metrics
from gates.modes.trace.columns import Columns
from gates.modes.trace.sides import Script, Traceable
from gates.modes.trace.stepper import Output, Stepper
from gates.results.trace import Breakpoint, Difference, Failure, FailureKind, place_name

PRODUCTS = ("embedding", "qkv", "attn_out", "gate_up", "down", "logits")


@dataclass(frozen=True)
class Pairing:
    reference: Traceable
    candidate: Traceable
    script: Script
    isolate: bool

    @property
    def ops(self) -> frozenset[str]:
        return self.reference.ops & self.candidate.ops

    @property
    def chunk(self) -> int | None:
        """Both sides must cut prefill alike: as the candidate does, if the reference can."""
        return self.candidate.chunk if self.reference.chunk else None

    @property
    def shared_logits(self) -> int | None:
        """The number of ids that both sides have, where one pads its vocabulary with further rows."""
        ours, theirs = self.reference.vocab_size, self.candidate.vocab_size
        return min(ours, theirs) if ours and theirs and ours != theirs else None

    @contextmanager
    def steppers(self) -> Iterator[tuple[Stepper, Stepper]]:
        with (
            Stepper(self.reference, self.script, self.ops, self.chunk, self.shared_logits) as reference,
            Stepper(self.candidate, self.script, self.ops, self.chunk, self.shared_logits) as candidate,
        ):
            yield reference, candidate

    def outputs(
        self, reference: Stepper, candidate: Stepper, on_step: Callable[[], object]
    ) -> Iterator[tuple[Output | None, Output | None]]:
        """None stands for a side that has ended its step before the other."""
        for _ in range(self.script.last_step + 1):
            ours, theirs = reference.advance(), candidate.advance()
            while ours or theirs:
                yield ours, theirs
                replacement = None
                if self.isolate and ours and theirs and _mismatch(ours, theirs) is None:
                    replacement = None if torch.equal(ours.values, theirs.values) else ours.values
                ours, theirs = ours and reference.advance(), theirs and candidate.advance(replacement)
            on_step()


@dataclass
class Alignment:
    breakpoints: list[Breakpoint] = field(default_factory=list)
    first_difference: Difference | None = None
    first_failure: Failure | None = None
    mismatch: Failure | None = None
    """The structural mismatch that ended the comparison, which need not be the first failure."""
    columns: dict[tuple[str, int | None], Columns] = field(default_factory=dict)
    """By op and layer, for the products of an isolated trace."""


def run_aligner(
    pairing: Pairing, limits: Mapping[str, float], keep_going: bool, on_step: Callable[[], object]
) -> Alignment:
    found = Alignment()
    with pairing.steppers() as steppers:
        for ours, theirs in pairing.outputs(*steppers, on_step):
            found.mismatch = _mismatch(ours, theirs)
            if found.mismatch or not (ours and theirs):
                found.first_failure = found.first_failure or found.mismatch
                break
            point, missed = metrics.compare(ours, theirs, limits)
            found.breakpoints.append(point)
            if pairing.isolate and ours.op in PRODUCTS:
                columns = found.columns.setdefault((ours.op, ours.layer), Columns(ours.values.shape[1]))
                columns.add(ours.values, theirs.values)
            differs = point["reference"]["checksum"] != point["candidate"]["checksum"]
            if differs and found.first_difference is None:
                found.first_difference = metrics.first_difference(ours, theirs)
            failure = _not_finite(ours, theirs)
            if failure is None and missed is not None:
                failure = _failure(ours, "limit", point["position"], missed)
            point["passed"] = failure is None
            found.first_failure = found.first_failure or failure
            if failure and not keep_going:
                break
    return found


def _failure(output: Output, kind: FailureKind, position: int | None, what: str) -> Failure:
    where = f"{place_name(output.op, output.layer)}, step {output.step}"
    where += "" if position is None else f", position {position}"
    return {**output.place, "kind": kind, "position": position, "message": f"{where}: {what}"}


def _not_finite(ours: Output, theirs: Output) -> Failure | None:
    for name, output in (("candidate", theirs), ("reference", ours)):
        if (broken := ~output.values.isfinite()).any():
            row, column = metrics.first_true(broken)
            what = f"the {name} has {float(output.values[row, column])} in column {column}"
            return _failure(output, "not_finite", output.position + row, what)
    return None


def _mismatch(ours: Output | None, theirs: Output | None) -> Failure | None:
    if ours is None:
        return theirs and _failure(theirs, "ran_on", None, "the candidate runs on after the reference's end")
    if theirs is None:
        return _failure(ours, "ended_early", None, "the candidate ends its step before this breakpoint")
    if (ours.op, ours.layer) != (theirs.op, theirs.layer):
        return _failure(ours, "order", None, f"the candidate is at {place_name(theirs.op, theirs.layer)}")
    if ours.values.shape != theirs.values.shape:
        shapes = f"{list(theirs.values.shape)}, and the reference's is {list(ours.values.shape)}"
        return _failure(ours, "shape", None, f"the candidate's shape is {shapes}")
    return None
