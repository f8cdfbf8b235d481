"""The things that can be traced (an engine, a torch module, a function), and the script that they read."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gates.checkpoint import Model
from gates.common.errors import InputError, require_one_of
from gates.engines.engine import Engine
from gates.engines.protocols import Session, Tap
from gates.engines.transformers.taps import at_output, at_siblings
from gates.formats.registry import AS_STORED, is_lossless
from gates.results.trace import ALL_LAYER_OPS, ALL_OPS, OPS
from gates.settings.policy import EXPERT_ROLES

Forward = Callable[[list[int], int, Tap], object]
"""Runs (new tokens, the position of the first, tap). Position 0 starts a sequence."""
FP8_CACHE = "fp8 cache"
"""The format of `attention` over such a cache."""


class Script(NamedTuple):
    """A prefill, then the other tokens one by one."""

    tokens: Sequence[int]
    prefilled: int

    @property
    def last_step(self) -> int:
        return len(self.tokens) - self.prefilled

    def span(self, step: int) -> range:
        """The positions that this step reads."""
        end = self.prefilled + step
        return range(end - 1 if step else 0, end)


def script_of(tokens: Sequence[int], position: int | None, *models: Model) -> Script:
    """Raw ids, checked against `models`. Without a position, the last is decoded, so that both paths run."""
    for model in models:
        if outside := [token for token in tokens if not 0 <= token < model.vocab_size]:
            raise InputError(
                f"trace.tokens holds {outside[0]}, but {model.name} has ids 0 to {model.vocab_size - 1}."
            )
        if len(tokens) > model.context:
            raise InputError(
                f"trace.tokens holds {len(tokens)} ids, but the context of {model.name} is {model.context}."
            )
    return Script(list(tokens), position or max(len(tokens) - 1, 1))


@dataclass(frozen=True)
class Traceable:
    name: str
    device: torch.device
    ops: frozenset[str]
    """The breakpoints that it yields. Only those that both sides yield are compared."""
    start: Callable[[int, int | None], Forward]
    """Takes the number of decode steps to come, and the size of prefill's chunks (None for one piece)."""
    chunk: int | None = None
    """The size of its own chunks, where it has any."""
    formats: Mapping[tuple[str, int | None, str], str] = field(default_factory=dict)
    """(op, layer, phase) -> the format of the op's weights, where that is known."""
    model: Model | None = None
    vocab_size: int | None = None
    """The number of its logits, where that is known."""
    places: frozenset[tuple[str, int | None]] = frozenset()
    """The (op, layer) that it yields, where that is known."""

    def facing(self, other: "Traceable") -> "Traceable":
        """To a side with `down` and no `experts`, the sum of a layer that has experts alone is `down`."""
        layers = {
            layer for op, layer in self.places if op == "experts" and ("down", layer) not in self.places
        }
        if not layers or "experts" in other.ops or "down" not in other.ops:
            return self

        def renamed(op: str, layer: int | None) -> str:
            return "down" if op == "experts" and layer in layers else op

        def start(room: int, chunk: int | None) -> Forward:
            forward = self.start(room, chunk)
            return lambda tokens, position, tap: forward(
                tokens, position, lambda op, layer, output: tap(renamed(op, layer), layer, output)
            )

        formats = {(renamed(op, at), at, phase): name for (op, at, phase), name in self.formats.items()}
        return replace(self, ops=self.ops | {"down"}, start=start, formats=formats)


def side_of_engine(engine: Engine, name: str, model: Model, vocab_size: int | None = None) -> Traceable:
    """`vocab_size` is the engine's, where that is not the model's."""

    def start(room: int, chunk: int | None) -> Forward:
        sessions: list[Session] = []

        def forward(tokens: list[int], position: int, tap: Tap) -> None:
            if position:
                sessions[0].decode([0], torch.tensor(tokens, device=engine.device), tap)
                return
            sessions.append(engine.open([len(tokens) + room], chunk or len(tokens)))
            sessions[0].prefill(0, tokens, room, tap)

        return forward

    places = _all_places(engine) if engine.breakpoints is None else engine.breakpoints
    ops, formats = frozenset(op for op, _ in places), _formats(engine, places)
    return Traceable(
        name, engine.device, ops, start, engine.chunk, formats, model, vocab_size or model.vocab_size, places
    )


def _op_of(role: str) -> str:
    return "logits" if role == "head" else "experts" if role in EXPERT_ROLES else role


