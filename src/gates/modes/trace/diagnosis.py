"""Names the likely causes of a divergence, from the tensors where the error began."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from gates.checkpoint.spec import ModelSpec
from gates.formats.fp8_cache import Fp8Cache
from gates.modes.trace import patterns
from gates.modes.trace.aligner import PRODUCTS, ROUNDING, Alignment, Pairing
from gates.modes.trace.attention_patterns import attention_fault, heads_of, rope_fault
from gates.modes.trace.evidence import Evidence, Key, NotFinite, gather
from gates.modes.trace.expert_patterns import experts_fault, stray_in_run
from gates.modes.trace.metrics import WORST_ROW_FACTOR, first_true
from gates.modes.trace.patterns import Finding, Pair, cause_at
from gates.modes.trace.sides import FP8_CACHE
from gates.modes.trace.unseen import inherits, with_unseen
from gates.results.trace import Breakpoint, Cause, OpLocation, place_name

JUMP = 3
"""An op stands out where its error is this many times the largest before it."""
_MOST_JUMPS = 3
_ROWS_KEPT = 1024
_MAGNIFIED = 20
_FP32_ROUNDING = 1e-4
_FP16_MAX = 65504


def _error(point: Breakpoint) -> float:
    """A breakpoint's relative L2, or the worst row's share if that is nearer to the limit."""
    if point["relative_l2"] is None or point["worst_row_relative_l2"] is None:
        return math.inf
    return max(point["relative_l2"], point["worst_row_relative_l2"] / WORST_ROW_FACTOR)


def _allowed(pairing: Pairing, point: Breakpoint) -> float:
    """The error that the formats explain at a breakpoint. A decode step's single row scatters more."""
    return pairing.allowed_error(point) * (2 if point["step"] else 1)


def _until_failure(breakpoints: Sequence[Breakpoint]) -> Sequence[Breakpoint]:
    end = next((index + 1 for index, point in enumerate(breakpoints) if not point["passed"]), None)
    return breakpoints[:end]


def _jumps(breakpoints: Sequence[Breakpoint]) -> list[Breakpoint]:
    jumps, largest = [], 0.0
    for point in breakpoints:
        if _error(point) > JUMP * largest:
            jumps.append(point)
        largest = max(largest, _error(point))
    return jumps


def find_suspects(pairing: Pairing, alignment: Alignment) -> list[Breakpoint]:
    """The places whose tensors a diagnosis needs."""
    return [*_leading_to_failure(alignment), *_outliers(pairing, alignment)]


def _outliers(pairing: Pairing, alignment: Alignment) -> list[Breakpoint]:
    """The ops whose own error is furthest beyond their formats', wherever the first failure lies."""
    found = _beyond_formats(pairing, alignment)
    own = [each for key, each in found.items() if not inherits(pairing, *key, found)]
    return [point for _, point in sorted(own, key=lambda each: -each[0])[:_MOST_JUMPS]]


def _beyond_formats(pairing: Pairing, alignment: Alignment) -> dict[Key, tuple[float, Breakpoint]]:
    """The ops of an isolated trace whose error exceeds their formats': the factor, and the first place."""
    phases: dict[tuple[str, int | None, bool], list[Breakpoint]] = defaultdict(list)
    for point in alignment.breakpoints if pairing.isolate else ():
        if point["relative_l2"] is not None:
            phases[point["op"], point["layer"], point["step"] > 0].append(point)
    found: dict[Key, tuple[float, Breakpoint]] = {}
    for (op, layer, _), points in phases.items():
        allowed = _allowed(pairing, points[0])
        if (excess := statistics.median(point["relative_l2"] or 0 for point in points) / allowed) > 1:
            found.setdefault((op, layer), (excess, next(each for each in points if _error(each) > allowed)))
    return found


def _leading_to_failure(alignment: Alignment) -> list[Breakpoint]:
    """The first failure, then the jumps that led to it: a fault may start within the limit."""
    breakpoints = _until_failure(alignment.breakpoints)
    suspects = _jumps(breakpoints)[-_MOST_JUMPS:]
    suspects += [point for point in breakpoints[-1:] if not point["passed"] and point not in suspects]
    # An op that is wrong in several steps is a suspect in the first of them.
    return list({(point["op"], point["layer"]): point for point in reversed(suspects)}.values())


