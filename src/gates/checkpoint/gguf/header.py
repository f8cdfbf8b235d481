"""Opens a GGUF file with the `gguf` package, and refuses one that is damaged or that it cannot decode."""

from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from gates.checkpoint.files import first_line
from gates.common.errors import InputError


class GgufTensor(NamedTuple):
    dtype: str
    """As ggml spells it, such as `F16` or `Q4_K`."""
    shape: tuple[int, ...]
    """In torch's order."""
    data: np.ndarray

    def values(self) -> np.ndarray:
        """A new fp32 array."""
        with np.errstate(all="ignore"):  # The caller names a scale that is not finite.
            values = gguf.dequantize(self.data, gguf.GGMLQuantizationType[self.dtype])
        return np.array(values, copy=np.may_share_memory(values, self.data) or None).reshape(self.shape)


class _Reader(gguf.GGUFReader):
    data: Any

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> np.ndarray:
        # The package reads nothing past the file's end and goes on, for ever where a count is damaged.
        if int(offset) + np.dtype(dtype).itemsize * int(count) > len(self.data):
            raise ValueError("it ends early")
        # Slicing a plain array is several times faster, and a vocabulary takes a million slices.
        self.data = self.data.view(np.ndarray) if isinstance(self.data, np.memmap) else self.data
        return super()._get(offset, dtype, count, override_order)


def read_header(path: Path) -> tuple[dict[str, Any], dict[str, GgufTensor]]:
    """The metadata, and the tensors as views of the file."""
    try:
        reader = _Reader(path)
        metadata = {name: field.contents() for name, field in reader.fields.items()}
    except (ValueError, KeyError, IndexError, OverflowError, RecursionError) as error:
        raise InputError(
            f"{path} is a truncated or damaged GGUF file ({first_line(error)}). Download it again; "
            "for a tensor type that is new, upgrade the gguf package."
        ) from error
    if reader.byte_order != "I":
        raise InputError(f"{path} has the other byte order. Convert it with gguf-convert-endian.")
    if metadata.get("split.count", 1) not in (0, 1):
        raise InputError(
            f"{path} is one part of a split GGUF. Join the parts with `llama-gguf-split --merge`."
        )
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
