"""The quality check: five figures of a teacher-forced comparison are within their limits."""

from typing import Any, Literal

import pandas as pd

from gates.common.text import counted
from gates.compare.confidence import Estimate, estimate_over_prompts
from gates.compare.divergence import Texts, flip_kind
from gates.compare.logits import finite_steps, kl_by_depth
from gates.compare.measures import finite_or_none
from gates.engines.protocols import Ability
from gates.modes.gate.checks.spec import CheckSpec, Need, Outcome
from gates.modes.gate.observations import Evidence
from gates.results.quality import ComparedStep, Metric, QualityCheck
from gates.settings.gate import GateSettings, QualityLimits
from gates.sides.job import Job

WORST_STEPS = 5
NO_LIMITS = QualityLimits(None, None, None, None, None)
_COLUMNS = {"mean_kl": "kl", "max_abs_error": "abs_error"}
"""The comparison's column for each metric, where it has another name."""


def estimate_metric(steps: pd.DataFrame, name: str, bound: str) -> Estimate | None:
    """A metric's distance from the ideal, which is 1 for a share and else 0. None for a maximum."""
    values = steps[_COLUMNS.get(name, name)]
    if name == "max_abs_error" or values.isna().all():
        return None
    return estimate_over_prompts(1 - values if bound == "min" else values, steps.prompt)


def quality_metrics(comparison: pd.DataFrame, limits: QualityLimits) -> list[Metric]:
    """The five figures that decide. None of them passes with no step, or with one that is not finite."""
    steps = finite_steps(comparison)
    sound = 0 < len(steps) == len(comparison)

    def metric(name: str, label: str, bound: Literal["min", "max"], limit: float | None) -> Metric:
        values, ends = steps[_COLUMNS.get(name, name)], None
        value = values.max() if name == "max_abs_error" else values.mean()
        if error := estimate_metric(steps, name, bound):
            ends = [max(0.0, 1 - error.high), 1 - error.low] if bound == "min" else [error.low, error.high]

        def holds(figure: float) -> bool:
            return limit is None or bool(figure >= limit if bound == "min" else figure <= limit)

        return {
            "name": name,
            "label": label,
            "value": finite_or_none(value),
            "interval": ends,
            "bound": bound,
            "limit": limit,
            "passed": sound and holds(value),
            "spans_limit": ends is not None and holds(ends[0]) != holds(ends[1]),
        }

    return [
        metric("top1_agreement", "top-1 agreement", "min", limits.min_top1_agreement),
        metric("top10_overlap", "top-10 overlap", "min", limits.min_top10_overlap),
        metric("mean_kl", "mean KL", "max", limits.max_mean_kl),
        metric("relative_l2", "relative L2", "max", limits.max_relative_l2),
        metric("max_abs_error", "largest absolute error", "max", limits.max_abs_error),
    ]


def quality_check(
    comparison: pd.DataFrame,
    limits: QualityLimits,
    texts: Texts,
    tie_margin: float,
    decides: bool,
    generation_finite: bool = True,
    top_k: int | None = None,
) -> QualityCheck:
    """`generation_finite` is False if either side, left to itself, came to logits that were not finite.

    `top_k` is set where a side gave only so many tokens of each step.
    """
    steps = finite_steps(comparison)
    # Copies of a prompt are no further evidence, so the intervals take them for one.
    first_copy, _ = pd.factorize(pd.Series(map(tuple, texts.prompts), dtype=object))
    metrics = quality_metrics(comparison.assign(prompt=first_copy[comparison.prompt]), limits)
    value = {metric["name"]: metric["value"] for metric in metrics}
    broken = len(comparison) - len(steps)
    by_step = steps.groupby("step").kl.mean().reindex(range(comparison.step.nunique()))

    def shown(rows: pd.DataFrame) -> list[ComparedStep]:
        return [_compared_step(row, texts, tie_margin) for row in rows.itertuples()]

    within = generation_finite and all(metric["passed"] for metric in metrics)
    unsure = within and any(metric["spans_limit"] for metric in metrics)
    return {
        "passed": within and not unsure,
        "inconclusive": unsure,
        "decides": decides,
        "summary": _summary(metrics, len(steps), broken, generation_finite, top_k),
        "steps": len(steps),
        "not_finite_steps": broken,
        "bit_identical": len(steps) > 0 and not broken and bool(steps.identical.all()),
        "top1_agreement": value["top1_agreement"],
        "top10_overlap": value["top10_overlap"],
        "mean_kl": value["mean_kl"],
        "median_kl": finite_or_none(steps.kl.median()),
        "p99_kl": finite_or_none(steps.kl.quantile(0.99)),
        "max_kl": finite_or_none(steps.kl.max()),
        "relative_l2": value["relative_l2"],
        "max_abs_error": value["max_abs_error"],
        "mean_probability_change": finite_or_none(steps.probability_change.mean()),
        "rms_probability_change": finite_or_none(steps.probability_change.pow(2).mean() ** 0.5),
        "metrics": metrics,
        "kl_by_step": [finite_or_none(kl) for kl in by_step],
        "kl_by_depth": kl_by_depth(steps, texts.prompts),
        "top_k": top_k,
        "covered": finite_or_none(steps.covered.mean()) if top_k else None,
        "worst_steps": shown(steps[steps.kl > 0].nlargest(WORST_STEPS, "kl")),
        "flips": shown(steps[steps.top1_agreement == 0]),
    }


