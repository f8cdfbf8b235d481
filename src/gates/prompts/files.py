"""A user's file -> its prompts."""

import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import IO

from gates.common.errors import InputError
from gates.prompts.decoding import decode
from gates.prompts.documents import Records
from gates.prompts.entries import take_entries
from gates.prompts.json_file import read_json
from gates.prompts.opening import growing_starts, open_bytes, read_whole
from gates.prompts.parquet_file import read_parquet
from gates.prompts.request import Request, text_of
from gates.prompts.source import MAX_BYTES, MAX_PROMPTS, Source
from gates.prompts.table_dialect import SAMPLED_LINES
from gates.prompts.table_file import read_table
from gates.prompts.text_file import read_text
from gates.prompts.yaml_file import read_yaml
from gates.settings.prompts import FILE_FORMATS, PromptSettings

OTHER_EXTENSIONS = {"yml": "yaml", "ndjson": "jsonl"}
TEXT_READERS: dict[str, Callable[[str, Source], Records]] = {
    "txt": read_text,
    "jsonl": read_json,
    "json": read_json,
    "csv": read_table,
    "tsv": read_table,
    "yaml": read_yaml,
}
ONLY_FOR = {
    "column": ("jsonl", "json", "csv", "tsv", "yaml", "parquet"),
    "delimiter": ("csv", "tsv"),
    "header": ("txt", "csv", "tsv"),
    "encoding": tuple(TEXT_READERS),
}


def read_file(path: str, settings: PromptSettings) -> tuple[list[Request], list[str]]:
    """The file's prompts in their order, and a sentence for each guess that was made in reading it."""
    count = min(settings.limit or MAX_PROMPTS + 1, MAX_PROMPTS + 1)
    with open_bytes(path) as file:
        kind, source = _format(path, settings), Source(path, settings)
        if kind == "parquet":
            entries = take_entries(read_parquet(file, source), count, source)
        elif settings.limit is None or kind == "yaml":  # whose last key may apply to its first prompt
            entries = _read_text(read_whole(file, path), kind, count, source)
        else:
            entries = _read_start(file, kind, count, source)
    if not entries:
        raise InputError(f"{path} holds no prompts. Add some, or choose another prompts.file.")
    if len(entries) > MAX_PROMPTS:
        raise InputError(
            f"{path} holds more than the limit of {MAX_PROMPTS:,} prompts. Take the first N with "
            "prompts.limit=N."
        )
    _note_lookalikes(entries, source)
    return entries, source.notes


def _read_text(data: bytes, kind: str, count: int, source: Source) -> list[Request]:
    text = decode(data, source)
    if not source.whole and text.lstrip().startswith("```"):  # Only the end shows whether it is a fence.
        return []
    return take_entries(TEXT_READERS[kind](text, source), count, source)


def _read_start(file: IO[bytes], kind: str, count: int, source: Source) -> list[Request]:
    """Reads on until `count` prompts are whole, so that nothing after them matters."""
    lines = count + SAMPLED_LINES if kind in ("csv", "tsv") else max(count, 2)
    cause = ""
    for data, whole in growing_starts(file, lines):
        source.whole, source.notes = whole, []
        try:
            entries = _read_text(data, kind, count, source)
        except InputError as error:
            if whole:
                raise
            cause = f" Reading stopped at this: {error}"  # which the cut itself may have caused
        else:
            if whole or len(entries) == count:
                return entries
    raise InputError(
        f"The first {count:,} prompts of {source.name} are not within the limit of {MAX_BYTES >> 20} MiB. "
        f"Lower prompts.limit, or copy them into a .jsonl file.{cause}"
    )


def _note_lookalikes(entries: list[Request], source: Source) -> None:
    """Text is never normalized, as a server would see it raw too. But what nobody can see deserves a word."""
    texts = [entry.text or "" for entry in entries]
    texts += [text_of(message) for entry in entries for message in entry.messages or []]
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