def _all_places(engine: Engine) -> frozenset[tuple[str, int | None]]:
    products = {(_op_of(each.role), each.layer) for each in engine.placements}
    layers = {layer for _, layer in products} - {None}
    others = ("attn_norm", "rope", "attention", "mlp_norm", "layer_output")
    outside = {("embedding", None), ("final_norm", None)}
    return frozenset(products | outside | {(op, layer) for op in others for layer in layers})


def _formats(
    engine: Engine, places: Collection[tuple[str, int | None]]
) -> dict[tuple[str, int | None, str], str]:
    """A product without a breakpoint of its own, such as a shared expert's `gate_up`, shows in the next."""
    found: dict[tuple[str, int | None, str], set[str]] = {}
    for each in engine.placements:
        op = _op_of(each.role)
        if (op, each.layer) not in places:
            op = {"qkv": "attention", "gate_up": "down", "experts": "down"}.get(op, op)
        # A lossless format has the stored values, so it is no source of error.
        values = {AS_STORED if is_lossless(name) else name for name in each.format.split("+")}
        values |= {f"{name} inputs" for name in each.activations.split("+") if name != "bf16"}
        found.setdefault((op, each.layer, each.phase), set()).update(values)
        if each.kv_cache == "fp8":
            found.setdefault(("attention", each.layer, each.phase), set()).add(FP8_CACHE)
    return {place: "+".join(sorted(names)) for place, names in found.items()}


def function_side(
    forward: Forward,
    *,
    ops: Collection[str] = OPS,
    device: str | torch.device = "cpu",
    name: str = "function",
) -> Traceable:
    """A side from `forward(tokens, position, tap)`, which does `x = tap(op, layer, x)` after each of `ops`.

    `tokens` is a list of the new token ids, and `position` that of the first; 0 starts a new sequence.
    """
    for op in ops:
        require_one_of("ops", op, ALL_OPS)
    device = torch.device(device)
    # A side runs in a thread of its own, where a bare `cuda` would mean the first GPU.
    if device == torch.device("cuda"):
        device = torch.device("cuda", torch.cuda.current_device())
    return Traceable(name, device, frozenset(ops), lambda room, chunk: forward)


def module_side(
    module: nn.Module,
    breakpoints: Mapping[str, str | Sequence[str]],
    *,
    forward: Callable[[Tensor, int], object] | None = None,
    name: str | None = None,
) -> Traceable:
    """A side from a torch module. `breakpoints` maps an op to the submodule whose output it is.

    In a name, `*` stands for the layer's index. Several names are linears with one input, whose outputs lie
    side by side. `forward(ids, position)` gets the new ids as [1, count]; without it, `module` is called
    with the whole sequence at each step.
    """
    hooks = [hook for op, names in breakpoints.items() for hook in _hooks(module, op, names)]
    device = next((parameter.device for parameter in module.parameters()), torch.device("cpu"))
    sequence: list[int] = []

    def run(tokens: list[int], position: int, tap: Tap) -> None:
        sequence[position:] = tokens
        with ExitStack() as stack:
            for op, layer, parts in hooks:
                attach = partial(at_siblings, parts) if len(parts) > 1 else partial(at_output, parts[0])
                attach(partial(tap, op, layer), stack)
            if forward is None:
                module(torch.tensor([sequence], device=device))
            else:
                forward(torch.tensor([tokens], device=device), position)

    return function_side(run, ops=breakpoints, device=device, name=name or type(module).__name__)


def _hooks(
    module: nn.Module, op: str, names: str | Sequence[str]
) -> list[tuple[str, int | None, list[nn.Module]]]:
    require_one_of("breakpoints", op, ALL_OPS)
    patterns = [names] if isinstance(names, str) else names
    by_layer: dict[int | None, list[nn.Module]] = {}
    for pattern in patterns:
        if pattern.count("*") != (op in ALL_LAYER_OPS):
            need = "one * for the layer's index" if op in ALL_LAYER_OPS else "no *, as it is in no layer"
            raise InputError(f"The breakpoint {op} is given as '{pattern}', but needs {need}.")
        expression = re.compile(re.escape(pattern).replace(r"\*", r"(\d+)"))
        found = [
            (match, part) for name, part in module.named_modules() if (match := expression.fullmatch(name))
        ]
        if not found:
            raise InputError(
                f"The breakpoint {op} is given as '{pattern}', which matches no submodule. "
                "Use the names that named_modules() gives."
            )
        for match, part in found:
            by_layer.setdefault(int(match[1]) if op in ALL_LAYER_OPS else None, []).append(part)
    return [(op, layer, parts) for layer, parts in by_layer.items()]
