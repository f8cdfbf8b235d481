"""Whether two checkpoints can be compared token by token."""

import math
import re
from collections.abc import Iterator
from dataclasses import fields

from gates.checkpoint.base import Checkpoint, Model
from gates.checkpoint.spec import ModelSpec
from gates.common.errors import InputError

# Converters store a tied head twice, call Mistral a Llama, and pad the vocabulary.
_FREE = ("tied_head", "family", "vocab_size")
_PADDING = re.compile(r"[\[<].*pad.*[\]>]", re.IGNORECASE)
# GGUF rounds the norm's epsilon and the rope's factors to fp32.
_TOLERANCE = 1e-5


def require_same_model(first: Model, second: Model) -> None:
    """Compares the architecture and the vocabulary. Whether the weights agree is for the gates to say."""
    if difference := next(_differences(first, second), None):
        raise InputError(
            f"{first.name} and {second.name} are different models: {difference}. "
            "Give two checkpoints of one model, such as an original and its quantized copy."
        )


def _differences(first: Model, second: Model) -> Iterator[str]:
    if first.random != second.random:
        yield "one has random weights"
    if first.layer_count != second.layer_count:
        yield f"they have {first.layer_count} and {second.layer_count} layers"
    if isinstance(first, Checkpoint) and isinstance(second, Checkpoint):
        yield from spec_differences(first.spec, second.spec)
    yield from first.config_differences(second)
    # Only tokens that both know: converters pad the vocabulary, and rename the special ones.
    ours, theirs = first.vocabulary(), second.vocabulary()
    low, high = sorted((first.vocab_size, second.vocab_size))
    extra = (token for each in (ours, theirs) for token, index in each.items() if low <= index < high)
    if used := next((token for token in extra if not _PADDING.fullmatch(token)), None):
        yield f"vocab_size is {first.vocab_size} against {second.vocab_size}, so one has no row for {used!r}"
    shared = ours.keys() & theirs.keys()
    if 2 * len(shared) < min(len(ours), len(theirs)):
        yield "their tokenizers have different vocabularies"
    if moved := [token for token in shared if ours[token] != theirs[token]]:
        token = min(moved, key=ours.__getitem__)
        yield f"the token {token!r} has id {ours[token]} against {theirs[token]}"


def spec_differences(first: ModelSpec, second: ModelSpec) -> Iterator[str]:
    for name in (field.name for field in fields(ModelSpec) if field.name not in _FREE):
        one, other = getattr(first, name), getattr(second, name)
        if name == "rope_frequencies":
            if not all(math.isclose(a, b, rel_tol=_TOLERANCE) for a, b in zip(one, other, strict=True)):
                yield "their rope_theta or rope scaling differs"
        elif name == "windows":
            for layer, (a, b) in enumerate(zip(one, other, strict=True)):
                if a != b:
                    yield f"the sliding window of layer {layer} is {a} against {b}"
        elif name == "biased_roles":
            if one != other:
                yield f"only one has biases in {', '.join(sorted(one ^ other))}"
        elif not math.isclose(one, other, rel_tol=_TOLERANCE if name == "norm_eps" else 0):
            yield f"{name} is {one} against {other}"
