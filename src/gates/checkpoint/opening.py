"""A model's settings -> its files on this machine, and their reader. Each is imported once it is needed."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gates.checkpoint.architecture import describe
from gates.checkpoint.base import Checkpoint
from gates.checkpoint.files import is_apr, is_gguf, refuse_foreign
from gates.checkpoint.random_weights import RandomCheckpoint
from gates.checkpoint.safetensors.quantization import parse_quantization
from gates.common.errors import InputError
from gates.settings.model import ModelSettings

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_HUB_GGUF = re.compile(r"(\w[\w.-]*/\w[\w.-]*):(\w[\w./-]*)")


def open_checkpoint(model: ModelSettings) -> Checkpoint:
    """Find or download the checkpoint, and check its config and the shape of every tensor."""
    if model.path is None and model.random is not None:
        return RandomCheckpoint(model.name, model.random)

    def check_config(config: dict[str, Any]) -> None:
        describe(config, model.label)
        parse_quantization(config, model.label)

    path = locate(model, check_config)
    if path.is_dir():
        from gates.checkpoint.safetensors.folder import FolderCheckpoint

        return FolderCheckpoint(model.label, path)
    from gates.checkpoint.apr.file import AprCheckpoint
    from gates.checkpoint.gguf.file import GgufCheckpoint

    return (AprCheckpoint if is_apr(path) else GgufCheckpoint)(model.label, path)


def locate(
    model: ModelSettings, check_config: Callable[[dict[str, Any]], None] | None = None, bare: bool = False
) -> Path:
    """A folder that holds a config.json, or a GGUF or APR file.

    `check_config` sees a hub model's config.json before its weights are downloaded, and may refuse it.
    With `bare`, a folder's are not downloaded.
    """
    if not model.path:
        raise InputError(
            f"The model '{model.name}' has no files. Set model.path to a hub id, a folder or a GGUF file."
        )
    path = Path(model.path).expanduser()
    if path.exists():
        if model.revision is not None:
            raise InputError(f"{path} is on disk, so model.revision cannot apply. Set model.revision=null.")
        return _check_local(path)
    from gates.checkpoint.hub import download, download_gguf

    if named := _HUB_GGUF.fullmatch(model.path):
        return _check_local(download_gguf(named[1], named[2], model.revision))
    if not _HUB_ID.fullmatch(model.path) or path.suffix.lower() in (".gguf", ".apr", ".safetensors"):
        raise InputError(
            f"{path} does not exist. Give a folder, a GGUF or APR file, or a hub id (owner/name)."
        )
    return download(model.path, model.revision, check_config, bare)


def _check_local(path: Path) -> Path:
    if is_gguf(path) or is_apr(path):
        return path
    if not path.is_dir():
        refuse_foreign(path)
        raise InputError(
            f"{path} is not a GGUF file or an APR file. "
            "For safetensors, give the folder that holds them and config.json."
        )
    if (path / "adapter_config.json").exists():
        raise InputError(f"{path} holds a PEFT adapter. Merge it into the weights, and give that folder.")
    if (path / "config.json").exists():
        return path
    if found := sorted(file for file in path.iterdir() if is_gguf(file) or is_apr(file)):
        raise InputError(f"{path} has no config.json. To run a single file, name it, such as {found[0]}.")
    raise InputError(f"{path} has no config.json. Give the folder that holds it and the weights.")
