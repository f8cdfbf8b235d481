"""The decode benchmark's rows -> tables and plots."""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from benchmarks.common import markdown, save

EAGER = "transformers, eager"
COMPILED = "transformers, compiled"
VENDOR = "bf16, vendor kernels"
FP8_EVERYWHERE = "block_fp8_all + head"

PLOTTED = {
    EAGER: "#bdbdbd",
    COMPILED: "#8a8a8a",
    VENDOR: "#9ecae1",
    "bf16": "#3182bd",
    "lossless": "#2e9e5b",
    "fp8_int4_gate_up": "#f2b066",
    FP8_EVERYWHERE: "#e6772e",
    "nvfp4_all": "#b5450d",
}
COMPARED = {
    VENDOR: "#8a8a8a",
    "lossless": "#2e9e5b",
    "fp8_int4_all": "#f2b066",
    "int8_all": "#1b9e9e",
    "int4_all": "#d6488f",
    "tile_fp8_all": "#8856a7",
    "nvfp4_all": "#b5450d",
}


def _cell(row: pd.Series) -> str:
    share = "" if pd.isna(row["limit"]) else f" ({row['tokens_per_s'] / row['limit']:.0%})"
    return f"{row['tokens_per_s']:,.0f}{share}"


def _table(rows: pd.DataFrame) -> pd.DataFrame:
    """One shape: an engine a line."""
    decode = rows[rows["phase"] == "decode"].sort_values(["context", "batch"], kind="stable")
    columns = {
        "Weights read, GB": (decode.groupby("engine")["weight_bytes"].first().dropna() / 1e9).map(
            "{:.3f}".format
        )
    }
    for (context, batch), group in decode.groupby(["context", "batch"]):
        columns[f"{batch} × {context:,}"] = group.set_index("engine").apply(_cell, axis=1)
    columns["Prefill"] = rows[rows["phase"] == "prefill"].set_index("engine").apply(_cell, axis=1)
    return pd.DataFrame(columns).reindex(rows["engine"].unique()).fillna("").reset_index(names="Engine")


def _plot(rows: pd.DataFrame, title: str) -> Figure:
    decode = rows[(rows["phase"] == "decode") & rows["engine"].isin(PLOTTED)]
    batch, context = decode["batch"].min(), decode["context"].min()
    shapes = decode[(decode["batch"] == batch) & (decode["context"] == context)].groupby("shape", sort=False)
    figure = Figure(figsize=(2 + 3.2 * len(shapes), 3.4), layout="constrained")
    figure.suptitle(f"Decode at batch {batch}, context {context:,}: {title}", fontsize=10)
    for axes, (shape, group) in zip(
        figure.subplots(1, len(shapes), sharey=True, squeeze=False)[0], shapes, strict=True
    ):
        speeds = group.set_index("engine")["tokens_per_s"].reindex(list(PLOTTED)[::-1]).dropna()
        bars = axes.barh(speeds.index, speeds, color=[PLOTTED[name] for name in speeds.index])
        axes.bar_label(bars, fmt="{:,.0f}", padding=3, fontsize=9)
        axes.set(title=f"{shape} shape", xlabel="tokens a second", xlim=(0, 1.2 * speeds.max()))
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _plot_speedups(rows: pd.DataFrame, title: str) -> Figure:
    decode = rows[rows["phase"] == "decode"]
    context = decode["context"].min()
    shapes = decode[decode["context"] == context].groupby("shape", sort=False)
    figure = Figure(figsize=(4 + 3.2 * len(shapes), 3.8), layout="constrained")
    figure.suptitle(f"Decode against bf16, context {context:,}: {title}", fontsize=10)
    for axes, (shape, group) in zip(
        figure.subplots(1, len(shapes), sharey=True, squeeze=False)[0], shapes, strict=True
    ):
        speeds = group.pivot_table(index="batch", columns="engine", values="tokens_per_s")
        axes.axhline(1, color=PLOTTED["bf16"], label="bf16")
        for name in speeds.columns.intersection(list(COMPARED)):
            axes.plot(speeds[name] / speeds["bf16"], marker="o", color=COMPARED[name], label=name)
        axes.set_xscale("log", base=2)
        axes.set_xticks(speeds.index, map(str, speeds.index))
        axes.set(title=f"{shape} shape", xlabel="batch", ylabel="speed-up")
        axes.yaxis.set_major_formatter("{x:g}×")
        axes.label_outer()
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure


def write_report(rows: pd.DataFrame, folder: Path) -> str:
    title = f"{rows['device'].iloc[0]}, which reads {rows['bandwidth'].iloc[0] / 1e12:.2f} TB/s"
    text = f"{title}. Tokens a second by batch × context, and their share of the bandwidth limit.\n"
    for shape, group in rows.groupby("shape", sort=False):
        text += f"\n### {shape}\n\n{markdown(_table(group))}"
    save(text, folder / "decode.md")
    _plot(rows, title).savefig(folder / "decode.png", dpi=110)
    if (rows["engine"] == "bf16").any():
        _plot_speedups(rows, title).savefig(folder / "speedups.png", dpi=110)
    return text
