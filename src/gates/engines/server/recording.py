"""A server's generations and logprobs as a file, to stand in for it when it no longer runs."""

import base64
import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import TypeAdapter

from gates.checkpoint import Model
from gates.common.errors import InputError
from gates.common.files import write_atomically
from gates.common.hashing import digest
from gates.common.stored_file import StoredFile
from gates.engines.protocols import ABSENT, Advance, Generated, Tokens, Top
from gates.engines.server.client import Body
from gates.engines.server.remote import Findings, Remote
from gates.results.server import ServerResult
from gates.settings.generation import GenerationSettings

RECORDING = StoredFile(
    kind="gates server recording",
    version=2,
    noun="recording",
    read_by="recording",
    written_by="server.record",
    max_bytes=2 << 30,
)


@dataclass
class _Sequence:
    tokens: list[int]
    finite: bool
    ids: str
    """[steps, k] little-endian int32, in base64."""
    logprobs: str
    """Likewise, in fp32."""


@dataclass
class _Content:
    server: ServerResult
    conditions: dict[str, Any]
    findings: Findings
    sequences: list[_Sequence]
    paths: dict[str, dict[int, _Sequence]] = field(default_factory=dict)


_CONTENT = TypeAdapter(_Content)
_LONGEST = "longest prompt"
"""A condition that follows from the prompts, and that earlier recordings lack."""


def conditions_of(prompts: Tokens, settings: GenerationSettings, end_tokens: Collection[int]) -> Body:
    """The inputs of a generation. A recording is valid only for a run with the same ones."""
    return {
        "prompts": digest([list(prompt) for prompt in prompts]),
        _LONGEST: max(map(len, prompts)),
        "end tokens": sorted(end_tokens),
        "generation.max_new_tokens": settings.max_new_tokens,
        "generation.stop_at_eos": settings.stop_at_eos,
    }


def write_recording(name: str, remote: Remote, conditions: Body, generated: Sequence[Generated]) -> None:
    paths = {path: {i: _packed(each) for i, each in found.items()} for path, found in remote.paths.items()}
    content = _Content(remote.server, conditions, remote.findings, list(map(_packed, generated)), paths)
    plain = _CONTENT.dump_python(content, mode="json")
    stored = {
        "kind": RECORDING.kind,
        "version": RECORDING.version,
        "checksum": digest(plain),
        "content": plain,
    }
    write_atomically(Path(name).expanduser(), json.dumps(stored) + "\n")


def recorded_prompts(name: str) -> tuple[int, int]:
    """The number of the recording's prompts, and the length of the longest, or 0 where it does not say."""
    content = _read(name)
    return len(content.sequences), content.conditions.get(_LONGEST, 0)


def _read(name: str) -> _Content:
    stored = RECORDING.read(name)
    if stored.get("checksum") != digest(stored.get("content")):
        raise RECORDING.damaged(name)
    try:
        return _CONTENT.validate_python(stored.get("content"))
    except ValueError:
        raise RECORDING.damaged(name) from None


class Recording(Remote):
    live = False

    def __init__(self, name: str, model: Model) -> None:
        self._name = name
        content = _read(name)
        try:
            self._generated = list(map(_unpacked, content.sequences))
            self.paths = {
                path: {i: _unpacked(each) for i, each in found.items()}
                for path, found in content.paths.items()
            }
        except ValueError:
            raise RECORDING.damaged(name) from None
        listed = [
            [*each.tokens, *(each.top.ids.unique().tolist() if each.top else ())]
            for each in chain(self._generated, *map(dict.values, self.paths.values()))
        ]
        listed += [[*each.reply.prompt, *each.reply.tokens] for each in content.findings.chat or ()]
        for ids in listed:
            if not all(ABSENT <= token < model.vocab_size for token in ids):
                raise InputError(f"recording={name} is of another model than {model.name}. Set model.path.")
        self.server, self.findings, self._conditions = content.server, content.findings, content.conditions
        self.server["recording"] = name
        self.notes = [f"{name} is a recording of the server at {self.server['url']}."]

    def generate(
        self,
        prompts: Tokens,
        settings: GenerationSettings,
        end_tokens: Collection[int],
        on_progress: Advance | None = None,
    ) -> list[Generated]:
        for condition, value in conditions_of(prompts, settings, end_tokens).items():
            if condition != _LONGEST and (written := self._conditions.get(condition)) != value:
                detail = f"{condition}={json.dumps(written)}" if "." in condition else f"other {condition}"
                raise InputError(
                    f"recording={self._name} was made with {detail}. "
                    "Run with the model and settings that it was made with, or record the server again."
                )
        if len(self._generated) != len(prompts):
            raise RECORDING.damaged(self._name)
        if on_progress:
            on_progress(len(prompts) * settings.max_new_tokens)
        return self._generated

    def score_top(
        self,
        prompts: Tokens,
        sequences: Tokens,
        batch_size: int,
        wanted: Sequence[Top],
        on_progress: Advance | None = None,
    ) -> list[Top]:
        raise InputError(f"recording={self._name} cannot score other tokens. Make the other side a live one.")

    def tokenize(self, text: str, special: bool = False) -> list[int] | None:
        return self.findings.tokenized.get(digest([text, special]))

    def chat_tokens(self, request: Body) -> list[int] | None:
        return self.findings.tokenized.get(digest(request))


def _packed(generated: Generated) -> _Sequence:
    def text(values: torch.Tensor, dtype: str) -> str:
        return base64.b64encode(values.numpy().astype(dtype).tobytes()).decode()

    assert generated.top is not None
    ids, logprobs = generated.top
    return _Sequence(generated.tokens, generated.finite, text(ids, "<i4"), text(logprobs, "<f4"))


def _unpacked(stored: _Sequence) -> Generated:
    def values(text: str, dtype: str, wide: type) -> torch.Tensor:
        flat = np.frombuffer(base64.b64decode(text), dtype)
        return torch.from_numpy(flat.reshape(len(stored.tokens), -1 if stored.tokens else 1).astype(wide))

    top = Top(values(stored.ids, "<i4", np.int64), values(stored.logprobs, "<f4", np.float32))
    return Generated(stored.tokens, stored.finite, top)
