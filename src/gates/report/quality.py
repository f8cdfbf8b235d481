"""The sections for the quality and release gates, for KL by depth, and for the noise floor."""

from collections.abc import Callable

from gates.common.text import MISSING, counted, number, percent, quoted, tail, times
from gates.report.document import Block, Chart, Line, Paragraph, Point, Section, Span, Table
from gates.results.check import SIDES, FlipKind
from gates.results.quality import Band, ComparedStep, Metric, QualityCheck
from gates.results.release import BAND_FACTOR, PROMPT_FACTOR, Regression, budget_of
from gates.results.result import IncumbentResult, Result, quality_of

SHARES = ("top1_agreement", "top10_overlap")
WORST_ON_SCREEN = 3


def flip_kind(kind: FlipKind) -> Span:
    return Span("near-tie", "info") if kind == "near_tie" else Span("damage", "bad")


def quality_section(result: Result, brief: bool) -> Section:
    quality = quality_of(result)
    if quality is None or (brief and not quality["decides"]):
        return Section("Quality", [])
    columns = [f"over {counted(quality['steps'], 'step')}", "value", "95% interval", "limit", ""]
    # The release check gives mean KL a better interval, and two would confuse.
    shown = [
        each for each in quality["metrics"] if each["name"] != "mean_kl" or "release" not in result["gates"]
    ]
    rows = [_metric_row(metric, quality["decides"]) for metric in shown]
    blocks: list[Block] = [Table(columns, rows, "lrrrl"), Paragraph(_spread(quality))]
    if top_k := quality.get("top_k"):
        blocks.append(Paragraph(bound_sentence(top_k, quality.get("covered"))))
    if quality["max_kl"]:
        worst = quality["worst_steps"][:WORST_ON_SCREEN] if brief else quality["worst_steps"]
        table = _worst_table(worst, context=16 if brief else 50)
        text_columns = ("after", "baseline", "candidate") if result.get("redacted") else ()
        blocks += [_kl_chart(quality), table.without(*text_columns)]
    return Section("Quality" if quality["decides"] else "Quality (for information)", blocks)


def bound_sentence(top_k: int, covered: float | None) -> str:
    return (
        f"A side gave only its top {top_k} tokens, so each KL is a lower bound, and logits are not compared. "
        f"The tokens that both sides scored hold {percent(covered, 1)} of the baseline's probability."
    )


def _metric_row(metric: Metric, decides: bool) -> list[Line]:
    show: Callable[[float | None], str] = percent if metric["name"] in SHARES else number
    interval = " to ".join(map(show, metric["interval"])) if metric["interval"] else MISSING
    row: list[Line] = [metric["label"], show(metric["value"]), interval]
    if metric["limit"] is None:
        return [*row, MISSING, ""]
    if decides:
        status = Span("pass", "good") if metric["passed"] else Span("FAIL", "bad")
    else:
        status = Span("within", "dim") if metric["passed"] else Span("past", "warn")
    limit = f"{'≥' if metric['bound'] == 'min' else '≤'} {show(metric['limit'])}"
    return [*row, limit, [status, Span(" unsure", "warn")] if metric.get("spans_limit") else status]


def _spread(quality: QualityCheck) -> str:
    text = (
        f"KL median {number(quality['median_kl'])}, p99 {number(quality['p99_kl'])}, "
        f"max {number(quality['max_kl'])}. Change in the chosen token's probability: "
        f"mean {number(quality['mean_probability_change'])}, rms {number(quality['rms_probability_change'])}."
    )
    if quality["not_finite_steps"]:
        text += f" Left out: {counted(quality['not_finite_steps'], 'step')} whose logits were not finite."
    return text


def _kl_chart(quality: QualityCheck) -> Chart:
    points = [Point(step, kl) for step, kl in enumerate(quality["kl_by_step"]) if kl is not None]
    limit = next((metric["limit"] for metric in quality["metrics"] if metric["name"] == "mean_kl"), None)
    return Chart(
        "step",
        "KL (nats)",
        lines={"mean over prompts": points},
        log_y=True,
        y_limit=None if limit is None else ("limit on the mean of all steps", limit),
    )


