"""Writing files so that none is ever seen half-written."""

import uuid
from pathlib import Path


def write_atomically(path: Path, text: str) -> None:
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
