"""A document -> GitHub's Markdown, for a step summary or a pull request."""

import re

from gates.common.text import one_line, visible
from gates.report.document import Block, Command, Document, Line, Paragraph, SideBySide, Span, Table, spans

MAX_ROWS = 200  # GitHub drops a step summary of more than 1 MiB

_MARKUP = re.compile(
    r"""[\\`*\[\]<>|&~$#!@]
    | (?<![^\W_])_ | _(?![^\W_])   # an underscore inside a word is no emphasis
    | :(?=//) | (?<=www)\.         # bare links
    | ^[-+=] | (?<=\d)[.)](?=\s)   # lists and rules
    """,
    re.VERBOSE | re.IGNORECASE,
)


def to_markdown(document: Document) -> str:
    parts = [
        f"## {_escaped(document.title)}",
        _line([document.outcome, f": {document.headline}"]),
        _line(" ".join(document.summary.splitlines())),
        *(f"> **Warning:** {_line(warning)}" for warning in document.warnings),
        *(f"> {_line(note)}" for note in document.notes),
    ]
    for section in document.sections:
        if blocks := [text for block in section.blocks if (text := _block(block))]:
            parts += [f"### {_escaped(section.title)}", *blocks]
    return "\n\n".join(parts) + "\n"


def _block(block: Block) -> str:
    match block:
        case Paragraph():
            return _line(block.line)
        case Command():
            fence = _fence(block.text, least=3)
            return f"{_line(block.purpose.rstrip('.:'))}:\n\n{fence}sh\n{visible(block.text)}\n{fence}"
        case Table():
            return _table(block)
        case SideBySide(otherwise=Table() as table):
            return _table(table)
    return ""


def _table(table: Table) -> str:
    rows = [
        [_escaped(name) for name in table.columns] or [""] * len(table.align),
        ["--:" if align == "r" else "---" for align in table.align],
        *([_line(cell, in_table=True) for cell in row] for row in table.rows[:MAX_ROWS]),
    ]
    text = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    left_out = len(table.rows) - MAX_ROWS
    return text + (f"\n\nThe other {left_out:,} rows are in report.html." if left_out > 0 else "")


def _line(line: Line, in_table: bool = False) -> str:
    return "".join(_span(span, in_table) for span in spans(line)).strip()


def _span(span: Span, in_table: bool) -> str:
    if span.style == "code" and span.text:
        # Only in a code span does GitHub leave @names, #numbers, :emoji: and mail addresses alone.
        text = one_line(span.text).replace("|", "\\|") if in_table else one_line(span.text)
        fence = _fence(text, least=1)
        return f"{fence} {text} {fence}" if "`" in text else f"{fence}{text}{fence}"
    text = _escaped(span.text)
    return f"**{text}**" if span.style in ("good", "bad", "warn") and text == text.strip() != "" else text


def _escaped(text: str) -> str:
    return _MARKUP.sub(lambda match: "\\" + match[0], one_line(text))


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
