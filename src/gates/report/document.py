"""What a report says, apart from its format.

Every string here is raw text. Each renderer (terminal, Markdown, HTML) escapes it in its own way, so the
code that describes a result never has to.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from gates.results.result import PromptResult

Style = Literal["plain", "good", "bad", "warn", "info", "dim", "code"]


@dataclass(frozen=True)
class Span:
    text: str
    style: Style = "plain"
    """`code` is for prompts and model output."""
    link: str | None = None
    """A relative URL, which only HTML follows."""


Line = str | Span | Sequence[str | Span]


def spans(line: Line) -> list[Span]:
    parts = [line] if isinstance(line, str | Span) else line
    return [Span(part) if isinstance(part, str) else part for part in parts]


@dataclass(frozen=True)
class Paragraph:
    line: Line


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    """Empty for a table with no header."""
    rows: Sequence[Sequence[Line]]
    align: str
    """`l` or `r` for each column."""

    def without(self, *columns: str) -> "Table":
        kept = [index for index, name in enumerate(self.columns) if name not in columns]
        rows = [[row[index] for index in kept] for row in self.rows]
        return Table(
            [self.columns[index] for index in kept], rows, "".join(self.align[index] for index in kept)
        )


@dataclass(frozen=True)
class Command:
    purpose: str
    text: str


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    label: str = ""
    style: Style = "plain"
    interval: tuple[float, float] | None = None
    """Of `y`."""


@dataclass(frozen=True)
class Chart:
    """Only HTML shows it."""

    x_label: str
    y_label: str
    lines: dict[str, list[Point]] = field(default_factory=dict)
    """By their name in the legend. Their x is a whole number, such as a step or a layer."""
    points: list[Point] = field(default_factory=list)
    log_x: bool = False
    log_y: bool = False
    """A logarithmic axis turns linear near 0, so that an exact match still shows."""
    y_limit: tuple[str, float] | None = None
    """A named level, drawn as a dashed line."""
    front: list[Point] = field(default_factory=list)
    """The points that no other beats on both axes, which a line joins."""
    marks: dict[Style, str] = field(default_factory=dict)
    """The legend's name for each style of point."""


@dataclass(frozen=True)
class SideBySide:
    """Two generations for each prompt. Only HTML shows it."""

    prompts: dict[int, PromptResult]
    """By their index."""
    anchors: bool = False
    """Links to `#prompt-INDEX` lead here."""
    otherwise: Table | None = None
    """What the other formats show in its place."""


Block = Paragraph | Table | Command | Chart | SideBySide


@dataclass(frozen=True)
class Section:
    title: str
    """The terminal has no room for it, so the blocks must make sense without it."""
    blocks: Sequence[Block]


@dataclass(frozen=True)
class Document:
    title: str
    outcome: Span
    headline: str
    """What follows the outcome on the verdict line."""
    summary: str
    notes: Sequence[str]
    sections: Sequence[Section]
    warnings: Sequence[str] = ()
    """Risks that the verdict does not cover, where a note is a plain fact."""
