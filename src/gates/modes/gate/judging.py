"""Pass or fail, from what the sides put out. A gate run and a search's trials are judged by this alone."""

from dataclasses import dataclass
from typing import NamedTuple, cast

import pandas as pd

from gates.compare.divergence import Texts
from gates.engines.protocols import Generated
from gates.modes.gate.checks.quality import NOT_MEASURED, quality_check, top_k_check
from gates.modes.gate.checks.release import release_check
from gates.modes.gate.checks.tokens import tokens_check
from gates.results.check import Check
from gates.results.result import Divergence, Gates
from gates.settings.gate import GateSettings, QualityLimits

NO_LIMITS = QualityLimits(None, None, None, None, None)


class Bound(NamedTuple):
    """What is known of a KL that was taken over the top k alone, and so is too low."""

    k: int
    ratio: float
    """The least share of the full KL that such a bound has been measured at."""


@dataclass(frozen=True)
class Outputs:
    baseline: list[Generated]
    candidate: list[Generated]
    texts: Texts
    """With the sequences that `comparison` follows."""
    divergences: list[Divergence | None]
    comparison: pd.DataFrame | None
    tie_margin: float
    bound: Bound | None = None
    """Set where a side gives only its top k. `comparison` has `covered`, and NaN for what needs logits."""

    @property
    def broken_at(self) -> tuple[int, int] | None:
        """The prompt and step of the first logits that were not finite, on either side."""
        found = [
            (prompt, len(each.tokens))
            for side in (self.baseline, self.candidate)
            for prompt, each in enumerate(side)
            if not each.finite
        ]
        if self.comparison is not None:
            broken = self.comparison[~self.comparison.finite]
            found += zip(broken.prompt.tolist(), broken.step.tolist(), strict=True)
        return min(found, default=None)


def judge_outputs(outputs: Outputs, gate: GateSettings) -> Gates:
    gates: Gates = {
        "tokens": tokens_check(outputs.baseline, outputs.divergences, decides=not gate.logits_decide),
        "quality": NOT_MEASURED.copy(),
    }
    if outputs.comparison is not None:
        finite = outputs.broken_at is None
        decides = gate.name == "quality" or not finite  # a NaN rejects, whichever pass comes upon it
        limits = NO_LIMITS if gate.name == "release" else gate.quality
        k, ratio = outputs.bound or (None, None)
        gates["quality"] = quality_check(
            outputs.comparison, limits, outputs.texts, outputs.tie_margin, decides, finite, k
        )
        if gate.name == "release":
            assert gate.release.max_mean_kl is not None
            gates["release"] = release_check(
                outputs.comparison, outputs.texts.prompts, gate.release.max_mean_kl, finite, ratio
            )
        if gate.top_k.k:
            gates["top_k"] = top_k_check(outputs.comparison, gate.top_k)
    return gates


def failures(gates: Gates) -> list[str]:
    """The summaries of the deciding checks that have not passed."""
    checks = cast(dict[str, Check], gates).values()
    return [check["summary"] for check in checks if check["decides"] and not check["passed"]]
