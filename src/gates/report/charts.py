"""A chart -> SVG, drawn by matplotlib."""

import io
import math
import re
import warnings
from collections.abc import Callable
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter
from matplotlib.transforms import Bbox

from gates.common.text import one_line
from gates.report.document import Chart, Point

MARKS = {"good": ("#1a7f37", "o"), "warn": ("#bf8700", "^"), "bad": ("#cf222e", "X")}
OTHER_MARK = ("#0969da", "s")
GREY = "#59636e"
SETTINGS: dict[Any, Any] = {
    "svg.fonttype": "none",  # text stays text, in the browser's fonts
    "svg.hashsalt": "gates",
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6eaef",
    "legend.frameon": False,
}


def to_svg(chart: Chart) -> str:
    with matplotlib.rc_context(SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure = Figure(figsize=(10, 4.4 if chart.points else 2.6), layout="constrained")
        axes = figure.add_subplot(xlabel=one_line(chart.x_label), ylabel=one_line(chart.y_label))
        _draw(chart, axes)
        figure.draw_without_rendering()
        _label(chart.points, axes)
        drawn = io.StringIO()
        figure.savefig(drawn, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return re.sub(r"\A.*?(?=<svg)", "", drawn.getvalue(), flags=re.DOTALL)


def _draw(chart: Chart, axes: Axes) -> None:
    legend: list[Line2D] = []
    for name, line in chart.lines.items():
        xs, ys = [point.x for point in line], [point.y for point in line]
        legend += axes.plot(xs, ys, marker=".", markersize=4, linewidth=1.2, label=one_line(name))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    for style in dict.fromkeys(point.style for point in chart.points):
        (color, marker), name = MARKS.get(style, OTHER_MARK), chart.marks.get(style, "")
        alike = [point for point in chart.points if point.style == style]
        xs, ys = [point.x for point in alike], [point.y for point in alike]
        drawn = axes.plot(xs, ys, marker, color=color, markersize=7, label=name, clip_on=False)
        legend += drawn if name else []
        for point in alike:
            if point.interval:
                axes.vlines(point.x, *point.interval, color=color, linewidth=1)
    if len(chart.front) > 1:
        xs, ys = [point.x for point in chart.front], [point.y for point in chart.front]
        legend += axes.plot(xs, ys, ":", color=GREY, linewidth=1, label="best trade-offs", zorder=1)

    everything = chart.points + [point for line in chart.lines.values() for point in line]
    levels = [point.y for point in everything]
    levels += [point.interval[1] for point in everything if point.interval]
    if chart.y_limit:
        name, level = chart.y_limit
        legend.append(axes.axhline(level, color=GREY, linestyle="--", linewidth=1, label=one_line(name)))
        levels.append(level)
    if chart.log_x:
        _logarithmic([point.x for point in everything], axes.set_xscale, axes.set_xlim, axes.xaxis)
    if chart.log_y:
        _logarithmic(levels, axes.set_yscale, axes.set_ylim, axes.yaxis)
    else:
        axes.margins(y=0.15)
    if legend:
        axes.legend(handles=legend, loc="lower left", bbox_to_anchor=(0, 1), ncols=6, borderaxespad=0.2)


def _logarithmic(
    values: list[float], set_scale: Callable[..., object], set_limits: Callable[..., object], axis: Any
) -> None:
    positive = [value for value in values if value > 0]
    if not positive:
        set_limits(-0.05, 1)
        return
    low = 10.0 ** math.floor(math.log10(min(positive)))
    high = 10.0 ** math.ceil(math.log10(max(positive) * 1.1))
    if len(positive) == len(values):
        set_scale("log")
        set_limits(low, high)
    else:
        set_scale("symlog", linthresh=low)
        set_limits(-low / 10, high)
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())


def _label(points: list[Point], axes: Axes) -> None:
    """Put each label beside its point, on the nearest line of text that no other label has taken."""
    frame = axes.get_window_extent()
    taken: list[Bbox] = []
    for point in sorted((point for point in points if point.label), key=lambda point: -point.y):
        across = axes.transData.transform((point.x, point.y))[0]
        to_left = across > frame.x0 + 0.7 * frame.width
        label = axes.annotate(
            one_line(point.label),
            (point.x, point.y),
            xytext=(0, 0),
            textcoords="offset points",
            ha="right" if to_left else "left",
            va="center",
            annotation_clip=False,
            in_layout=False,
        )
        for shift in (0, -11, 11, -22, 22, -33, 33, -44, 44):
            label.xyann = (-8 if to_left else 8, shift)
            box = label.get_window_extent()
            if not any(box.overlaps(other) for other in taken):
                break
        taken.append(box)
        if shift:
            line = {"arrowstyle": "-", "color": GREY, "linewidth": 0.5, "shrinkA": 0}
            axes.annotate("", label.xy, label.xyann, textcoords="offset points", arrowprops=line)
