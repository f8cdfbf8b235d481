"""CSV and TSV. Every cell stays text, so `NA` and `007` are prompts like any other."""

import csv
import io
from collections.abc import Iterator
from itertools import islice

from gates.common.errors import InputError
from gates.prompts.documents import Records
from gates.prompts.keys import (
    DATASET_KEYS,
    INPUT_KEYS,
    SYSTEM_KEYS,
    key_of,
    listed,
    prompt_names,
    wanted_keys,
)
from gates.prompts.source import MAX_BYTES, MAX_PROMPTS, Source, excerpt
from gates.prompts.table_dialect import Dialect, find_dialect, line_of

Row = tuple[int, list[str]]
"""Its first line, and its cells."""


def read_table(text: str, source: Source) -> Records:
    """A fault is raised only when its row is reached."""
    usual_limit = csv.field_size_limit(MAX_BYTES)
    rows: list[Row] = []
    fault = None
    try:
        dialect = find_dialect(text, source)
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
                f'{excerpt(line_of(text, line))}. Put the whole cell in quotes, and write "" for each '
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
    for key in {*wanted, *SYSTEM_KEYS}:
        same = [name for name in names if key_of(name) == key]
        if len(set(same)) < len(same):
            raise InputError(
                f"{source.name} has two columns named {excerpt(same[0])}. Rename one, or choose by number, "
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
