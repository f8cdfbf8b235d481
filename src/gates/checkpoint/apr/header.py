"""An APR v2 file's header, JSON and index. Each size is held against the file's before it is used."""

import json
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gates.checkpoint.apr.tensor import TYPES, AprTensor, byte_counts
from gates.checkpoint.files import first_line
from gates.checkpoint.gguf.header import MAX_ENTRIES
from gates.common.errors import InputError

_HEADER = struct.Struct("<4sBBHIQIQQI20x")
_CHECKSUM_AT, _FOOTER = 40, 4
_MAX_JSON, _MAX_NAME, _MAX_RANK = 16 << 20, 256, 8
_REFUSED_FLAGS = {
    0: "compressed with LZ4",
    1: "compressed with Zstd",
    2: "encrypted",
    4: "one shard of several",
    11: "column-major",
}


def read_apr(path: Path) -> tuple[dict[str, Any], dict[str, AprTensor]]:
    """The JSON without its nulls, and the tensors as views of the file."""
    try:
        return _read(np.memmap(path, mode="r").view(np.ndarray), path)
    except (ValueError, struct.error, RecursionError) as error:
        raise InputError(
            f"{path} is a truncated or damaged APR file ({first_line(error)}). Download or import it again."
        ) from error


def _read(file: Any, path: Path) -> tuple[dict[str, Any], dict[str, AprTensor]]:
    _, major, minor, flags, count, json_at, json_size, index_at, data_at, checksum = _HEADER.unpack_from(file)
    if (major, minor) != (2, 0):
        raise InputError(
            f"{path} is an APR file of version {major}.{minor}, and only 2.0 is read. "
            "Export the model as safetensors or GGUF."
        )
    if zlib.crc32(file[_CHECKSUM_AT + 4 : _HEADER.size], zlib.crc32(file[:_CHECKSUM_AT])) != checksum:
        raise ValueError("its header's checksum is wrong")
    for bit, what in _REFUSED_FLAGS.items():
        if flags >> bit & 1:
            raise InputError(f"{path} is marked as {what}. Import the model again, as one plain APR file.")
    if json_size > _MAX_JSON or count > MAX_ENTRIES:
        raise ValueError(f"its header claims {count:,} tensors and {json_size:,} bytes of JSON")
    if not _HEADER.size <= json_at <= json_at + json_size <= index_at <= data_at <= len(file) - _FOOTER:
        raise ValueError("its sections are out of order, or past its end")
    metadata = json.loads(file[json_at : json_at + json_size].tobytes())
    if not isinstance(metadata, dict):
        raise ValueError("its JSON is not an object")
    data = file[data_at:-_FOOTER]
    tensors = dict(_entries(file[index_at:data_at], count, data))
    if len(tensors) < count:
        raise ValueError("two tensors have one name")
    if sum(len(tensor.data) for tensor in tensors.values()) > len(data):
        raise ValueError("its tensors overlap")
    if zlib.crc32(file[:-_FOOTER]) != int.from_bytes(file[-_FOOTER:].tobytes(), "little"):
        raise ValueError("its checksum is wrong")
    return {key: value for key, value in metadata.items() if value is not None}, tensors


def _entries(index: Any, count: int, data: np.ndarray) -> Iterator[tuple[str, AprTensor]]:
    position = 0

    def take(layout: str) -> tuple[Any, ...]:
        nonlocal position
        start, position = position, position + struct.calcsize(f"<{layout}")
        return struct.unpack_from(f"<{layout}", index, start)

    for _ in range(count):
        (length,) = take("H")
        text, number, rank = take(f"{length}sBB")
        if length > _MAX_NAME or not 0 < rank <= _MAX_RANK:
            raise ValueError(f"a tensor has a name of {length} bytes and {rank} dimensions")
        name, shape, (offset, size) = text.decode(), take(f"{rank}Q"), take("QQ")
        if number not in TYPES:
            raise ValueError(f"{name} has the type {number}, which is not one for weights")
        if offset + size > len(data):
            raise ValueError(f"it ends before {name} does")
        if not all(shape) or size not in byte_counts(TYPES[number], shape):
            raise ValueError(f"{name} has {size:,} bytes, which is not {list(shape)} in {TYPES[number]}")
        yield name, AprTensor(TYPES[number], shape, data[offset : offset + size])
