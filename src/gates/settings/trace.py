"""Settings of `mode=trace`."""

import math
from dataclasses import dataclass

from gates.common.errors import InputError, require_one_of

LIMIT_PRESETS: dict[str, dict[str, float]] = {
    "relative": {"max_relative_l2": 0.05},
    "absolute": {"min_cosine": 0.999, "max_abs_error": 0.1, "max_mean_abs_error": 0.01},
    "exact": {"max_abs_error": 0.0},
}
LIMIT_NAMES = ("max_relative_l2", "min_cosine", "max_abs_error", "max_mean_abs_error")


@dataclass
class TraceSettings:
    prompt: int | None = None
    """The prompt's index. By default the first on which the tokens differ."""
    step: int | None = None
    """The last step to trace, where 0 is prefill. By default the first at which the tokens differ."""
    tokens: list[int] | None = None
    """Token ids to trace in place of a prompt."""
    position: int | None = None
    """How many of `trace.tokens` to prefill. The rest are decoded."""
    reference: str = "baseline"
    """`baseline`, or `transformers` for the baseline's weights run by transformers in fp32."""
    limits: str = "relative"
    """A preset: `relative` (relative L2 up to 0.05), `absolute` or `exact`."""
    max_relative_l2: float | None = None
    """A limit of your own on each op's relative L2 error."""
    min_cosine: float | None = None
    """The same for its cosine similarity."""
    max_abs_error: float | None = None
    """The same for its largest error."""
    max_mean_abs_error: float | None = None
    """The same for its mean error."""
    keep_going: bool = False
    """Go on past the first failure, to show the error in every layer."""
    isolate: bool = False
    """Give each of the candidate's ops the reference's input, so that only its own error shows."""

    def active_limits(self) -> dict[str, float]:
        chosen = {name: value for name in LIMIT_NAMES if (value := getattr(self, name)) is not None}
        return LIMIT_PRESETS[self.limits] | chosen

    def validate(self) -> None:
        require_one_of("trace.reference", self.reference, ("baseline", "transformers"))
        require_one_of("trace.limits", self.limits, LIMIT_PRESETS)
        for name, value in self.active_limits().items():
            if not (math.isfinite(value) and value >= 0):
                raise InputError(f"trace.{name}={value} is no limit. Give a finite number of 0 or more.")
        if self.min_cosine is not None and self.min_cosine > 1:
            raise InputError(f"trace.min_cosine={self.min_cosine} can never be met. Give 1 or less.")
        for name in ("prompt", "step"):
            if (index := getattr(self, name)) is not None and index < 0:
                raise InputError(f"trace.{name}={index} is negative. Indices start at 0.")
        self._validate_tokens()

    def _validate_tokens(self) -> None:
        if self.tokens is None:
            if self.position is not None:
                raise InputError("trace.position is a place in trace.tokens. Give both, or use trace.step.")
            return
        if not self.tokens:
            raise InputError("trace.tokens is empty. Give token ids, as in 'trace.tokens=[1,504,28]'.")
        if self.prompt is not None or self.step is not None:
            raise InputError(
                "trace.tokens replaces trace.prompt and trace.step. Remove them; trace.position says where "
                "decoding starts."
            )
        if self.position is not None and not 1 <= self.position <= len(self.tokens):
            raise InputError(
                f"trace.position={self.position} is not valid for {len(self.tokens)} tokens. It is the "
                f"number of tokens to prefill: give 1 to {len(self.tokens)}."
            )
