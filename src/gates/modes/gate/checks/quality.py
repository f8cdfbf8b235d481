"""The quality check, the top-k check and the noise floor, all judged from a teacher-forced comparison."""

from typing import Any, Literal

import pandas as pd

from gates.common.text import counted
from gates.compare.depth import kl_by_depth
from gates.compare.divergence import Texts, flip_kind
from gates.compare.logits import finite_steps, interval
from gates.compare.measures import finite_or_none
from gates.results.quality import (
    ComparedStep,
    Distance,
    Metric,
    NoiseFloor,
    QualityCheck,
    QualityNotMeasured,
    TopKCheck,
)
from gates.settings.gate import QualityLimits, TopKSettings

WORST_STEPS = 5
NOT_MEASURED: QualityNotMeasured = {
    "passed": None,
    "decides": False,
    "summary": "Not measured. Add gate.measure_quality=true, or let it decide with gate=quality.",
    "mean_kl": None,
}


def quality_metrics(comparison: pd.DataFrame, limits: QualityLimits) -> list[Metric]:
    """The five figures that decide. None of them passes with no step, or with one that is not finite."""
    steps = finite_steps(comparison)
    sound = 0 < len(steps) == len(comparison)

    def metric(
        name: str, label: str, column: str, bound: Literal["min", "max"], limit: float | None
    ) -> Metric:
        largest = name == "max_abs_error"
        value = steps[column].max() if largest else steps[column].mean()
        ends = None if largest or pd.isna(value) else interval(steps, column)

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
        metric("top1_agreement", "top-1 agreement", "top1_agreement", "min", limits.min_top1_agreement),
        metric("top10_overlap", "top-10 overlap", "top10_overlap", "min", limits.min_top10_overlap),
        metric("mean_kl", "mean KL", "kl", "max", limits.max_mean_kl),
        metric("relative_l2", "relative L2", "relative_l2", "max", limits.max_relative_l2),
        metric("max_abs_error", "largest absolute error", "abs_error", "max", limits.max_abs_error),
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
    metrics = quality_metrics(comparison, limits)
    value = {metric["name"]: metric["value"] for metric in metrics}
    broken = len(comparison) - len(steps)
    by_step = steps.groupby("step").kl.mean().reindex(range(comparison.step.nunique()))

    def shown(rows: pd.DataFrame) -> list[ComparedStep]:
        return [_compared_step(row, texts, tie_margin) for row in rows.itertuples()]

    return {
        "passed": generation_finite and all(metric["passed"] for metric in metrics),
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
    remarks = f" The 95% interval of {spanning} spans its limit: use more prompts." if spanning else ""
    if top_k:
        remarks += f" KL is a lower bound, from the top {top_k} tokens."
    if missed := [_miss(each) for each in metrics if not each["passed"]]:
        return f"Over {counted(steps, 'step')}, {', '.join(missed)}.{remarks}"
    held = ", all limits hold" if any(each["limit"] is not None for each in metrics) else ""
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


def top_k_check(comparison: pd.DataFrame, settings: TopKSettings) -> TopKCheck:
    assert settings.k is not None
    steps, limit = finite_steps(comparison), settings.max_score_error
    mismatched = len(comparison) - int(steps.top_k_equal.sum())
    error = finite_or_none(steps.top_k_error.max())
    scores = "" if error is None else f", and their logits are off by up to {error:.3g}"
    if scores and limit is not None:
        scores += f" (limit {limit:g})"
    return {
        "passed": mismatched == 0 and error is not None and (limit is None or error <= limit),
        "decides": True,
        "summary": (
            f"The ordered top-{settings.k} ids differ at {mismatched:,} of "
            f"{counted(len(comparison), 'step')}{scores}."
        ),
        "k": settings.k,
        "steps": len(comparison),
        "mismatched_steps": mismatched,
        "max_score_error": error,
        "limit": limit,
    }


# Not the maximum, which grows with the number of steps and would excuse ever larger flips.
MARGIN_QUANTILE = 0.99


def noise_floor(baseline: pd.DataFrame, candidate: pd.DataFrame) -> NoiseFloor:
    """How far each side lies from fp32. Both are comparisons with that reference as their first side."""
    return {
        "steps": len(baseline),
        "baseline": _distance(baseline),
        "candidate": _distance(candidate),
        "margin": finite_or_none(finite_steps(baseline).margin_error.quantile(MARGIN_QUANTILE)),
    }


def _distance(comparison: pd.DataFrame) -> Distance:
    steps = finite_steps(comparison)
    return {
        "flips": int((steps.top1_agreement == 0).sum()),
        "top1_agreement": finite_or_none(steps.top1_agreement.mean()),
        "mean_kl": finite_or_none(steps.kl.mean()),
        "relative_l2": finite_or_none(steps.relative_l2.mean()),
        "max_abs_error": finite_or_none(steps.abs_error.max()),
    }
