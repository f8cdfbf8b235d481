"""Reads the requests in a user's file, in whichever format it has."""

import io
import re
import unicodedata
from pathlib import Path
from typing import IO

from gates.common.errors import InputError
from gates.prompts.json_file import read_json
from gates.prompts.keys import PROMPT_KEYS, TEXT_KEYS, key_of
from gates.prompts.opening import decode, growing_starts, open_bytes, read_whole
from gates.prompts.parquet_file import read_parquet
from gates.prompts.records import take_requests
from gates.prompts.request import Request, text_of
from gates.prompts.source import MAX_BYTES, MAX_PROMPTS, Records, Source, excerpt
from gates.prompts.table_file import SAMPLED_LINES, read_table
from gates.prompts.yaml_file import read_yaml
from gates.settings.prompts import FILE_FORMATS, PromptSettings

OTHER_EXTENSIONS = {"yml": "yaml", "ndjson": "jsonl"}
ONLY_FOR = {
    "column": ("jsonl", "json", "csv", "tsv", "yaml", "parquet"),
    "delimiter": ("csv", "tsv"),
    "header": ("txt", "csv", "tsv"),
    "encoding": ("txt", "jsonl", "json", "csv", "tsv", "yaml"),
}
"""The formats to which each of these settings applies."""

_JSON_RECORD = re.compile(rf'\s*(\[\s*)?\{{[^{{}}]*"({"|".join(PROMPT_KEYS)})"\s*:', re.IGNORECASE)


def read_file(source: Source) -> list[Request]:
    """The file's prompts in their order. `source` collects what was guessed or left out in reading it."""
    path, settings = source.name, source.settings
    count = min(settings.limit or MAX_PROMPTS + 1, MAX_PROMPTS + 1)
    if_damaged = "Copy it again, or take the prompts before the damage with prompts.limit=N."
    with open_bytes(path, "prompts.file", if_damaged) as file:
        kind = _format(path, settings)
        if kind == "parquet":
            requests = take_requests(read_parquet(file, source), count, source)
        elif settings.limit is None or kind == "yaml":  # whose last key may apply to its first prompt
            requests = _read_bytes(read_whole(file, path), kind, count, source)
        else:
            requests = _read_start(file, kind, count, source)
    if not requests:
        raise InputError(f"{path} holds no prompts. Add some, or choose another prompts.file.")
    if len(requests) > MAX_PROMPTS:
        raise InputError(
            f"{path} holds more than the limit of {MAX_PROMPTS:,} prompts. Take the first N with "
            "prompts.limit=N."
        )
    _note_lookalikes(requests, source)
    return requests


def _read_bytes(data: bytes, kind: str, count: int, source: Source) -> list[Request]:
    text = decode(data, source)
    if not source.whole and text.lstrip().startswith("```"):  # Only the end shows whether it is a fence.
        return []
    readers = {"txt": _read_lines, "csv": read_table, "tsv": read_table, "yaml": read_yaml}
    return take_requests(readers.get(kind, read_json)(text, source), count, source)


def _read_start(file: IO[bytes], kind: str, count: int, source: Source) -> list[Request]:
    """Reads on until `count` prompts are whole, so that nothing after them matters."""
    lines = count + SAMPLED_LINES if kind in ("csv", "tsv") else max(count, 2)
    cause = ""
    for data, whole in growing_starts(file, lines):
        source.whole, source.notes, source.unread = whole, [], []
        try:
            requests = _read_bytes(data, kind, count, source)
        except InputError as error:
            if whole:
                raise
            cause = f" Reading stopped at this: {error}"  # which the cut itself may have caused
        else:
            if whole or len(requests) == count:
                return requests
    raise InputError(
        f"The first {count:,} prompts of {source.name} are not within the limit of {MAX_BYTES >> 20} MiB. "
        f"Lower prompts.limit, or copy them into a .jsonl file.{cause}"
    )


def _note_lookalikes(requests: list[Request], source: Source) -> None:
    """Notes characters that look ordinary but give other tokens. They stay, as they would for a server."""
    texts = [request.text or "" for request in requests]
    texts += [text_of(message) for request in requests for message in request.messages or []]
    if any("\xa0" in text for text in texts):
        source.note("it has no-break spaces. They are kept, and give other tokens than plain spaces do.")
    if not all(unicodedata.is_normalized("NFC", text) for text in texts):
        source.note(
            "it has accents apart from their letters (not NFC). They are kept, and may change the tokens."
        )


def _format(path: str, settings: PromptSettings) -> str:
    extension = Path(path.lower().removesuffix(".gz")).suffix.removeprefix(".")
    kind = settings.format or OTHER_EXTENSIONS.get(extension, extension)
    if kind not in FILE_FORMATS:
        raise InputError(
            f"The extension of {path} names no format for prompts. Save it as one of these, or name the one "
            f"that it is with prompts.format=NAME: {', '.join(FILE_FORMATS)}."
        )
    for name, kinds in ONLY_FOR.items():
        if getattr(settings, name) is not None and kind not in kinds:
            raise InputError(
                f"prompts.{name} does not apply to {path}, which is read as {kind}. Remove it, or name "
                "another format with prompts.format=NAME."
            )
    return kind


def _read_lines(text: str, source: Source) -> Records:
    """A .txt file holds a prompt a line."""
    if source.settings.format is None and _JSON_RECORD.match(text[:4096]):
        raise InputError(
            f"{source.name} starts like a JSON file of prompts. Set prompts.format=jsonl if it is one, or "
            "prompts.format=txt if each line is a prompt as it stands."
        )
    header = source.settings.header
    # Not splitlines(), which also breaks at form feeds and at Unicode's separators.
    for number, line in enumerate(io.StringIO(text), 1):
        if number <= (header or 0) or not line.strip():
            continue
        if header is None and key_of(line) in TEXT_KEYS:
            raise InputError(
                f"{source.line(number)}, {excerpt(line.strip())}, may be a header or a prompt. Set "
                f"prompts.header={number} to skip it, or prompts.header=0 to keep it."
            )
        header = header or 0
        if not source.whole and not line.endswith("\n"):
            return
        yield source.line(number), line.strip()
