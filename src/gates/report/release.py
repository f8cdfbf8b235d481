"""The sections for the release gate, and for KL by depth."""

from gates.common.text import MISSING, counted, number
from gates.report.document import Block, Chart, Line, Paragraph, Point, Section, Table
from gates.report.quality import bound_sentence
from gates.results.quality import Band
from gates.results.release import BAND_FACTOR, PROMPT_FACTOR
from gates.results.result import Result, quality_of


def release_section(result: Result, brief: bool) -> Section:
    release = result["gates"].get("release")
    if release is None or (band := release["worst_band"]) is None:
        return Section("Release", [])
    allowed = release["max_mean_kl"] * (release["bound_ratio"] or 1)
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
            limit = ("limit on a band", BAND_FACTOR * release["max_mean_kl"] * (release["bound_ratio"] or 1))
        line = {"mean of a band": [Point(band["last"], band["mean_kl"]) for band in bands]}
        blocks.append(Chart("tokens of context", "KL (nats)", line, log_x=True, log_y=True, y_limit=limit))
    return Section("KL by depth", blocks)


def _depths(band: Band) -> str:
    return f"{band['first']:,} to {band['last']:,}"