def diagnose(pairing: Pairing, alignment: Alignment, evidence: Evidence) -> list[Cause]:
    failure, causes = alignment.first_failure, []
    if failure is None or failure["kind"] == "limit":
        causes += _numeric_causes(pairing, alignment, evidence)
    if evidence.not_finite is not None:
        causes.append(_not_finite(evidence.not_finite))
    elif failure is not None and failure["kind"] == "not_finite":
        causes.append(cause_at(failure, _NOT_REPEATED))
    if (mismatch := alignment.mismatch) is not None:
        text = (
            "the sides stop running the same ops: compare their layer counts and sizes, and the breakpoints "
        )
        cause = cause_at(mismatch, Finding("structure", text + "that each names"))
        causes.insert(0 if mismatch is failure else len(causes), cause)
    return causes


def all_faults(pairing: Pairing, alignment: Alignment) -> list[Cause]:
    """The causes other than noise in an isolated trace that ran to its end.

    `diagnose` looks at the few ops that stand out most, which may all be noisy and healthy. So every other
    op past the limit is examined too, a few in each run, since their tensors must be kept.
    """

    def evidence_for(points: Sequence[Breakpoint]) -> Evidence:
        return gather(pairing, points, alignment.layers, lambda: None)

    causes = diagnose(pairing, alignment, evidence_for(find_suspects(pairing, alignment)))
    faults = [cause for cause in causes if cause["kind"] != "noise"]
    failed = sorted((point for point in alignment.breakpoints if not point["passed"]), key=_error)
    worst = list({(point["op"], point["layer"]): point for point in failed}.values())
    count = max(_MOST_JUMPS, _ROWS_KEPT // len(pairing.script.tokens))
    while worst and not faults:
        points, worst = worst[-count:], worst[:-count]
        evidence = evidence_for(points)
        for point in reversed(points):
            finding = _examine(pairing, point, 0.0, evidence)
            if finding is not None and finding.kind != "noise":
                faults.append(cause_at(point, finding))
            elif not _rounds_otherwise(pairing.formats_at(point)):
                text = f"both sides have the same formats, but this op alone is off by {_error(point):.2g}"
                faults.append(cause_at(point, Finding("unknown", text)))
    return faults[:_MOST_JUMPS]


_NOT_REPEATED = Finding(
    "nondeterminism", "a second run did not repeat the error: a race, memory that was never set, or dropout"
)


def _numeric_causes(pairing: Pairing, alignment: Alignment, evidence: Evidence) -> list[Cause]:
    breakpoints = _until_failure(alignment.breakpoints)
    causes = []
    for suspect in _leading_to_failure(alignment):
        inherited = max(map(_error, breakpoints[: breakpoints.index(suspect)]), default=0.0)
        finding = _examine(pairing, suspect, inherited, evidence)
        if finding is not None and finding.kind != "noise":
            causes.append(cause_at(suspect, finding))
    if pairing.isolate:
        causes, breakpoints = _with_own_faults(causes, pairing, alignment, evidence), alignment.breakpoints
    # An op that only magnifies the error of an earlier one tells nothing, once that one is explained.
    causes = [cause for cause in causes if cause["kind"] not in ("unknown", "rope_or_cache")] or causes
    return causes or ([noise_cause(pairing, breakpoints)] if _jumps(breakpoints) else [])


def _with_own_faults(
    causes: list[Cause], pairing: Pairing, alignment: Alignment, evidence: Evidence
) -> list[Cause]:
    """Adds the faults of an isolated trace, in which each op is judged alone, also past the first failure."""
    found = {(cause["op"], cause["layer"]): cause for cause in causes}
    for point in _outliers(pairing, alignment):
        finding = _examine(pairing, point, 0.0, evidence)
        if finding is not None and finding.kind != "noise":
            found.setdefault((point["op"], point["layer"]), cause_at(point, finding))
    last = {(point["op"], point["layer"]): point for point in alignment.breakpoints}
    beyond = _beyond_formats(pairing, alignment)
    for key, columns in alignment.columns.items():
        vague = (
            found[key]["kind"] in ("weights", "weight_scales") if key in found else len(found) < _MOST_JUMPS
        )
        if not vague or inherits(pairing, *key, beyond):
            continue
        point = last[key]
        if finding := stray_in_run(pairing, alignment, point) or columns.fault(pairing.allowed_error(point)):
            place: OpLocation = found.get(key) or {"op": key[0], "layer": key[1], "step": 0}
            found[key] = cause_at(place, with_unseen(pairing, place, finding))
    return list(found.values())


def _examine(pairing: Pairing, suspect: Breakpoint, inherited: float, evidence: Evidence) -> Finding | None:
    """The fault at a suspect op. None where the op only adds noise to the error that it inherited."""
    error, script = _error(suspect), pairing.script
    whole = evidence.pairs.get((suspect["op"], suspect["layer"]))
    again = [] if whole is None else whole.errors[whole.positions == suspect["position"]].tolist()
    if whole is None or not again or not again[0] >= error / 2:
        return _NOT_REPEATED if error > ROUNDING else None
    # Rounding noise has a long tail: now and then one token's is magnified, where large terms cancel.
    same_phase = whole.errors[(whole.positions >= script.prefilled) == (suspect["step"] > 0)]
    rare = same_phase.nanmedian() < again[0] / JUMP
    magnified = rare and again[0] < _MAGNIFIED * inherited and suspect["op"] not in ("rope", "attention")
    if magnified and suspect["op"] != "experts":  # an expert has few of the tokens
        return None
    # Rows of later steps count too, where they are wrong.
    finite = (whole.reference + whole.candidate).isfinite().all(1)
    later = whole.positions >= script.span(suspect["step"]).start
    wrong = whole.rows(finite & later & (whole.errors >= again[0] / 10))
    finding = None
    if suspect["op"] == "experts" and again[0] > max(JUMP * inherited, ROUNDING):
        finding = experts_fault(pairing, suspect, wrong, evidence)
    if finding is None and not magnified:
        finding = _pattern(pairing, suspect, wrong, evidence)
        if finding is None and error > JUMP * inherited:
            finding = _by_size(pairing, suspect, wrong, whole)
    return finding and with_unseen(pairing, suspect, finding)


def _pattern(pairing: Pairing, suspect: Breakpoint, wrong: Pair, evidence: Evidence) -> Finding | None:
    op, layer, spec = suspect["op"], suspect["layer"], pairing.spec
    if finding := patterns.few_elements(wrong):
        return finding
    if _error(suspect) < _FP32_ROUNDING:
        return None
    qkv, rope, attention = (evidence.pairs.get((name, layer)) for name in ("qkv", "rope", "attention"))
    heads = heads_of(spec, layer)
    finding = (
        (patterns.soft_cap(wrong) if op == "logits" else None)
        or patterns.scaled_rows(wrong, op, _norm_input(spec, suspect, wrong.positions, evidence))
        or patterns.swapped_parts(wrong, op, attention.reference.shape[1] if attention else None)
        or (rope_fault(wrong, heads) if op == "rope" else None)
    )
    if finding is None and op == "attention" and qkv and rope and attention:
        if pairing.isolate:  # the candidate read the reference's values
            qkv = qkv._replace(candidate=qkv.reference)
        return attention_fault(wrong, qkv, rope, attention, _fp8_cache(pairing, suspect), heads)
    if finding is None and (op in PRODUCTS or op.endswith("norm")):
        return patterns.scaled_columns(wrong, op) or patterns.shifted_columns(wrong)
    return finding


def _fp8_cache(pairing: Pairing, place: OpLocation) -> Fp8Cache | None:
    """The scales of the candidate's cache at an attention op. None for a bf16 cache."""
    model = pairing.candidate.model
    if model is None or place["layer"] is None or pairing.formats_at(place)[1] != FP8_CACHE:
        return None
    scales = model.quant_config.cache_scales
    return scales.get(place["layer"], Fp8Cache()) if isinstance(scales, Mapping) else Fp8Cache()


def _norm_input(
    spec: ModelSpec | None, suspect: OpLocation, positions: Tensor, evidence: Evidence
) -> Tensor | None:
    if not suspect["op"].endswith("norm"):
        return None
    parts = [(evidence.stream_before(suspect["layer"]), 1.0)]
    if suspect["op"] == "mlp_norm":
        if spec and spec.output_norms:  # what joins the residual has no breakpoint
            return None
        parts.append((evidence.pairs.get(("attn_out", suspect["layer"])), spec.update_scale if spec else 1.0))
    rows = [factor * part.at(positions).reference for part, factor in parts if part is not None]
    if len(rows) < len(parts) or any(len(each) != len(positions) for each in rows):
        return None
    return torch.stack(rows).sum(0)


def _by_size(pairing: Pairing, suspect: Breakpoint, wrong: Pair, whole: Pair) -> Finding | None:
    """Names a large error that fits no pattern by its size and place. None where rounding explains it."""
    op, size = suspect["op"], float(wrong.errors.median())
    formats = pairing.formats_at(suspect)
    product = op in PRODUCTS or bool(set(formats) - {None, FP8_CACHE})
    explained = (product or any(formats)) and size <= pairing.allowed_error(suspect)
    if explained or _error(suspect) <= ROUNDING:
        return None
    first = int(wrong.positions[0])
    sees_attention = "attention" in pairing.ops and op not in ("rope", "attention")
    if first > int(whole.positions[0]) == 0 and not sees_attention and op != "experts":
        return Finding(
            "rope_or_cache",
            f"the output is right before position {first} and wrong from there: rope, the attention scale or "
            "the cache, none of which matters to the first token",
        )
    found = f"the error jumps to {_error(suspect):.2g}"
    if not product:
        return Finding("unknown", f"{found} and fits no known fault: look at what this op computes")
    known = " or ".join(sorted({name for name in formats if name}))
    found += f", more than {known or 'quantization'} explains"
    # Unrelated weights also leave a factor for each column, namely 0.
    alike = torch.cosine_similarity(wrong.reference, wrong.candidate).median() > 0.5
    if alike and patterns.column_share(patterns.unscaled(wrong)) > 0.25:
        return Finding(
            "weight_scales",
            f"{found}, and much of it is a factor for each column: the weight's block scales are wrong, "
            "such as transposed or out of order",
        )
    also = {"down": ", or the activation before them", "experts": ", or the activation or the routing"}
    return Finding("weights", f"{found}: the weights, their scales or their layout differ{also.get(op, '')}")


def _rounds_otherwise(formats: Sequence[str | None]) -> bool:
    return len(set(formats) - {None}) > 1 or formats.count(FP8_CACHE) == 1


def noise_cause(pairing: Pairing, breakpoints: Sequence[Breakpoint]) -> Cause:
    differing = [point for point in breakpoints if _error(point) > 0]
    quantized = [point for point in differing if _rounds_otherwise(pairing.formats_at(point))]
    large = [point for point in _jumps(breakpoints) if point["op"] in PRODUCTS and _error(point) > ROUNDING]
    origin, largest = (quantized or large or differing)[0], max(breakpoints, key=_error)
    text, source = f"an error of {_error(origin):.2g} enters with no pattern", "rounding"
    if quantized:
        source = "quantization"
        text += " ({1} against {0})".format(*(name or "none" for name in pairing.formats_at(origin)))
    elif large:
        source = "quantization or rounding"
    if (largest["op"], largest["layer"]) != (origin["op"], origin["layer"]):
        text += f", and reaches {_error(largest):.2g} at {place_name(largest['op'], largest['layer'])}"
    text += f": {source} noise, with no sign of a faulty op"
    if not breakpoints[-1]["passed"] and not pairing.isolate:
        text += " so far (trace.isolate=true trace.keep_going=true checks each op alone, the later ones too)"
    return cause_at(origin, Finding("noise", text))


def _not_finite(found: NotFinite) -> Cause:
    output, before = found.output, found.before
    row, column = first_true(~output.values.isfinite())
    text = f"the {found.side}'s first {float(output.values[row, column])} appears, at position "
    text += f"{output.position + row}, column {column}"
    finite = output.values.nan_to_num(0.0, 0.0, 0.0)
    largest = max(float(each.abs().max()) for each in (finite, before.values if before else finite))
    if output.values.isinf().any() or largest > _FP16_MAX:
        finding = Finding("overflow", f"{text}, beside values up to {largest:.3g}: an overflow begins here")
    else:
        text += (
            ", from finite inputs: a NaN begins here, as from 0 / 0, a bad scale or memory that was never set"
        )
        finding = Finding("not_finite", text)
    return cause_at({"op": output.op, "layer": output.layer, "step": output.step}, finding)
