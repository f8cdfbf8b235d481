"""What a multimodal checkpoint holds beside its text decoder. No prompt runs it."""

import hashlib
import re

import torch

from gates.checkpoint.safetensors.shards import Shards
from gates.common.hashing import digest

NOT_TEXT = re.compile(r"(^|\.)(vision\w*|visual|audio\w*|embed_(vision|audio)|\w*projector|connector)\.")


def rest_note(source: str) -> str:
    return f"{source}: only its text decoder ran. The rest, such as vision, was not judged."


def rest_fingerprint(shards: Shards) -> str | None:
    """Of their values in bf16 and not of their names, which differ by version."""
    hashes = []
    for name in filter(NOT_TEXT.search, shards.entries):
        values = shards.read(name, torch.device("cpu")).bfloat16().flatten()
        hashes.append(hashlib.sha256(values.view(torch.uint8).numpy().data).hexdigest())
    return digest(sorted(hashes)) if hashes else None
