"""The shape of result.json's `trace` section. It is strict JSON: a number that is not finite is None.

Step 0 is prefill, and each later step is one decode step. A position counts tokens from the start of the
sequence. `layer` is None for `embedding`, `final_norm` and `logits`. Token texts may hold anything.
"""

from typing import Literal

from typing_extensions import TypedDict

LAYER_OPS = (
    *("attn_norm", "qkv", "rope", "attention", "attn_out"),
    *("mlp_norm", "gate_up", "down", "layer_output"),
)
OPS = ("embedding", *LAYER_OPS, "final_norm", "logits")
"""Those of a model without experts."""
ROUTED_OPS = ("router", "experts")
ALL_LAYER_OPS = (*LAYER_OPS[:-1], *ROUTED_OPS, "layer_output")
ALL_OPS = ("embedding", *ALL_LAYER_OPS, "final_norm", "logits")

FailureKind = Literal["limit", "not_finite", "shape", "order", "ended_early", "ran_on"]
CauseKind = Literal[
    "structure",
    "not_finite",
    "overflow",
    "nondeterminism",
    "few_elements",
    "norm_epsilon",
    "norm_weight",
    "scale",
    "attention_scale",
    "attention_window",
    "cache",
    "rope_base",
    "rope_pairing",
    "rope_position",
    "rope_or_cache",
    "swapped_parts",
    "weight_scales",
    "weights",
    "bias",
    "soft_cap",
    "routing_tie",
    "routing_weights",
    "expert",
    "noise",
    "unknown",
]


class OpLocation(TypedDict):
    op: str
    layer: int | None
    step: int


class TensorSummary(TypedDict):
    shape: list[int]
    sum: float | None
    rms: float | None
    checksum: str
    """Of every element's bits in fp32."""


class Breakpoint(OpLocation):
    """One op's output on both sides. A row is one token."""

    passed: bool
    position: int
    """Of the row with the largest relative L2."""
    cosine: float | None
    """The mean over the rows."""
    relative_l2: float | None
    """The root mean square of the rows' own."""
    worst_row_relative_l2: float | None
    max_abs_error: float | None
    mean_abs_error: float | None
    reference: TensorSummary
    candidate: TensorSummary


class Difference(OpLocation):
    """The first element whose bits differ."""

    position: int
    column: int
    reference_value: float | None
    candidate_value: float | None
    differing_elements: int
    elements: int


class Failure(OpLocation):
    """For `ran_on`, the candidate's breakpoint. Otherwise the reference's."""

    kind: FailureKind
    position: int | None
    """None for a structural mismatch."""
    message: str
    """One line that names the place, and the limit or the mismatch."""


class LayerError(TypedDict):
    """One op in one layer, over all compared steps."""

    op: str
    layer: int | None
    relative_l2: float | None
    """The largest."""
    passed: bool


class TokenScores(TypedDict):
    token: int
    text: str | None
    reference: float
    candidate: float
    residual: float
    """The candidate's score, less what the linear fit makes of the reference's."""


class LogitsDiagnosis(TypedDict):
    """The last step's logits. The fit is candidate = slope × reference + intercept."""

    step: int
    reference_argmax: TokenScores
    candidate_argmax: TokenScores
    correlation: float | None
    slope: float
    intercept: float
    largest_residuals: list[TokenScores]
    """The ten largest, less any that are 0."""


class Cause(OpLocation):
    """Its place is where the error began, which may lie before the first failure."""

    kind: CauseKind
    sentence: str
    """The cause with its evidence."""


class OpTiming(TypedDict):
    """The time from the breakpoint before, with graphs off and a device sync at each."""

    op: str
    count: int
    mean_us: float
    share: float
    """Of this side's total, from 0 to 1."""


class TracedSide(TypedDict):
    name: str
    device: str
    timings: list[OpTiming]


class Trace(TypedDict):
    aligned: bool
    summary: str
    """The outcome in one line."""
    reference: TracedSide
    candidate: TracedSide
    prompt: int | None
    """None for raw token ids."""
    step: int
    """The last step. Every step up to it is traced."""
    tokens: list[int]
    """All that both sides read. The last `step` of them were decoded one by one."""
    limits: dict[str, float]
    isolated: bool
    compared: int
    """Breakpoints, over all steps."""
    first_difference: Difference | None
    first_failure: Failure | None
    by_layer: list[LayerError]
    """In the order of a pass. Unless the trace kept going, it holds nothing from after the first failure."""
    breakpoints: list[Breakpoint]
    """Those of prefill, of the first failure's step, and of the last compared step."""
    logits: LogitsDiagnosis | None
    """None unless both sides gave finite logits of one size."""
    causes: list[Cause]
    """The likeliest first. Empty where no bit differs."""
    notes: list[str]


def place_name(op: str, layer: int | None) -> str:
    return op if layer is None else f"{op} in layer {layer}"
