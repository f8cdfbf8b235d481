"""A baseline's tokens as a small file for a repository, to gate later commits or other machines against."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gates.common.errors import InputError
from gates.common.files import write_atomically
from gates.common.hashing import digest
from gates.engines.devices import describe_device
from gates.engines.protocols import Generated
from gates.sides import provenance
from gates.sides.job import Job
from gates.sides.tokens_file import TOKENS_FILE

_DIFFERENCES = {
    "checkpoint": "other weights",
    "baseline": "other formats in the baseline, or other rounding of its activations or cache",
    "prompts": "other prompts",
}
_REMEDY = "Run with the settings that it was written with, or write it again with gate.save_baseline_tokens."


class StoredTokens(NamedTuple):
    sequences: list[Generated]
    note: str


def _conditions(job: Job) -> dict[str, Any]:
    """What must be the same for the tokens to mean the same. The code, machine and batch size may differ."""
    return {
        "checkpoint": job.baseline.arithmetic.weights,
        "baseline": job.baseline.arithmetic.definition(),
        "prompts": digest(job.prompt_tokens),
        "generation.max_new_tokens": job.settings.generation.max_new_tokens,
        "generation.stop_at_eos": job.settings.generation.stop_at_eos,
    }


def save_tokens(job: Job, name: str, sequences: Sequence[Generated]) -> str:
    """Returns a note that says what became of the file."""
    if not all(each.finite for each in sequences):
        return f"{name} was not written, as the baseline's logits were not finite."
    head = {
        "kind": TOKENS_FILE.kind,
        "version": TOKENS_FILE.version,
        "model": job.baseline.model.name,
        "policy": job.baseline.policy.name,
        "device": describe_device(job.baseline.device),
        "versions": provenance.versions(),
        "conditions": _conditions(job),
    }
    # One sequence a line, so that a diff shows which prompts changed.
    fields = "".join(f"  {json.dumps(key)}: {json.dumps(value)},\n" for key, value in head.items())
    lines = ",\n".join(f"    {json.dumps(each.tokens)}" for each in sequences)
    write_atomically(Path(name).expanduser(), f'{{\n{fields}  "tokens": [\n{lines}\n  ]\n}}\n')
    return f"The baseline's tokens were written to {name}."


def load_tokens(job: Job) -> StoredTokens | None:
    if (stored := job.tokens_file) is None:
        return None
    name = job.settings.gate.baseline_tokens
    for condition, value in _conditions(job).items():
        if (written := stored["conditions"].get(condition)) != value:
            detail = _DIFFERENCES.get(condition, f"{condition}={json.dumps(written)}")
            raise InputError(f"gate.baseline_tokens={name} was written with {detail}. {_REMEDY}")
    sequences = stored["tokens"]
    if len(sequences) != len(job.prompts) or not all(_is_whole(job, each) for each in sequences):
        raise InputError(
            f"gate.baseline_tokens={name} is damaged: it does not hold one whole sequence for each prompt. "
            "Restore it, or write it again with gate.save_baseline_tokens."
        )
    note = f"The baseline's tokens come from {name}, written on {stored.get('device')}."
    return StoredTokens([Generated(tokens) for tokens in sequences], note)


def _is_whole(job: Job, tokens: object) -> bool:
    """Whether generation could have given this sequence."""
    settings = job.settings.generation
    if not isinstance(tokens, list) or not 0 < len(tokens) <= settings.max_new_tokens:
        return False
    if not all(type(token) is int and 0 <= token < job.model.vocab_size for token in tokens):
        return False
    ended = settings.stop_at_eos and tokens[-1] in job.model.end_tokens
    return ended or len(tokens) == settings.max_new_tokens
