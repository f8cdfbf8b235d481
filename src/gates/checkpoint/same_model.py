"""Whether two checkpoints can be compared token by token."""

import math
import re
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

from gates.checkpoint.base import Checkpoint, Model
from gates.checkpoint.spec import Attention, ModelSpec
from gates.common.errors import InputError

# Converters store a tied head twice, call Mistral a Llama, and pad the vocabulary.
_FREE = ("tied_head", "family", "vocab_size")
_PADDING = re.compile(r"[\[<].*pad.*[\]>]", re.IGNORECASE)
# GGUF rounds the norm's epsilon, the multipliers and the rope's factors to fp32.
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
    for name, one, other in _unequal(first, second):
        if name == "attention":
            for layer, pair in enumerate(zip(one, other, strict=True)):
                yield from _attention_differences(layer, *pair)
        elif name == "biased_roles":
            yield f"only one has biases in {', '.join(sorted(one ^ other))}"
        elif name == "mixture" and one and other:
            yield from (
                f"their mixtures differ in {each}: {a} against {b}" for each, a, b in _unequal(one, other)
            )
        elif name == "mixture":
            yield "only one has experts"
        elif name not in _FREE:
            yield f"{name} is {one} against {other}"


def _attention_differences(layer: int, first: Attention, second: Attention) -> Iterator[str]:
    for name, one, other in _unequal(first, second):
        if name == "window":
            yield f"the sliding window of layer {layer} is {one} against {other}"
        elif name != "rope":
            yield f"{name} is {one} against {other}"
        elif any(_unequal(one, other)):
            yield "their rope_theta or rope scaling differs"


def _unequal(first: Any, second: Any) -> Iterator[tuple[str, Any, Any]]:
    """The fields in which two dataclasses differ, with both values."""
    for field in fields(first):
        one, other = getattr(first, field.name), getattr(second, field.name)
        if not _close(one, other):
            yield field.name, one, other


def _close(one: object, other: object) -> bool:
    if isinstance(one, tuple) and isinstance(other, tuple):
        return len(one) == len(other) and all(map(_close, one, other))
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=_TOLERANCE)
    return one == other
