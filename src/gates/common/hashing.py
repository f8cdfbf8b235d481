"""The hashes behind every key, checksum and fingerprint."""

import hashlib
import json
from functools import cache
from pathlib import Path

from gates.common.errors import InputError


def digest(value: object) -> str:
    """The SHA-256 of plain JSON values."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


@cache
def code_fingerprint() -> str:
    root = Path(__file__).parents[1]
    sources = (path for path in root.rglob("*") if path.suffix in (".py", ".cu", ".cuh", ".h"))
    return digest({path.relative_to(root).as_posix(): file_digest(path) for path in sources})
