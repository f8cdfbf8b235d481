"""A document -> the terminal. Text goes to rich as `Text`, so it is never read as markup."""

import os
import sys
from contextlib import suppress
from pathlib import Path

from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from gates.common.text import visible
from gates.report.document import Block, Command, Document, Line, Paragraph, SideBySide, Span, Table, spans

STYLES = {
    "plain": "",
    "good": "bold green",
    "bad": "bold red",
    "warn": "bold yellow",
    "info": "bold blue",
    "dim": "dim",
    "code": "cyan",
}
ASCII = {"×": "x", "±": "+-", "…": "...", "≥": ">=", "≤": "<=", "µ": "u", "‖": "||"}
PIPED_WIDTH = 100
SHORT_COLUMN = 12


def print_document(document: Document, folder: Path | None = None) -> None:
    """The verdict comes last, where a terminal and the end of a CI log both show it."""
    # After `| head`, rich exits with 1, which would read as a rejection.
    with suppress(BrokenPipeError, SystemExit):
        _print_document(document, folder)


def _print_document(document: Document, folder: Path | None) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    if not sys.stdout.isatty():
        console.width = console.width if "COLUMNS" in os.environ else PIPED_WIDTH
    if document.sections:
        title = _text(document.title, console)
        title.stylize("bold")
        _print_wrapped(title, console)
    for section in document.sections:
        for block in section.blocks:
            _print_block(block, console)
        console.print()
    for note in document.notes:
        _print_wrapped(_text([Span("Note: ", "dim"), note], console), console)
    for warning in document.warnings:
        _print_wrapped(_text([Span("Warning: ", "warn"), warning], console), console)
    if folder is not None:
        _print_unwrapped([Span("Reports: ", "dim"), str(folder)], console)
    _print_unwrapped([document.outcome, f": {document.headline}"], console)
    _print_unwrapped(document.summary, console)


def _print_block(block: Block, console: Console) -> None:
    match block:
        case Paragraph():
            _print_wrapped(_text(block.line, console), console)
        case Command():
            console.print(_text(Span(f"{block.purpose.rstrip('.:')}:", "dim"), console))
            _print_unwrapped(f"  {block.text}", console)
        case Table():
            _print_wrapped(_table(block, console), console)
        case SideBySide(otherwise=Table() as table):
            _print_block(table, console)


def _print_wrapped(content: Text | RichTable, console: Console) -> None:
    """Print with line breaks, but without the spaces that rich leaves at the ends of lines."""
    for segments in console.render_lines(content, pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        console.print(line, soft_wrap=True)


def _print_unwrapped(line: Line, console: Console) -> None:
    """Print without line breaks, so that a command can be copied and a message found with grep."""
    console.print(_text(line, console), soft_wrap=True)


def _table(table: Table, console: Console) -> RichTable:
    grid = RichTable(box=None, show_header=bool(table.columns), pad_edge=False, header_style="dim")
    rows = [[_text(cell, console) for cell in row] for row in table.rows]
    for index, align in enumerate(table.align):
        # Where the screen is too narrow, the long columns wrap, and numbers and verdicts stay whole.
        short = all(row[index].cell_len <= SHORT_COLUMN for row in rows)
        grid.add_column(
            _text(table.columns[index] if table.columns else "", console),
            justify="right" if align == "r" else "left",
            overflow="fold",
            no_wrap=short,
        )
    for row in rows:
        grid.add_row(*row)
    unbounded = console.options.update_width(10 * console.width)
    grid.collapse_padding = (
        len(table.align) > 3 and console.measure(grid, options=unbounded).maximum > console.width
    )
    return grid


def _text(line: Line, console: Console) -> Text:
    parts = [(_encodable(visible(span.text), console.encoding), STYLES[span.style]) for span in spans(line)]
    return Text.assemble(*parts, overflow="fold")


def _encodable(text: str, encoding: str) -> str:
    for sign, plain in ASCII.items():
        if not sign.encode(encoding, "ignore"):
            text = text.replace(sign, plain)
    return text.encode(encoding, "backslashreplace").decode(encoding)
