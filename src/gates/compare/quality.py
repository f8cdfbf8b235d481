"""The quality check and the top-k check, both judged from a teacher-forced comparison."""

from typing import Any, Literal

import numpy as np
import pandas as pd

from gates.common.text import counted
from gates.compare.flips import Texts, flip_kind
from gates.results.result import ComparedStep, Metric, QualityCheck, QualityNotMeasured, TopKCheck
from gates.settings.gate import QualityLimits, TopKSettings

RESAMPLES = 2000
_AT_ONCE = 100
WORST_STEPS = 5
NOT_MEASURED: QualityNotMeasured = {
    "passed": None,
    "decides": False,
    "summary": "Not measured. Add gate.measure_quality=true, or let it decide with gate=quality.",
    "mean_kl": None,
}


def number(value: Any) -> float | None:
    """For JSON: a mean or a maximum over no steps is None."""
    return float(value) if np.isfinite(value) else None


def finite_steps(comparison: pd.DataFrame) -> pd.DataFrame:
    steps = comparison[comparison.finite]
    return steps.assign(top1_agreement=(steps.baseline_token == steps.candidate_token).astype(float))


def quality_metrics(comparison: pd.DataFrame, limits: QualityLimits) -> list[Metric]:
    """The five figures that decide. None of them passes with no step, or with one that is not finite."""
    steps = finite_steps(comparison)
    sound = 0 < len(steps) == len(comparison)

    def metric(name: str, label: str, column: str, bound: Literal["min", "max"], limit: float) -> Metric:
        largest = name == "max_abs_error"
        value = steps[column].max() if largest else steps[column].mean()
        return {
            "name": name,
            "label": label,
            "value": number(value),
            "interval": None if largest else interval(steps, column),
            "bound": bound,
            "limit": limit,
            "passed": sound and bool(value >= limit if bound == "min" else value <= limit),
        }

    return [
        metric("top1_agreement", "top-1 agreement", "top1_agreement", "min", limits.min_top1_agreement),
        metric("top10_overlap", "top-10 overlap", "top10_overlap", "min", limits.min_top10_overlap),
        metric("mean_kl", "mean KL", "kl", "max", limits.max_mean_kl),
        metric("relative_l2", "relative L2", "relative_l2", "max", limits.max_relative_l2),
        metric("max_abs_error", "largest absolute error", "abs_error", "max", limits.max_abs_error),
    ]


def interval(steps: pd.DataFrame, column: str) -> list[float] | None:
    """A 95% interval of the mean over steps. Whole prompts are resampled, as their steps are correlated."""
    by_prompt = steps.groupby("prompt")[column]
    sums, counts = by_prompt.sum().to_numpy(), by_prompt.count().to_numpy()
    if len(sums) < 2:
        return None
    random = np.random.default_rng(0)
    draws = (random.integers(len(sums), size=(_AT_ONCE, len(sums))) for _ in range(RESAMPLES // _AT_ONCE))
    means = np.concatenate([sums[draw].sum(1) / counts[draw].sum(1) for draw in draws])
    return [float(bound) for bound in np.quantile(means, [0.025, 0.975])]


def quality_check(
    comparison: pd.DataFrame,
    limits: QualityLimits,
    texts: Texts,
    tie_margin: float,
    decides: bool,
    generation_finite: bool = True,
) -> QualityCheck:
    """`generation_finite` is False if either side, left to itself, came to logits that were not finite."""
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
        "summary": _summary(metrics, len(steps), broken, generation_finite),
        "steps": len(steps),
        "not_finite_steps": broken,
        "bit_identical": len(steps) > 0 and not broken and bool(steps.identical.all()),
        "top1_agreement": value["top1_agreement"],
        "top10_overlap": value["top10_overlap"],
        "mean_kl": value["mean_kl"],
        "median_kl": number(steps.kl.median()),
        "p99_kl": number(steps.kl.quantile(0.99)),
        "max_kl": number(steps.kl.max()),
        "relative_l2": value["relative_l2"],
        "max_abs_error": value["max_abs_error"],
        "mean_probability_change": number(steps.probability_change.mean()),
        "rms_probability_change": number(steps.probability_change.pow(2).mean() ** 0.5),
        "metrics": metrics,
        "kl_by_step": [number(kl) for kl in by_step],
        "worst_steps": shown(steps[steps.kl > 0].nlargest(WORST_STEPS, "kl")),
        "flips": shown(steps[steps.top1_agreement == 0]),
    }


def _summary(metrics: list[Metric], steps: int, broken: int, generation_finite: bool) -> str:
    if broken:
        return f"The logits are not finite at {broken:,} of {counted(steps + broken, 'step')}."
    if not generation_finite:
        return "The logits are not finite at a step of generation."
    if not steps:
        return "No step was compared."
    missed = [
        f"{each['label']} {each['value']:.4g} is {'below' if each['bound'] == 'min' else 'above'} "
        f"{each['limit']:g}"
        for each in metrics
        if not each["passed"]
    ]
    if missed:
        return f"Over {counted(steps, 'step')}, {', '.join(missed)}."
    value = {metric["name"]: metric["value"] for metric in metrics}
    return (
        f"Over {counted(steps, 'step')}, all limits hold: mean KL {value['mean_kl']:.2g}, "
        f"top-1 agreement {value['top1_agreement']:.1%}."
    )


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
    error = number(steps.top_k_error.max())
    scores = "" if error is None else f", and their logits are off by up to {error:.3g} (limit {limit:g})"
    return {
        "passed": mismatched == 0 and error is not None and error <= limit,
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
