"""Finds a CSV or TSV file's delimiter and its header, which may stand under a title."""

import csv
import io
import re
from itertools import islice
from typing import NamedTuple

from gates.common.errors import InputError
from gates.prompts.keys import INPUT_KEYS, key_of, prompt_names, wanted_keys
from gates.prompts.source import Source, excerpt
from gates.settings.prompts import DELIMITERS

SAMPLED_LINES = 1000
SEARCHED_LINES = 30
TITLE_LINES = 5
NO_DELIMITER = "\0"  # which no decoded file holds


class Dialect(NamedTuple):
    delimiter: str
    header_line: int
    """From 1. The rows start after it."""
    names: list[str] | None
    """None for a table with no header."""

    def filled(self) -> list[str]:
        return [key_of(name) for name in self.names or [] if name.strip()]


def line_of(text: str, number: int) -> str:
    """Empty past the end."""
    return next(islice(io.StringIO(text), min(number - 1, len(text)), None), "").strip("\n")


def find_dialect(text: str, source: Source) -> Dialect:
    settings = source.settings
    lines = list(islice(io.StringIO(text), SAMPLED_LINES)) or [""]
    # Excel's way to name the delimiter. It is not a row.
    declared = re.fullmatch(r'"?sep=(.)"?[,;\s]*', lines[0], re.IGNORECASE)
    if settings.delimiter is not None:
        delimiters = [DELIMITERS[settings.delimiter] or NO_DELIMITER]
    else:
        delimiters = [declared[1]] if declared else [each for each in DELIMITERS.values() if each]
    top = [(number, line) for number, line in enumerate(lines, 1) if re.search(r'[^\s,;|"]', line)]
    top = top[1 if declared else 0 :][:SEARCHED_LINES]

    if settings.header == 0:
        return Dialect(_even_delimiter([line for _, line in top], delimiters), int(bool(declared)), None)
    if settings.header is not None:
        if not (line := line_of(text, settings.header)).strip():
            raise InputError(f"prompts.header={settings.header}, but that line of {source.name} is empty.")
        return _split(settings.header, line, delimiters, source)

    dialects = [_split(number, line, delimiters, source) for number, line in top]
    found = [dialect for dialect in dialects if set(dialect.filled()) & set(wanted_keys(source))]
    datasets = [dialect for dialect in dialects if prompt_names(dialect.filled(), source)]
    # Under Alpaca's header, a cell that reads `text` is an input or an answer.
    if not found or (set(datasets[0].filled()) & set(INPUT_KEYS) and datasets[0] not in found):
        found = datasets[:1]
    if not found:
        raise _no_header(top, source)
    header = _below_titles(found, dialects, source)
    if above := [line for number, line in top if number < header.header_line]:
        source.note(
            f"line {header.header_line} is taken as the header, and what stands above it as a title "
            f"({excerpt(above[0].strip())}). prompts.header=LINE sets another."
        )
    return header


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _split(number: int, line: str, delimiters: list[str], source: Source) -> Dialect:
    """A line as a header: under the delimiter that shows a prompt's column, or else the most columns."""

    def merit(delimiter: str) -> tuple[bool, int]:
        cells = _cells(line, delimiter)
        return any(key_of(cell) in wanted_keys(source) for cell in cells), len(cells)

    delimiter = max(delimiters, key=merit)
    names = _cells(line, delimiter)
    # With one column, a comma in a row is part of its prompt.
    return Dialect(delimiter if len(names) > 1 or len(delimiters) == 1 else NO_DELIMITER, number, names)


def _even_delimiter(lines: list[str], delimiters: list[str]) -> str:
    """With no header to go by: the first delimiter that splits every line."""
    if len(delimiters) == 1:
        return delimiters[0]
    for delimiter in sorted(delimiters, key="\t;|,".index):
        rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        if all(len(row) > 1 for row in rows):
            return delimiter
    return NO_DELIMITER


def _below_titles(found: list[Dialect], dialects: list[Dialect], source: Source) -> Dialect:
    """The first line that names a prompt's column, unless that is itself a title, such as `Prompts`."""
    first = found[0]
    near = dialects[dialects.index(first) + 1 :][:TITLE_LINES]
    for rival in (each for each in found[1:] if each in near and each.filled() != first.filled()):
        if first.filled() in (["prompts"], ["texts"]) and len(rival.filled()) > 1:
            return rival
        if "prompt" in rival.filled() and rival == near[0]:
            raise InputError(
                f"Line {first.header_line} and line {rival.header_line} of {source.name} may each be its "
                f"header. Choose one, as in prompts.header={rival.header_line}."
            )
    return first


def _no_header(top: list[tuple[int, str]], source: Source) -> InputError:
    if not top:
        return InputError(f"{source.name} holds no prompts. Add some, or choose another prompts.file.")
    number, line = top[0]
    start = f"Its line {number} is {excerpt(line.strip())}."
    if source.settings.column is not None:
        return InputError(
            f"No header in {source.name} has the column {excerpt(source.settings.column)}. {start} Correct "
            "prompts.column, or give the header's line with prompts.header=LINE (0 if there is none)."
        )
    return InputError(
        f"{source.name} has no header with a column named prompt, text or instruction. {start} "
        "Name the column with prompts.column=NAME, or set prompts.header=0 if the file has no header."
    )
