"""The safetensors files of a folder, read one tensor at a time."""

import copy
import json
from mmap import ACCESS_COPY, ALLOCATIONGRANULARITY, mmap
from pathlib import Path, PurePosixPath
from typing import BinaryIO, NamedTuple, Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from gates.checkpoint.files import first_line, read_json, refuse_foreign
from gates.common.errors import InputError

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
WEIGHTS_KEY, NOT_FOR_TRANSFORMERS = "transformers_weights", "none: transformers would misload these experts"
"""The key of a config that names its weights file, and the value with which an export stops transformers."""
_SMALLEST_MAPPED = 1 << 16
"""In bytes. A mapping saves a copy, but costs more than reading a scale."""
_TYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "BOOL": torch.bool},
    **{
        "U64": torch.uint64,
        "U32": torch.uint32,
        "U16": torch.uint16,
        "U8": torch.uint8,
        "C64": torch.complex64,
    },
}


class TensorInfo(NamedTuple):
    """A tensor's type and shape, and where its bytes lie."""

    file: Path
    dtype: str
    """As safetensors spells it, such as `BF16` or `F8_E4M3`."""
    shape: tuple[int, ...]
    start: int = 0
    """Its first byte in the file."""
    nbytes: int = 0

    def rows(self, start: int, stop: int) -> Self:
        """A slice along the first axis."""
        row, shape = self.nbytes // self.shape[0], (stop - start, *self.shape[1:])
        return self._replace(shape=shape, start=self.start + start * row, nbytes=shape[0] * row)


def indexed_files(folder: Path) -> dict[str, str]:
    """Tensor -> file name, from the index."""
    index = folder / INDEX
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or not files or not all(isinstance(name, str) for name in files.values()):
        raise InputError(f"{index} has no weight_map from tensors to files. Download it again.")
    for name in set(files.values()):
        # By name only: in the hub's cache, every file is a link that leads out of the folder.
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts or "\\" in name:
            raise InputError(f"{index} names '{name}', which is outside its folder. Repair the index.")
    return files


class Shards:
    """Opening reads every header, so a missing or truncated file is found before any weight is read."""

    def __init__(self, folder: Path) -> None:
        # As in transformers, a single file wins over an index.
        index = indexed_files(folder) if (folder / INDEX).exists() and not (folder / SINGLE).exists() else {}
        self.files = [folder / name for name in sorted(set(index.values()))] or [_single_file(folder)]
        self.entries: dict[str, TensorInfo] = {}
        for file in self.files:
            for name, entry in _read_header(file).items():
                if name in self.entries:
                    raise InputError(
                        f"The tensor {name} is in both {self.entries[name].file} and {file}. "
                        "Download the checkpoint again, into an empty folder."
                    )
                self.entries[name] = entry
        if absent := sorted(index.keys() - self.entries.keys()):
            raise InputError(
                f"{folder / index[absent[0]]} lacks the tensor {absent[0]}, which the index puts there. "
                "Download the checkpoint again."
            )

    def showing(self, entries: dict[str, TensorInfo]) -> Self:
        """The same files with only these tensors, which may be parts of the stored ones."""
        view = copy.copy(self)
        view.entries = entries
        return view

    def read(self, name: str, device: torch.device, rows: tuple[int, int] | None = None) -> Tensor:
        """Reads by offset, since the library would parse the header each time, or keep the file mapped."""
        entry = self.entries[name].rows(*rows) if rows else self.entries[name]
        if entry.dtype not in _TYPES:
            raise InputError(
                f"{name} in {entry.file} has the type {entry.dtype}, which is not read. Convert it."
            )
        if not entry.nbytes:
            return torch.empty(entry.shape, dtype=_TYPES[entry.dtype], device=device)
        try:
            with entry.file.open("rb", buffering=0) as file:
                return _read(file, entry, device).view(entry.shape)
        except (OSError, ValueError) as error:
            raise InputError(
                f"{entry.file} changed during the run ({first_line(error)}). Run it again."
            ) from error


def _read(file: BinaryIO, entry: TensorInfo, device: torch.device) -> Tensor:
    """Copies even on the CPU: the file may change while a run holds the tensor."""
    dtype = _TYPES[entry.dtype]
    if entry.nbytes < _SMALLEST_MAPPED:
        file.seek(entry.start)
        data = bytearray(file.read(entry.nbytes))
        return torch.frombuffer(data, dtype=dtype, count=entry.nbytes // dtype.itemsize).to(device)
    before = entry.start % ALLOCATIONGRANULARITY
    mapped = mmap(file.fileno(), before + entry.nbytes, access=ACCESS_COPY, offset=entry.start - before)
    return torch.frombuffer(mapped, dtype=torch.uint8, offset=before).to(device, copy=True).view(dtype)


def _single_file(folder: Path) -> Path:
    if (folder / SINGLE).exists():
        return folder / SINGLE
    if others := sorted(folder.glob("*.safetensors")):
        raise InputError(
            f"{folder} holds {others[0].name}, but neither {SINGLE} nor {INDEX}. "
            "Add the index of a sharded checkpoint, or rename a single file."
        )
    raise InputError(
        f"{folder} has no safetensors weights. Pickles (.bin, .pt, .pth) are never loaded, since they can "
        "run code: download or convert the model as safetensors."
    )


def _read_header(path: Path) -> dict[str, TensorInfo]:
    if not path.is_file():
        raise InputError(f"The shard {path} is missing. Download it again.")
    try:
        with safe_open(path, framework="pt"), path.open("rb") as file:  # The library checks the header.
            data = 8 + int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(data - 8))
    except (SafetensorError, OSError) as error:
        refuse_foreign(path)
        raise InputError(
            f"{path} is truncated or damaged ({first_line(error)}). Download it again."
        ) from error
    entries = {}
    for name in sorted(header.keys() - {"__metadata__"}):
        start, stop = header[name]["data_offsets"]
        entries[name] = TensorInfo(
            path, header[name]["dtype"], tuple(header[name]["shape"]), data + start, stop - start
        )
    return entries
