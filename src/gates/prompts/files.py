"""A user's file -> its prompts."""

import unicodedata
from collections.abc import Callable
from itertools import islice
from pathlib import Path

from gates.common.errors import InputError
from gates.prompts.decoding import decode
from gates.prompts.documents import Records
from gates.prompts.entry import Entry
from gates.prompts.json_file import read_json
from gates.prompts.parquet_file import read_parquet
from gates.prompts.records import read_record
from gates.prompts.source import MAX_BYTES, MAX_PROMPTS, Source, too_large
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


def read_file(path: str, settings: PromptSettings) -> tuple[list[Entry], list[str]]:
    """The file's prompts in their order, and a sentence for each guess that was made in reading it."""
    source = Source(path, settings)
    data, kind = _read_bytes(path), _format(path, settings)
    records = (
        read_parquet(data, source) if kind == "parquet" else TEXT_READERS[kind](decode(data, source), source)
    )
    taken = list(islice(records, min(settings.limit or MAX_PROMPTS + 1, MAX_PROMPTS + 1)))
    if not taken:
        raise InputError(f"{path} holds no prompts. Add some, or choose another prompts.file.")
    if len(taken) > MAX_PROMPTS:
        raise InputError(
            f"{path} holds more than the limit of {MAX_PROMPTS:,} prompts. Take the first N with "
            "prompts.limit=N."
        )
    entries = [read_record(record, where, source) for where, record in taken]
    _note_lookalikes(entries, source)
    return entries, source.notes


def _note_lookalikes(entries: list[Entry], source: Source) -> None:
    """Text is never normalized, as a server would see it raw too. But what nobody can see deserves a word."""
    texts = [entry.text or "" for entry in entries]
    texts += [message["content"] for entry in entries for message in entry.messages or []]
    if any("\xa0" in text for text in texts):
        source.note("it has no-break spaces. They are kept, and give other tokens than plain spaces do.")
    if not all(unicodedata.is_normalized("NFC", text) for text in texts):
        source.note(
            "it has accents apart from their letters (not NFC). They are kept, and may change the tokens."
        )


def _read_bytes(path: str) -> bytes:
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(
            f"prompts.file={path} cannot be read: {getattr(error, 'strerror', None) or error}. "
            f"Give a file's path, absolute or relative to {Path.cwd()}."
        ) from None
    if len(data) > MAX_BYTES:
        raise too_large(path)
    if data.startswith(b"version https://git-lfs.github.com/spec/"):
        raise InputError(f"{path} is a Git LFS pointer, and not the file itself. Run: git lfs pull")
    return data


def _format(path: str, settings: PromptSettings) -> str:
    extension = Path(path).suffix.removeprefix(".").lower()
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
