"""Writing files so that none is ever seen half-written."""

import hashlib
import json
import uuid
from pathlib import Path
from typing import Any

from gates.common.hashing import digest

PRIVATE_FOLDER = "private"


def write_atomically(path: Path, text: str) -> None:
    path = path.resolve()  # a link stays a link
    write_together(path.parent, {path.name: text})


def write_together(folder: Path, texts: dict[str, str]) -> None:
    """Put the files in place in their order, and only once the disk has taken all of them."""
    folder.mkdir(parents=True, exist_ok=True)
    drafts = {name: folder / f".{name}.{uuid.uuid4().hex}.part" for name in texts}
    try:
        for name, text in texts.items():
            drafts[name].write_bytes(text.encode())
        for name, draft in drafts.items():
            draft.replace(folder / name)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


def write_private(folder: Path, name: str, text: str) -> Path:
    """Write a file that may hold users' traffic into a run's folder, readable by its owner only.

    The hash of the content is added to `name`, so that a later run can tell the file from anyone else's.
    """
    path = folder / PRIVATE_FOLDER / name
    path = path.with_stem(f"{path.stem}-{_short_hash(text.encode())}")
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_atomically(path, text)
    path.chmod(0o600)
    return path


def private_files(folder: Path) -> list[Path]:
    """The files that `write_private` wrote into `folder`, and that nobody has changed since."""
    named = (folder / PRIVATE_FOLDER).glob(f"*-{'[0-9a-f]' * 12}*")
    return [path for path in named if path.is_file() and path.stem.endswith(_short_hash(path.read_bytes()))]


def _short_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def write_sealed(path: Path, key: str, value: object) -> None:
    """Keep JSON with a hash of itself and of `key`. Killed and racing writers then need no lock."""
    value = json.loads(json.dumps(value))  # as it will be read: integer keys sort differently as text
    write_atomically(path, json.dumps({"checksum": digest([key, value]), "value": value}))


def read_sealed(path: Path, key: str) -> Any:
    """The value, or None where the file is absent, damaged or sealed with another key."""
    try:
        entry = json.loads(path.read_bytes())
        return entry["value"] if entry["checksum"] == digest([key, entry["value"]]) else None
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None