def _worst_table(steps: list[ComparedStep], context: int) -> Table:
    rows: list[list[Line]] = [
        [
            number(step["kl"]),
            f"{step['prompt']}:{step['step']}",
            Span(quoted(tail(step["context"], context)), "code"),
            Span(quoted(step["baseline_text"]), "code"),
            Span("same", "dim")
            if step["baseline_token"] == step["candidate_token"]
            else Span(quoted(step["candidate_text"]), "code"),
        ]
        for step in steps
    ]
    return Table(["worst KL", "prompt:step", "after", "baseline", "candidate"], rows, "lllll")


def noise_section(result: Result) -> Section:
    if "noise_floor" not in result:
        return Section("Noise floor", [])
    floor = result["noise_floor"]
    rows = [
        [
            side,
            f"{floor[side]['flips']:,} of {floor['steps']:,}",
            number(floor[side]["mean_kl"]),
            number(floor[side]["relative_l2"]),
            number(floor[side]["max_abs_error"]),
        ]
        for side in SIDES
    ]
    columns = ["distance from fp32", "flips", "mean KL", "relative L2", "max error"]
    return Section("Noise floor", [Table(columns, rows, "lrrrr")])


def release_section(result: Result, brief: bool) -> Section:
    release = result["gates"].get("release")
    if release is None or (band := release["worst_band"]) is None:
        return Section("Release", [])
    if "incumbent" in release and "incumbent" in result:
        return _incumbent_section(release["incumbent"], result["incumbent"])
    allowed = budget_of(release) * (release["bound_ratio"] or 1)
    interval = " to ".join(map(number, release["interval"])) if release["interval"] else MISSING
    figures = [
        (f"all {counted(release['prompts'], 'prompt')}", release["mean_kl"], interval, 1),
        (f"worst prompt, {release['worst_prompt']}", release["worst_prompt_kl"], "", PROMPT_FACTOR),
        (f"worst depth, {_depths(band)}", band["mean_kl"], "", BAND_FACTOR),
    ]
    rows = [[name, number(kl), ends, f"≤ {number(factor * allowed)}"] for name, kl, ends, factor in figures]
    value = "mean KL, at least" if release["bound_ratio"] else "mean KL"
    blocks: list[Block] = [Table(["over", value, "95% interval", "limit"], rows, "lrrr")]
    if brief and (quality := quality_of(result)) and (top_k := quality.get("top_k")):
        blocks.append(Paragraph(bound_sentence(top_k, quality.get("covered"))))
    return Section("Release", blocks)


def _incumbent_section(found: Regression, incumbent: IncumbentResult) -> Section:
    kl = f"mean KL over the top {found['top_k']}" if found["top_k"] else "mean KL"
    rows: list[list[Line]] = [
        [f"{kl}, the incumbent's", number(found["mean_kl"])],
        [f"{kl}, the candidate's", number(found["candidate_mean_kl"])],
        ["its limit", f"≤ {number(found['limit'])}"],
        ["difference, at 95%", " to ".join(map(number, found["difference"]))],
        ["the candidate's size", times(incumbent["candidate_size"])],
        ["its decode speed at batch 1", times(incumbent["candidate_speedup"])],
    ]
    return Section("Against the incumbent", [Table([f"against {incumbent['policy']}", ""], rows, "lr")])


# The terminal shows the bands only where they say more than the mean does.
LEAST_BANDS_ON_SCREEN = 3


def depth_section(result: Result, brief: bool) -> Section:
    quality = quality_of(result)
    bands = quality.get("kl_by_depth", []) if quality and quality["max_kl"] else []
    if len(bands) < (LEAST_BANDS_ON_SCREEN if brief else 1):
        return Section("KL by depth", [])
    rows: list[list[Line]] = [
        [_depths(band), f"{band['prompts']:,}", f"{band['steps']:,}", number(band["mean_kl"])]
        for band in bands
    ]
    blocks: list[Block] = [Table(["tokens of context", "prompts", "steps", "mean KL"], rows, "lrrr")]
    if len(bands) > 1:
        limit = None
        if release := result["gates"].get("release"):
            limit = ("limit on a band", BAND_FACTOR * budget_of(release) * (release["bound_ratio"] or 1))
        line = {"mean of a band": [Point(band["last"], band["mean_kl"]) for band in bands]}
        blocks.append(Chart("tokens of context", "KL (nats)", line, log_x=True, log_y=True, y_limit=limit))
    return Section("KL by depth", blocks)


def _depths(band: Band) -> str:
    return f"{band['first']:,} to {band['last']:,}"
