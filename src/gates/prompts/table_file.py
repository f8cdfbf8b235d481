"""CSV and TSV. Every cell stays text, so `NA` and `007` are prompts like any other."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from gates.common.errors import InputError
from gates.prompts.keys import (
    DATASET_KEYS,
    EXPECTED_KEY,
    INPUT_KEYS,
    SYSTEM_KEYS,
    key_of,
    listed,
    prompt_names,
    wanted_keys,
)
from gates.prompts.source import MAX_BYTES, MAX_PROMPTS, Records, Source, excerpt
from gates.settings.prompts import DELIMITERS

SAMPLED_LINES = 1000
SEARCHED_LINES = 30
TITLE_LINES = 5
LONGEST_HEADER = 2**16
NO_DELIMITER = "\0"  # which no decoded file holds

Row = tuple[int, list[str]]
"""The number of a row's first line, and its cells."""


class Dialect(NamedTuple):
    delimiter: str
    header_line: int
    """From 1. The rows start after it."""
    names: list[str] | None
    """None for a table with no header."""

    def filled(self) -> list[str]:
        return [key_of(name) for name in self.names or [] if name.strip()]


def read_table(text: str, source: Source) -> Records:
    """A fault is raised only when its row is reached."""
    usual_limit = csv.field_size_limit(MAX_BYTES)
    rows: list[Row] = []
    fault = None
    try:
        dialect = _find_dialect(text, source)
        for row in islice(_rows(text, dialect, source), MAX_PROMPTS + 1):
            rows.append(row)
    except InputError as error:
        fault = error
    finally:
        csv.field_size_limit(usual_limit)
    if rows and not source.whole and not fault:
        rows.pop()  # It may be cut short.
    if rows:
        names = _column_names(dialect, rows, source)
        for line, cells in _even(rows, len(names), source):
            padded = cells + [""] * (len(names) - len(cells))
            yield source.line(line), dict(zip(names, padded, strict=False))
    if fault:
        raise fault


def _rows(text: str, dialect: Dialect, source: Source) -> Iterator[Row]:
    body = islice(io.StringIO(text), dialect.header_line, None)
    reader = csv.reader(body, delimiter=dialect.delimiter, skipinitialspace=True, strict=True)
    header = [name.strip() for name in dialect.names or []]
    while True:
        line = dialect.header_line + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error:
            raise InputError(
                f"{source.line(line)} has a quote that is not closed, or text after a closing quote: "
                f"{excerpt(_line_of(text, line))}. Put the whole cell in quotes, and double each "
                "quote inside it."
            ) from None
        if cells is None:
            return
        # Spaces around a cell are padding. A cell of several lines may be code, whose spaces count.
        cells = [cell if "\n" in cell else cell.strip() for cell in cells]
        if cells == header:
            source.note("rows that repeat the header are left out.")
        elif any(cell.strip() for cell in cells) and (len(cells) > 1 or cells[0].strip(",; \t")):
            yield line, cells


def _column_names(dialect: Dialect, rows: list[Row], source: Source) -> list[str]:
    """The keys of each row's record. The prompts' column gets a name that `read_record` looks for."""
    column, wanted = source.settings.column, wanted_keys(source)
    names = list(dialect.names or [""] * len(rows[0][1]))
    found = prompt_names(names, source)
    if found and key_of(found[0]) not in wanted:
        wanted = (*DATASET_KEYS, *INPUT_KEYS)
    for key in {*wanted, *SYSTEM_KEYS, EXPECTED_KEY}:
        same = [name for name in names if key_of(name) == key]
        if len(set(same)) < len(same):
            raise InputError(
                f"{source.name} has two columns named {same[0]!r}. Rename one, or choose by number, "
                f"as in prompts.header={dialect.header_line} prompts.column={names.index(same[0]) + 1}."
            )
    if found:
        return names
    if column is None and len(names) == 1:
        return ["prompt"]
    if column is not None and column.isdecimal() and 1 <= int(column) <= len(names):
        names[int(column) - 1] = column
        return names
    raise InputError(
        f"{source.name} has {len(names)} columns, which start with {listed(dialect.names or rows[0][1])}. "
        f"Choose the prompts' with prompts.column=1 to {len(names)}, or set prompts.delimiter=none if each "
        "line is one prompt."
    )


def _even(rows: list[Row], width: int, source: Source) -> Iterator[Row]:
    """The rows, up to one that an unquoted delimiter or line break has cut short, which is refused."""
    all_alike = len({len(cells) for _, cells in rows}) == 1
    for (line, cells), (_, following) in zip(rows, [*rows[1:], (0, [])], strict=True):
        if len(cells) > width and (any(cells[width:]) or not all_alike):
            cause = "Put a prompt that holds the delimiter in quotes"
        elif len(cells) < width and following and len(cells) + len(following) == width + 1 and not all_alike:
            cause = "Put a prompt that holds a line break in quotes, give each row all its cells"
        else:
            yield line, cells
            continue
        raise InputError(
            f"{source.line(line)} has {len(cells)} cells, where {width} are expected. {cause}, or name the "
            "right delimiter with prompts.delimiter=NAME."
        )


def _line_of(text: str, number: int) -> str:
    """Empty past the end."""
    return next(islice(io.StringIO(text), min(number - 1, len(text)), None), "").strip("\n")


def _find_dialect(text: str, source: Source) -> Dialect:
    """The delimiter and the header, which may stand under a title."""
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
        if not (line := _line_of(text, settings.header)).strip():
            raise InputError(f"prompts.header={settings.header}, but that line of {source.name} is empty.")
        return _split(settings.header, line, delimiters, source)

    dialects = [_split(number, line[:LONGEST_HEADER], delimiters, source) for number, line in top]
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
    """Splits a line as a header, by the delimiter that gives a prompt column, or else the most columns."""

    def merit(delimiter: str) -> tuple[bool, int]:
        cells = _cells(line, delimiter)
        return any(key_of(cell) in wanted_keys(source) for cell in cells), len(cells)

    delimiter = max(delimiters, key=merit)
    names = _cells(line, delimiter)
    # With one column, a comma in a row is part of its prompt.
    return Dialect(delimiter if len(names) > 1 or len(delimiters) == 1 else NO_DELIMITER, number, names)


def _even_delimiter(lines: list[str], delimiters: list[str]) -> str:
    """For a table with no header: the first delimiter that splits every line."""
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
            f"No header in {source.name} has the column {source.settings.column!r}. {start} Correct "
            "prompts.column, or give the header's line with prompts.header=LINE (0 if there is none)."
        )
    return InputError(
        f"{source.name} has no header with a column named prompt, text or instruction. {start} "
        "Name the column with prompts.column=NAME, or set prompts.header=0 if the file has no header."
    )
