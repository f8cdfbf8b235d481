"""A checkpoint's files: what each is by its first bytes, the small ones' content, and a hash of all."""

import hashlib
import json
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import Any

from gates.common.errors import InputError

PIECE = 64 << 20
"""Files are hashed in pieces of this size, in parallel. Changing it changes every fingerprint."""
_UNPICKLE = "which is never loaded, since that can run code. Convert it to safetensors."
_REFUSED = {
    b"version https://git-lfs": "is a Git LFS pointer, not the file itself. Run `git lfs pull` there.",
    b"APRN": "is an APR file of version 1, and only version 2 is read. Import the model again.",
    b"PK\x03\x04": f"is a zip archive or a PyTorch pickle, {_UNPICKLE}",
}


def first_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(64)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path and its rights.") from error


def is_gguf(path: Path) -> bool:
    return path.is_file() and first_bytes(path).startswith(b"GGUF")


def is_apr(path: Path) -> bool:
    return path.is_file() and first_bytes(path).startswith(b"APR\0")


def refuse_foreign(path: Path) -> None:
    """Name the kinds of file that turn up in place of a checkpoint's own."""
    start = first_bytes(path)
    for magic, message in _REFUSED.items():
        if start.startswith(magic):
            raise InputError(f"{path} {message}")


def read_json(path: Path) -> dict[str, Any]:
    refuse_foreign(path)
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Repair it or download it again.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object. Repair it or download it again.")
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote."""
    return " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__


def fingerprint_files(files: Iterable[Path]) -> str:
    """Every byte counts, and so does the files' order. Their names and times do not."""
    total = hashlib.sha256()
    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
        for file in files:
            size = file.stat().st_size
            starts = range(0, size, PIECE)
            total.update(size.to_bytes(8, "little"))
            total.update(b"".join(pool.map(_hash_piece, [file] * len(starts), starts)))
    return total.hexdigest()


def _hash_piece(path: Path, start: int) -> bytes:
    length = min(PIECE, path.stat().st_size - start)
    with path.open("rb") as file, mmap(file.fileno(), length, access=ACCESS_READ, offset=start) as piece:
        return hashlib.sha256(piece).digest()
