"""Parquet, a few rows at a time, since a small file can unpack to any size."""

import io
from collections.abc import Iterator
from typing import IO, Any

from gates.common.errors import InputError
from gates.prompts.keys import (
    EXPECTED_KEY,
    INPUT_KEYS,
    PARAMETER_KEYS,
    SYSTEM_KEYS,
    TEMPLATE_KEYS,
    key_of,
    listed,
    note_unused,
    prompt_names,
    wanted_keys,
)
from gates.prompts.opening import read_whole
from gates.prompts.source import MAX_BYTES, Records, Source, too_large
from gates.prompts.values import is_blank

ROWS_AT_A_TIME = 8
REQUEST_COLUMNS = ("request", "body", "request_body", "payload")


def read_parquet(file: IO[bytes], source: Source) -> Records:
    import pyarrow.parquet  # Only here, since it imports slowly.

    if not (isinstance(file, io.BufferedReader) and file.seekable()):  # Parquet is read from its end.
        file = io.BytesIO(read_whole(file, source.name))
    try:
        yield from _rows(pyarrow.parquet.ParquetFile(file), source)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise InputError(
            f"{source.name} is not a whole Parquet file: {str(error).strip()} Export it again, or name "
            "its real format with prompts.format=NAME."
        ) from None


def _rows(file: Any, source: Source) -> Records:
    names = file.schema_arrow.names
    needed = _needed(names, source)
    number = unpacked = 0
    for batch in _batches(file, needed, source):
        lists = [
            batch[name] for name in prompt_names(needed, source) if hasattr(batch[name], "value_lengths")
        ]
        lengths = [column.value_lengths().to_pylist() for column in lists]
        for index in range(len(batch)):
            number += 1
            where = f"{source.name}, row {number}"
            source.require_short(max((each[index] or 0 for each in lengths), default=0), where)
            (row,) = batch.slice(index, 1).to_pylist()
            row = {name: _plain(value) for name, value in row.items()}
            # A value that many rows repeat is stored once, so the declared size does not count it.
            unpacked += sum(len(value if isinstance(value, str) else str(value)) for value in row.values())
            if unpacked > MAX_BYTES:
                raise too_large(source.name, "unpacks to more than")
            if len(names) > len(needed) or not all(map(is_blank, row.values())):
                yield where, row


def _needed(names: list[str], source: Source) -> list[str]:
    """The columns to read. The others may be huge."""
    column = source.settings.column
    nests = REQUEST_COLUMNS if column is None else (key_of(column.partition(".")[0]),)
    found = prompt_names(names, source) or [name for name in names if key_of(name) in nests]
    if not found:
        raise InputError(
            f"{source.name} has no column {wanted_keys(source)[0]!r}; it has {listed(names)}. "
            "Name the one that holds the prompts with prompts.column=NAME."
        )
    beside = [*SYSTEM_KEYS, *TEMPLATE_KEYS, *PARAMETER_KEYS, EXPECTED_KEY, "url"]
    beside += [*INPUT_KEYS, "history"] if "instruction" in map(key_of, found) else []
    needed = [name for name in names if name in found or key_of(name) in beside]
    if len(set(needed)) < len(needed):
        raise InputError(f"{source.name} has two columns of one name among {listed(needed)}. Rename one.")
    note_unused((name for name in names if name not in needed), found[0], source)
    return needed


def _batches(file: Any, needed: list[str], source: Source) -> Iterator[Any]:
    """A group of rows counts against the limit only when it is reached."""
    declared = 0
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        declared += sum(
            max(chunk.total_uncompressed_size, chunk.num_values)
            for chunk in map(group.column, range(group.num_columns))
            if chunk.path_in_schema in needed or chunk.path_in_schema.split(".")[0] in needed
        )
        if declared > MAX_BYTES:
            raise too_large(source.name, "unpacks to more than")
        yield from file.iter_batches(ROWS_AT_A_TIME, row_groups=[index], columns=needed, use_threads=False)


def _plain(value: Any) -> Any:
    """Parquet gives each mapping of a column the keys of all, with nulls where it had none."""
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items() if each is not None or key == "content"}
    if isinstance(value, list):
        return list(map(_plain, value))
    return value.decode() if isinstance(value, bytes) else value
