"""A prompt file's bytes, unpacked, and no more of them than are needed."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from gates.common.errors import InputError
from gates.prompts.source import MAX_BYTES, too_large

LONGEST_READ = 2**20
"""A longer line counts as several."""


@contextmanager
def open_bytes(path: str) -> Iterator[IO[bytes]]:
    try:
        file = Path(path).expanduser().open("rb")
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(
            f"prompts.file={path} cannot be read: {getattr(error, 'strerror', None) or error}. "
            f"Give a file's path, absolute or relative to {Path.cwd()}."
        ) from None
    with file:
        try:
            start = file.peek()
            if start.startswith(b"version https://git-lfs.github.com/spec/"):
                raise InputError(f"{path} is a Git LFS pointer, and not the file itself. Run: git lfs pull")
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if start.startswith(b"\x1f\x8b") else file
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(
                f"{path} cannot be read to its end: {error}. Copy it again, or take the prompts before the "
                "damage with prompts.limit=N."
            ) from None


def read_whole(file: IO[bytes], name: str) -> bytes:
    data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise too_large(name)
    return data


def growing_starts(file: IO[bytes], lines: int) -> Iterator[tuple[bytes, bool]]:
    """The first `lines` lines, then ever more up to `MAX_BYTES`, each with whether that is all."""
    data = bytearray()
    while len(data) <= MAX_BYTES:
        try:
            for _ in range(lines):
                data += (line := file.readline(LONGEST_READ))
                if not line or len(data) > MAX_BYTES:
                    break
        except (OSError, EOFError, zlib.error):
            yield _whole_characters(bytes(data)), False
            raise
        if not line:
            # An unfinished last line may end inside a character, or in the zeros that a crash leaves.
            if b"\n" in data and not data.endswith(b"\n"):
                yield _whole_characters(bytes(data[: data.rindex(b"\n") + 1])), False
            yield bytes(data), True
            return
        yield _whole_characters(bytes(data)), False
        lines *= 2


def _whole_characters(data: bytes) -> bytes:
    """Zeros mean UTF-16 or UTF-32, whose units a cut must not split."""
    return data[: len(data) // 4 * 4] if b"\0" in data else data.rstrip(bytes(range(0x80, 0x100)))
