"""Plain text: a prompt a line."""

import io
import re

from gates.common.errors import InputError
from gates.prompts.documents import Records
from gates.prompts.keys import PROMPT_KEYS, TEXT_KEYS, key_of
from gates.prompts.source import Source, excerpt

_JSON_RECORD = re.compile(rf'\s*(\[\s*)?\{{[^{{}}]*"({"|".join(PROMPT_KEYS)})"\s*:', re.IGNORECASE)


def read_text(text: str, source: Source) -> Records:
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
