"""The decode benchmark's rows -> tables and plots. As a command, it reads decode.csv in the folder."""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from benchmarks.common import markdown, parser, save

EAGER = "transformers, eager"
COMPILED = "transformers, compiled"
VENDOR = "bf16, vendor kernels"
FP8_EVERYWHERE = "block_fp8_all + head"
ON_DEVICE = ", device time"
HOST_BOUND = 0.95  # below this share of its speed in device time, a peer waits for the host

PLOTTED = {
    "lossless": "#2e9e5b",
    "fp8_int4_all": "#e0a030",
    "block_fp8_all": "#3182bd",
    "tile_fp8_all": "#8856a7",
    "int8_all": "#1b9e9e",
    "fp8_dynamic": "#222222",
    "nvfp4_all": "#b5450d",
    "mxfp4_all": "#7f7f2a",
    "int4_all": "#d6488f",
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
    prefill = rows[rows["phase"] == "prefill"].set_index("engine")
    columns["Prefill"] = prefill["tokens_per_s"].map("{:,.0f}".format)
    table = pd.DataFrame(columns, dtype=object).reindex(rows["engine"].unique())
    return table.fillna("").reset_index(names="Engine")


def _host_note(rows: pd.DataFrame) -> str:
    """One shape: where the host binds each peer whose device time is known."""
    speeds = rows[rows["phase"] == "decode"].pivot_table("tokens_per_s", ["batch", "context"], "engine")
    text = ""
    for name in (name for name in speeds if name + ON_DEVICE in speeds):
        shares = (speeds[name] / speeds[name + ON_DEVICE]).dropna()
        bound = [f"{batch} × {context:,}" for batch, context in shares[shares < HOST_BOUND].index]
        text += f"\nThe host binds {name} at {', '.join(bound) or 'no batch'}.\n"
    return text


def _plot_speedups(rows: pd.DataFrame, title: str) -> Figure:
    """`rows` are of decode, at one context."""
    shapes = rows.groupby("shape", sort=False)
    figure = Figure(figsize=(4 + 3.6 * len(shapes), 4.2), layout="constrained")
    figure.suptitle(f"Decode against bf16, context {rows['context'].iloc[0]:,}: {title}", fontsize=10)
    lines = {}
    for axes, (shape, group) in zip(
        figure.subplots(1, len(shapes), sharey=True, squeeze=False)[0], shapes, strict=True
    ):
        speeds = group.pivot_table("tokens_per_s", "batch", "engine")
        lines["bf16"] = axes.axhline(1, color="#555555", linewidth=1)
        for name in speeds.iloc[0].filter(items=PLOTTED).sort_values(ascending=False).index:
            (lines[name],) = axes.plot(speeds[name] / speeds["bf16"], marker="o", color=PLOTTED[name])
        axes.set_xscale("log", base=2)
        axes.set_xticks(speeds.index, map(str, speeds.index))
        axes.set(title=f"{shape} shape", xlabel="batch", ylabel="speed-up")
        axes.yaxis.set_major_formatter("{x:g}×")
        axes.label_outer()
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(lines.values(), lines.keys(), loc="outside right center", frameon=False)
    return figure


def write_report(rows: pd.DataFrame, folder: Path) -> str:
    title = f"{rows['device'].iloc[0]}, which reads {rows['bandwidth'].iloc[0] / 1e12:.2f} TB/s"
    text = f"{title}. Tokens a second by batch × context, and their share of the bandwidth limit.\n"
    for shape, group in rows.groupby("shape", sort=False):
        text += f"\n### {shape}\n\n{markdown(_table(group))}{_host_note(group)}"
    save(text, folder / "decode.md")
    shortest = rows[(rows["phase"] == "decode") & (rows["context"] == rows["context"].min())]
    compared = shortest.groupby("shape").filter(
        lambda group: group["engine"].eq("bf16").any() and group["engine"].isin(PLOTTED).any()
    )
    if not compared.empty:
        _plot_speedups(compared, title).savefig(folder / "speedups.png", dpi=110)
    return text


if __name__ == "__main__":
    out = parser(__doc__).parse_args().out
    print(write_report(pd.read_csv(out / "decode.csv"), out))
