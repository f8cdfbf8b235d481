"""Settings of `mode=search`."""

import math
from dataclasses import dataclass, field

from gates.common.errors import InputError, require_one_of


@dataclass
class SearchSettings:
    formats: list[str] = field(default_factory=lambda: ["lossless12", "block_fp8", "row_fp8", "nvfp4"])
    """What a matrix may take in place of the baseline's format. Head-only ones are tried on the head."""
    minimize: str = "held"
    """`held` for the weights in memory, `read` for those that one decode step reads."""
    budget: int = 200
    """The most evaluations: probes, trials and the confirmation together."""
    held_out: float = 0.5
    """The share of the prompts that only the confirmation sees."""
    margin: float = 2.5
    """How far inside each limit a trial must stay, in standard errors."""
    probe_prompts: int = 8
    """Search prompts on which each sensitivity is measured."""

    def validate(self) -> None:
        require_one_of("search.minimize", self.minimize, ("held", "read"))
        if self.budget < 2:
            raise InputError(
                f"search.budget={self.budget} is too small for a trial and the confirmation. Raise it."
            )
        if not 0 < self.held_out < 1:
            raise InputError(f"search.held_out={self.held_out} is not valid. Set it between 0 and 1.")
        if not 0 <= self.margin < math.inf:
            raise InputError(f"search.margin={self.margin} is not valid. Set it to a number, 0 or more.")
        if self.probe_prompts < 1:
            raise InputError(f"search.probe_prompts={self.probe_prompts} is too few. Set it to 1 or more.")
