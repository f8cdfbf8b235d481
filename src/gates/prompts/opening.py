"""Opens a prompt file, reads as much of it as is needed, and turns its bytes into text."""

import codecs
import gzip
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from gates.common.errors import InputError
from gates.prompts.source import MAX_BYTES, Source, too_large

LONGEST_READ = 2**20
"""The most bytes that are read as one line. A longer line counts as several."""
NOT_PROMPTS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file. Save it as CSV or as plain text",
    b"\x1f\x8b": "compressed with gzip twice. Unpack it",
    b"PAR1\x15": "a Parquet file. Set prompts.format=parquet",
    b"%PDF-": "a PDF. Save the prompts as plain text",
    b"{\\rtf": "rich text. Save it as plain text",
}


@contextmanager
def open_bytes(path: str, setting: str, if_damaged: str = "Copy it again.") -> Iterator[IO[bytes]]:
    try:
        file = Path(path).expanduser().open("rb")
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(
            f"{setting}={path} cannot be read: {getattr(error, 'strerror', None) or error}. "
            f"Give a file's path, absolute or relative to {Path.cwd()}."
        ) from None
    with file:
        try:
            start = file.peek()
            if start.startswith(b"version https://git-lfs.github.com/spec/"):
                raise InputError(f"{path} is a Git LFS pointer, and not the file itself. Run: git lfs pull")
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if start.startswith(b"\x1f\x8b") else file
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"{path} cannot be read to its end: {error}. {if_damaged}") from None


def read_whole(file: IO[bytes], name: str) -> bytes:
    data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise too_large(name)
    return data


def growing_starts(file: IO[bytes], lines: int) -> Iterator[tuple[bytes, bool]]:
    """Ever longer starts of the file, from `lines` lines up to `MAX_BYTES`, each with whether it is whole."""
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
    """The bytes without a last character that the cut may have split. Zeros occur in UTF-16 and UTF-32."""
    return data[: len(data) // 4 * 4] if b"\0" in data else data.rstrip(bytes(range(0x80, 0x100)))


def decode(data: bytes, source: Source) -> str:
    """The file's text, with plain line ends. An encoding other than UTF-8 is noted."""
    for start, what in NOT_PROMPTS.items():
        if data.startswith(start):
            raise InputError(f"{source.name} is {what}.")
    remedy = "Save it again as UTF-8, or name its encoding, as in prompts.encoding=cp1251, gbk or utf-16-le."
    if encoding := source.settings.encoding:
        try:
            text = data.decode(encoding)
        except UnicodeError as error:
            raise InputError(f"{source.name} is not valid {encoding} ({error}). {remedy}") from None
    else:
        from bs4 import UnicodeDammit

        # It goes by a byte order mark, and else by this list. Latin-1 takes any bytes, so it never gets as
        # far as the detectors that may be installed.
        decoded = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252", "latin-1"])
        text, encoding = decoded.unicode_markup or "", str(decoded.original_encoding)
        if encoding == "latin-1":
            raise InputError(f"{source.name} is neither UTF-8 nor Windows-1252. {remedy}")
    if "\0" in text:
        raise InputError(f"{source.name} holds NUL bytes, so it is not text in {encoding}. {remedy}")
    if not codecs.lookup(encoding).name.startswith("utf-8"):
        source.note(f"read as {encoding}. prompts.encoding=NAME sets another.")
    # CR CR LF is what Python's csv module writes on Windows, unless it is told otherwise.
    text = re.sub(r"\r(\r?\n)?", "\n", text.removesuffix("\x1a"))
    # Files that were joined with cat have a mark at the start of each part.
    return _unfenced(re.sub("\n\ufeff+", "\n", text.lstrip("\ufeff")))


def _unfenced(text: str) -> str:
    """Blank out a Markdown fence around the whole file, as a copy from a chat has. No line moves."""
    opening = re.match(r"(\s*)```\w* *(?=\n)", text)
    if opening and text.rstrip().endswith("\n```") and text.count("\n```", opening.end()) == 1:
        return opening[1] + text.rstrip()[opening.end() : -len("```")]
    return text
