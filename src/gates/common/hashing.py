"""The hashes behind every key, checksum and fingerprint."""

import hashlib
import json
from pathlib import Path

from gates.common.errors import InputError


def digest(value: object) -> str:
    """The SHA-256 of plain JSON values."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
