"""Advances two sides in turn, and compares them at each breakpoint."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from gates.checkpoint.spec import ModelSpec
from gates.formats.registry import BF16_ERROR, expected_error
from gates.modes.trace import metrics
from gates.modes.trace.columns import Columns
from gates.modes.trace.sides import Script, Traceable
from gates.modes.trace.stepper import Output, Stepper
from gates.results.trace import Breakpoint, Difference, Failure, FailureKind, OpLocation, place_name

PRODUCTS = ("embedding", "qkv", "attn_out", "gate_up", "down", "router", "experts", "logits")
"""The ops that read a weight matrix."""
ROUNDING = BF16_ERROR
"""The relative L2 that 16-bit operands can give one op."""
_UNKNOWN_FORMAT_ERROR = 0.15
_EXPERT_FACTOR = 2
"""The factor on a format's error where it passes through gate, up and down."""


@dataclass(frozen=True)
class Pairing:
    """Two sides, the tokens that they read, and how they are run against each other."""

    reference: Traceable
    candidate: Traceable
    script: Script
    isolate: bool
    same_routing: bool = False
    """Once a router's scores are compared, the reference goes on with the candidate's."""

    @property
    def spec(self) -> ModelSpec | None:
        """The architecture, where a side is an engine with a model of a known family."""
        models = self.reference.model, self.candidate.model
        return next((model.spec for model in models if model and model.spec), None)

    @property
    def chosen(self) -> int | None:
        """The number of experts for each token, where the family is known to take the best scores."""
        return self.spec.mixture.chosen if self.spec and self.spec.mixture else None

    @property
    def ops(self) -> frozenset[str]:
        return self.reference.ops & self.candidate.ops

    @property
    def chunk(self) -> int | None:
        """The chunk size of both sides' prefill: the candidate's, if the reference can run in chunks."""
        return self.candidate.chunk if self.reference.chunk else None

    @property
    def shared_logits(self) -> int | None:
        """The number of ids that both sides have, where one pads its vocabulary with further rows."""
        ours, theirs = self.reference.vocab_size, self.candidate.vocab_size
        return min(ours, theirs) if ours and theirs and ours != theirs else None

    def formats_at(self, place: OpLocation) -> list[str | None]:
        """The reference's and the candidate's format at an op. None where it is not known."""
        key = place["op"], place["layer"], "decode" if place["step"] else "prefill"
        return [side.formats.get(key) for side in (self.reference, self.candidate)]

    def allowed_error(self, place: OpLocation) -> float:
        """The relative L2 that rounding and the sides' formats explain at one op."""
        formats = self.formats_at(place)
        if place["op"] not in PRODUCTS and not any(formats):
            return ROUNDING
        error = max(_UNKNOWN_FORMAT_ERROR if name is None else expected_error(name) for name in formats)
        return error * _EXPERT_FACTOR if place["op"] == "experts" and error > ROUNDING else error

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
        """Both sides' outputs at each breakpoint. None stands for a side whose step has already ended."""
        for _ in range(self.script.last_step + 1):
            ours, theirs = reference.advance(), candidate.advance()
            while ours or theirs:
                yield ours, theirs
                for_reference = for_candidate = None
                if ours and theirs and _mismatch(ours, theirs) is None:
                    if self.isolate and not torch.equal(ours.values, theirs.values):
                        for_candidate = ours.values
                    if self.same_routing and ours.op == "router":
                        for_reference = theirs.values
                ours = ours and reference.advance(for_reference)
                theirs = theirs and candidate.advance(for_candidate)
            on_step()


@dataclass
class Routed:
    """Both sides' scores at one `router` breakpoint."""

    index: int
    """The breakpoint's index in the run."""
    reference: Output
    candidate: Output
    errors: torch.Tensor | None = None
    """Each row's relative L2 at the `experts` that follows."""


@dataclass
class Alignment:
    """What one run of both sides found."""

    breakpoints: list[Breakpoint] = field(default_factory=list)
    first_difference: Difference | None = None
    first_failure: Failure | None = None
    mismatch: Failure | None = None
    """The structural mismatch that ended the comparison, which need not be the first failure."""
    columns: dict[tuple[str, int | None], Columns] = field(default_factory=dict)
    """By op and layer, for the products of an isolated trace."""
    routed: list[Routed] = field(default_factory=list)

    @property
    def layers(self) -> int:
        """The number of layers that the comparison reached."""
        return 1 + max((each["layer"] for each in self.breakpoints if each["layer"] is not None), default=-1)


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
            if ours.op == "router":
                found.routed.append(Routed(len(found.breakpoints), ours, theirs))
            elif ours.op == "experts" and found.routed and found.routed[-1].reference[1:4] == ours[1:4]:
                found.routed[-1].errors = metrics.row_errors(ours.values, theirs.values)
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
