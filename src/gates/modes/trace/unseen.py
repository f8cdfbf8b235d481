"""What a family computes between two breakpoints, besides the op that the later one is named after."""

from collections.abc import Collection

from gates.modes.trace.aligner import Pairing
from gates.modes.trace.evidence import Key
from gates.modes.trace.patterns import Finding
from gates.results.trace import OpLocation

_AFTER_RESIDUAL = ("router", "experts", "layer_output")
"""The ops that may read the residual after attention, which has no breakpoint, and so is never replaced."""
# These rest on the op's input being right, which a step without a breakpoint may have spoilt.
_AMBIGUOUS = ("unknown", "weights", "weight_scales", "norm_weight", "scale", "rope_or_cache", "cache")


def with_unseen(pairing: Pairing, place: OpLocation, finding: Finding) -> Finding:
    if finding.kind in _AMBIGUOUS and (steps := _steps(pairing, place["op"], place["layer"])):
        return finding._replace(text=f"{finding.text}. Or it is what has no breakpoint: {', '.join(steps)}")
    return finding


def inherits(pairing: Pairing, op: str, layer: int | None, wrong: Collection[Key]) -> bool:
    """Whether an op may have read a wrong residual even in an isolated trace, given the ops in `wrong`."""
    return op in _AFTER_RESIDUAL and ("mlp_norm", layer) in wrong and bool(_steps(pairing, "mlp_norm", layer))


def _steps(pairing: Pairing, op: str, layer: int | None) -> list[str]:
    if (spec := pairing.spec) is None:
        return []
    mixture = None if layer is None else spec.routed(layer)
    beside, scaled = mixture is not None and mixture.beside_dense, spec.update_scale != 1
    routing = mixture is not None and "router" not in pairing.ops
    steps = {
        "rope": {"the norms of queries and keys": spec.qk_norm},
        "attention": {"the norm of the values": spec.value_norm},
        "mlp_norm": {
            "the norm after attention": spec.output_norms,
            "the factor on attention's output": scaled,
        },
        "down": {"the choice of experts": routing and not beside},
        "router": {"the router's own norm and scale": beside},
        "experts": {"the experts' own norm": beside, "the choice of experts": routing},
        "layer_output": {
            "the choice of experts": routing,
            "what norms the MLP's output": spec.output_norms,
            "the factor on the MLP's output": scaled,
            "the layer's scalar": spec.layer_scales,
        },
        "logits": {"the factor on the logits": spec.logit_scale != 1, "the soft cap": bool(spec.logit_cap)},
    }
    return [step for step, present in steps.get(op, {}).items() if present]
