"""Parquet, a few rows at a time, since a small file can unpack to any size."""

from typing import Any

from gates.common.errors import InputError
from gates.prompts.documents import Records
from gates.prompts.records import SYSTEM_KEYS, is_blank, key_of, listed, wanted_keys
from gates.prompts.source import MAX_BYTES, Source, too_large

ROWS_AT_A_TIME = 8


def read_parquet(data: bytes, source: Source) -> Records:
    import pyarrow.parquet  # Only here, since it imports slowly.

    try:
        yield from _rows(pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data)), source)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise InputError(
            f"{source.name} is not a whole Parquet file: {str(error).strip()} Export it again, or name "
            "its real format with prompts.format=NAME."
        ) from None


def _rows(file: Any, source: Source) -> Records:
    names = file.schema_arrow.names
    if not any(key_of(name) in wanted_keys(source) for name in names):
        raise InputError(
            f"{source.name} has no column {listed(wanted_keys(source)[:1])}; it has {listed(names)}. "
            "Name the one that holds the prompts with prompts.column=NAME."
        )
    needed = [name for name in names if key_of(name) in (*wanted_keys(source), *SYSTEM_KEYS, "tools")]
    if len(set(needed)) < len(needed):
        raise InputError(f"{source.name} has two columns of one name among {listed(needed)}. Rename one.")
    groups = (file.metadata.row_group(index) for index in range(file.num_row_groups))
    chunks = (group.column(index) for group in groups for index in range(group.num_columns))
    declared = sum(
        max(chunk.total_uncompressed_size, chunk.num_values)
        for chunk in chunks
        if chunk.path_in_schema in needed or chunk.path_in_schema.split(".")[0] in needed
    )
    if declared > MAX_BYTES:
        raise too_large(source.name, "unpacks to more than")

    number = unpacked = 0
    for batch in file.iter_batches(ROWS_AT_A_TIME, columns=needed, use_threads=False):
        for row in batch.to_pylist():
            number += 1
            row = {name: value.decode() if isinstance(value, bytes) else value for name, value in row.items()}
            # A value that many rows repeat is stored once, so the declared size does not count it.
            unpacked += sum(len(value if isinstance(value, str) else str(value)) for value in row.values())
            if unpacked > MAX_BYTES:
                raise too_large(source.name, "unpacks to more than")
            if len(names) > len(needed) or not all(map(is_blank, row.values())):
                yield f"{source.name}, row {number}", row
