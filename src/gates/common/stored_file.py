"""A JSON file that users keep between runs, which says what kind it is and of which version."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gates.common.errors import InputError


@dataclass(frozen=True)
class StoredFile:
    kind: str
    version: int
    """The one that is written. Every earlier one is read too."""
    noun: str
    read_by: str
    written_by: str
    """These two are the settings that name such a file."""
    max_bytes: int

    def require_writable(self, name: str) -> None:
        """Refuse early a place that cannot be written, or that holds a file of another kind."""
        path, setting = Path(name).expanduser(), f"{self.written_by}={name}"
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
            raise InputError(f"{setting} cannot be written. Name a file in a writable folder.")
        if path.exists() and path.stat().st_size:
            with path.open("rb") as file:
                if self.kind.encode() not in file.read(256):
                    raise InputError(f"{setting} would replace another kind of file. Name a new one.")

    def read(self, name: str) -> dict[str, Any]:
        path = Path(name).expanduser()
        try:
            stored = json.loads(path.read_bytes()) if path.stat().st_size <= self.max_bytes else None
        except OSError as error:
            raise InputError(
                f"Cannot read {self.read_by}={name}: {error.strerror}. "
                f"Check the path, or write the file with {self.written_by}."
            ) from error
        except (ValueError, RecursionError):
            raise self.damaged(name) from None
        if not isinstance(stored, dict) or stored.get("kind") != self.kind:
            raise self.damaged(name)
        if stored.get("version") not in range(1, self.version + 1):
            raise InputError(
                f"{self.read_by}={name} has version {stored.get('version')}, but this release reads "
                f"up to version {self.version}. Upgrade gates, or write the file again."
            )
        return stored

    def damaged(self, name: str) -> InputError:
        return InputError(
            f"{self.read_by}={name} is not a whole {self.noun}. "
            f"Restore it, or write one with {self.written_by}."
        )
