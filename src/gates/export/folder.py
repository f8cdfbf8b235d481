"""A new folder that appears whole or not at all, and its shards."""

import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock
from safetensors.torch import save_file
from torch import Tensor

from gates.common.errors import InputError

SHARD_BYTES = 2 * 2**30
_LOCK, _DRAFT = "gates-export.lock", "draft"


def require_new(path: Path) -> None:
    if os.path.lexists(path):
        raise InputError(f"{path} exists, and an export never overwrites. Set export.path to a new folder.")
    parent = next(each for each in path.parents if os.path.lexists(each))
    if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
        raise InputError(f"Cannot create {path}: {parent} is no writable folder. Set another export.path.")


@contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """A draft in a hidden, locked folder beside `path`. It takes that name if the block ends well."""
    part = path.with_name(f".export-{uuid.uuid4().hex}.part")
    part.mkdir(parents=True)
    try:
        with FileLock(part / _LOCK):
            (draft := part / _DRAFT).mkdir()
            yield draft
            for file in filter(Path.is_file, draft.rglob("*")):
                with file.open("rb+") as opened:
                    os.fsync(opened.fileno())
            require_new(path)
            path.mkdir()  # A rename would replace an empty folder that someone made meanwhile. This fails.
            draft.rename(path)
    finally:
        shutil.rmtree(part, ignore_errors=True)


def remove_abandoned(folder: Path) -> None:
    """Deletes the drafts that killed exports left in `folder`. A running export holds its draft's lock."""
    for part in folder.glob(f".export-{'[0-9a-f]' * 32}.part"):
        with suppress(OSError):  # It is locked, or it is another user's.
            if not part.is_symlink() and {each.name for each in part.iterdir()} == {_LOCK, _DRAFT}:
                with FileLock(part / _LOCK, timeout=0):
                    shutil.rmtree(part / _DRAFT)
                shutil.rmtree(part)


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def write_shards(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> int:
    """Returns the bytes of all tensors. Only one shard is in memory at a time."""
    names: list[list[str]] = []
    total = 0
    for shard in _shards(tensors):
        save_file(shard, folder / f"{len(names)}.part", {"format": "pt"})
        names.append(list(shard))
        total += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    files = [f"model-{index + 1:05}-of-{len(names):05}.safetensors" for index in range(len(names))]
    for index, file in enumerate(files if len(files) > 1 else ["model.safetensors"]):
        # The library leaves its files to their owner alone, and a server often runs as another user.
        (folder / f"{index}.part").rename(folder / file).chmod(folder.stat().st_mode & 0o666)
    if len(files) > 1:
        places = {name: file for file, held in zip(files, names, strict=True) for name in held}
        write_json(
            folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": places}
        )
    return total


def _shards(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[name], size = tensor.contiguous(), size + tensor.nbytes
    yield shard