def _summary(
    metrics: list[Metric], steps: int, broken: int, generation_finite: bool, top_k: int | None
) -> str:
    if broken:
        return f"The logits are not finite at {broken:,} of {counted(steps + broken, 'step')}."
    if not generation_finite:
        return "The logits are not finite at a step of generation."
    if not steps:
        return "No step was compared."
    spanning = " and of ".join(each["label"] for each in metrics if each["spans_limit"])
    remarks = (
        f" The 95% interval of {spanning} spans its limit: use more prompts, as with prompts=large."
        if spanning
        else ""
    )
    if top_k:
        remarks += f" KL is a lower bound, from the top {top_k} tokens."
    if missed := [_miss(each) for each in metrics if not each["passed"]]:
        return f"Over {counted(steps, 'step')}, {', '.join(missed)}.{remarks}"
    held = ", all limits hold" if not spanning and any(each["limit"] is not None for each in metrics) else ""
    value = {metric["name"]: metric["value"] for metric in metrics}
    return (
        f"Over {counted(steps, 'step')}{held}: mean KL {value['mean_kl']:.2g}, "
        f"top-1 agreement {value['top1_agreement']:.1%}.{remarks}"
    )


def _miss(metric: Metric) -> str:
    if metric["value"] is None:
        return f"{metric['label']} cannot be measured without all logits"
    side = "below" if metric["bound"] == "min" else "above"
    return f"{metric['label']} {metric['value']:.4g} is {side} {metric['limit']:g}"


def _compared_step(row: Any, texts: Texts, tie_margin: float) -> ComparedStep:
    own, other = int(row.baseline_token), int(row.candidate_token)
    return {
        "prompt": int(row.prompt),
        "step": int(row.step),
        "context": texts.context(row.prompt, row.step),
        "baseline_token": own,
        "candidate_token": other,
        "baseline_text": texts.decode([own]),
        "candidate_text": texts.decode([other]),
        "kl": float(row.kl),
        "margin": float(row.margin),
        "kind": None if own == other else flip_kind(row.margin, tie_margin),
    }


def _judge(seen: Evidence, decides: bool) -> Outcome:
    outputs = seen.outputs
    finite, k = outputs.broken_at is None, outputs.bound.k if outputs.bound else None
    # Another check that judges the same scores has limits of its own.
    overruled = seen.gate.teacher_forced and not decides
    limits = NO_LIMITS if overruled else seen.gate.quality
    decides = decides or not finite  # a NaN rejects under every gate, whichever pass comes upon it
    check = quality_check(outputs.scores, limits, outputs.texts, outputs.tie_margin, decides, finite, k)
    unused = "The limits under gate.quality were not applied: set gate.release.max_mean_kl instead."
    return Outcome(check, [unused] if overruled and seen.gate.quality != QualityLimits() else [])


def _asked(gate: GateSettings) -> bool:
    """It is reported wherever the sides' scores are compared."""
    return gate.teacher_forced or gate.measure_quality or gate.noise_floor or bool(gate.top_k.k)


def _require(job: Job) -> None:
    gate = job.settings.gate
    of_logits = gate.quality.max_relative_l2, gate.quality.max_abs_error, gate.quality.max_mean_kl
    if gate.name in CHECK.decides and any(limit is not None for limit in of_logits):
        job.require(Ability.LOGITS, "gate=quality")


CHECK = CheckSpec(
    "quality",
    _judge,
    Need.SCORES,
    decides=["quality"],
    asked=_asked,
    require=_require,
    placeholder={
        "summary": "Not measured. Add gate.measure_quality=true, or let it decide with gate=quality.",
        "mean_kl": None,
    },
)
