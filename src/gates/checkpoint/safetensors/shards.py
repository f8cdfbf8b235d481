"""The safetensors files of a folder, read one tensor at a time."""

from pathlib import Path, PurePosixPath
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from gates.checkpoint.files import first_line, read_json, refuse_foreign
from gates.common.errors import InputError

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"


class Entry(NamedTuple):
    file: Path
    dtype: str
    """As safetensors spells it, such as `BF16` or `F8_E4M3`."""
    shape: tuple[int, ...]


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
        self.entries: dict[str, Entry] = {}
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

    def read(self, name: str, device: torch.device) -> Tensor:
        with safe_open(self.entries[name].file, framework="pt") as file:
            # A copy on the CPU too: the tensor maps the file, which may change while a run holds it.
            return file.get_tensor(name).to(device, copy=True)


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


def _read_header(path: Path) -> dict[str, Entry]:
    if not path.is_file():
        raise InputError(f"The shard {path} is missing. Download it again.")
    try:
        with safe_open(path, framework="pt") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return {
                name: Entry(path, part.get_dtype(), tuple(part.get_shape())) for name, part in slices.items()
            }
    except (SafetensorError, OSError) as error:
        refuse_foreign(path)
        raise InputError(
            f"{path} is truncated or damaged ({first_line(error)}). Download it again."
        ) from error
