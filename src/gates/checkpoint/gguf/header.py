"""Opens a GGUF file with the `gguf` package, and refuses one that is damaged or that it cannot decode."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from gates.checkpoint.files import first_line, is_gguf, refuse_foreign
from gates.checkpoint.gguf.tensor import GgufTensor
from gates.common.errors import InputError

SPLIT = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)")
"""The part of a name by which llama.cpp finds the other parts."""
MAX_ENTRIES = 1 << 16
"""Of a header's keys, and of its tensors."""
# The package makes an object of each value in an array. The largest vocabularies take a third of these.
_MAX_VALUES, _MAX_HEADER_BYTES, _MAX_RANK = 1 << 22, 256 << 20, 4


class _Reader(gguf.GGUFReader):
    data: Any
    _values = 0

    def _build_fields(self, offs: int, count: int) -> int:
        return super()._build_fields(offs, _at_most(count, MAX_ENTRIES, "keys"))

    def _build_tensor_info(self, offs: int, count: int) -> Any:
        end, fields = super()._build_tensor_info(offs, _at_most(count, MAX_ENTRIES, "tensors"))
        for field in fields:
            sizes = field.parts[3]
            if not (_at_most(len(sizes), _MAX_RANK, "dimensions") and sizes.all()):
                raise ValueError(f"{field.name} is empty")
        return end, fields

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if int(raw_type) == gguf.GGUFValueType.ARRAY:
            length = int(self._get(orig_offs + 4, np.uint64)[0])
            self._values = _at_most(self._values + length, _MAX_VALUES, "values")
        return super()._get_field_parts(orig_offs, raw_type)

    def _get_str(self, offset: int) -> Any:
        length, text = super()._get_str(offset)
        _at_most(offset + len(text), _MAX_HEADER_BYTES, "bytes")
        return length, text

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> np.ndarray:
        # The package reads nothing past the file's end and goes on, for ever where a count is damaged.
        if int(offset) + np.dtype(dtype).itemsize * int(count) > len(self.data):
            raise ValueError("it ends early")
        # Slicing a plain array is several times faster, and a vocabulary takes a million slices.
        self.data = self.data.view(np.ndarray) if isinstance(self.data, np.memmap) else self.data
        return super()._get(offset, dtype, count, override_order)


def _at_most(count: int, limit: int, what: str) -> int:
    if count > limit:
        raise ValueError(f"its header claims {count:,} {what}, and the limit is {limit:,}")
    return count


def read_header(path: Path) -> tuple[dict[str, Any], dict[str, GgufTensor]]:
    """The metadata, and the tensors as views of the files. Any part of a split model stands for all."""
    given = _read_part(path)
    if (count := given[0].get("split.count", 1)) in (0, 1):
        return given
    metadata: dict[str, Any] = {}
    tensors: dict[str, GgufTensor] = {}
    for number, part in enumerate(part_paths(path, given[0])):
        if not part.exists():
            raise InputError(f"{part} is missing. Put all {count} parts of the split GGUF in one folder.")
        if not is_gguf(part):
            refuse_foreign(part)
        keys, more = given if part == path else _read_part(part)
        if (keys.get("split.no"), keys.get("split.count")) != (number, count) or more.keys() & tensors.keys():
            raise InputError(f"{part} is not part {number + 1} of this split GGUF. Download all parts again.")
        metadata, tensors = metadata or keys, tensors | more
    if len(tensors) != (listed := metadata.get("split.tensors.count")):
        raise InputError(
            f"The parts of {path} hold {len(tensors)} tensors, and the first lists {listed}. "
            "Download all parts again."
        )
    return metadata, tensors


def part_paths(path: Path, metadata: Mapping[str, Any]) -> Iterator[Path]:
    """The files of a model, in order."""
    if (count := metadata.get("split.count", 1)) in (0, 1):
        return iter([path])
    if type(count) is not int or not (named := SPLIT.search(path.name)) or int(named[1]) != count:
        raise InputError(
            f"{path} is one of {count} parts of a split GGUF, but its name does not say so. Give the parts "
            "the names that llama-gguf-split gave them, which end like -00001-of-00003.gguf."
        )
    return (path.with_name(SPLIT.sub(f"-{no + 1:05}-of-{count:05}", path.name)) for no in range(count))


def _read_part(path: Path) -> tuple[dict[str, Any], dict[str, GgufTensor]]:
    try:
        with np.errstate(over="raise"):
            reader = _Reader(path)
        if sum(tensor.n_bytes for tensor in reader.tensors) > len(reader.data):
            raise ValueError("its tensors overlap")
        metadata = {name: field.contents() for name, field in reader.fields.items()}
    except (ValueError, KeyError, IndexError, ArithmeticError, RecursionError) as error:
        raise InputError(
            f"{path} is a truncated or damaged GGUF file ({first_line(error)}). Download it again; "
            "for a tensor type that is new, upgrade the gguf package."
        ) from error
    if reader.byte_order != "I":
        raise InputError(f"{path} has the other byte order. Convert it with gguf-convert-endian.")
    for kind, name in {tensor.tensor_type: tensor.name for tensor in reader.tensors}.items():
        try:
            gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
        except NotImplementedError as error:
            raise InputError(
                f"{name} in {path} has the type {kind.name}, which the gguf package cannot dequantize. "
                "Use another quantization, such as Q8_0 or Q4_K_M."
            ) from error
    return metadata, {
        tensor.name: GgufTensor(tensor.tensor_type.name, tuple(tensor.shape.tolist()[::-1]), tensor.data)
        for tensor in reader.tensors
    }
