"""A hash of a checkpoint's content that does not depend on where it lies."""

import hashlib
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PIECE = 64 << 20
"""Files are hashed in pieces of this size, in parallel. Changing it changes every fingerprint."""
_READ = 1 << 20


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
    digest = hashlib.sha256()
    with path.open("rb") as file:
        file.seek(start)
        for _ in range(PIECE // _READ):
            if not (data := file.read(_READ)):
                break
            digest.update(data)
    return digest.digest()
