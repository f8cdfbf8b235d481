"""A policy applied to a checkpoint: picks each role's matrix and kernel, and records what it picked."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from gates.checkpoint.spec import EMBEDDING, FINAL_NORM, HEAD
from gates.engines.devices import HOST, activate
from gates.engines.engine import ProbedEngine, Routed
from gates.engines.native.cache import PREFILL_CHUNK
from gates.engines.native.decoder import Decoder, Layer, Pass
from gates.engines.native.heads import Head, make_head
from gates.engines.native.linear import Linear
from gates.engines.native.memory import token_bytes
from gates.engines.native.mixture import ExpertLinear
from gates.engines.native.ops import ops_for
from gates.engines.native.rounded import RoundedExperts, RoundedLinear
from gates.engines.native.session import NativeSession
from gates.engines.native.weights import LoadedWeights, WeightStore
from gates.engines.protocols import FP8_KERNEL, Experts, Placement, See, Tap
from gates.engines.rounding import Rounding, has_fp8_kernel, scheme_label, suits_fp8
from gates.formats.bf16 import Bf16
from gates.formats.inputs import UNROUNDED, InputScheme
from gates.formats.registry import AS_STORED, HEAD_ONLY
from gates.kernels.contract import Route
from gates.settings.policy import EXPERT_ROLES, Policy


class NativeEngine(ProbedEngine):
    def __init__(self, store: WeightStore, policy: Policy, chunk: int | None = None) -> None:
        self.spec, self.device = store.spec, store.device
        self.invariant = policy.kernels == "invariant"
        self.graphs = self.device.type == "cuda"
        self.chunk: int = chunk or PREFILL_CHUNK[self.device.type]
        self.placements = []
        if mixture := self.spec.mixture:
            self.routed = Routed(sorted(mixture.layers), mixture.chosen)
        self._store, self._policy, self._ops = store, policy, ops_for(store.device)
        self._loaded: set[LoadedWeights[Any]] = set()
        self._vectors: dict[int, Tensor] = {}
        self._rounding = Rounding(policy, store.checkpoint.quant_config)
        caches = [self._rounding.cache(layer) for layer in range(self.spec.layers)]
        self._cache_scales = [
            cache.scales(attention.kv_heads, self.device)
            for cache, attention in zip(caches, self.spec.attention, strict=True)
            if cache
        ] or None

        self.prefiller, self.decoder = self._build("prefill"), self._build("decode")
        vector_bytes = sum(vector.nbytes for vector in self._vectors.values())
        self.bytes_held = sum(stored.nbytes for stored in self._loaded) + vector_bytes
        self.bytes_read = sum(place.bytes_read for place in self.placements if place.phase == "decode")

    @property
    def format_bytes(self) -> int:
        return self.bytes_held - sum(stored.widening for stored in self._loaded)

    def cache_bytes_read(self, length: int) -> int:
        kind = self._rounding.kv_cache
        return sum(
            token_bytes(each, kind) * min(length, each.window or length) for each in self.spec.attention
        )

    def open(self, lengths: Sequence[int], chunk: int | None = None) -> NativeSession:
        return NativeSession(self.prefiller, self.decoder, lengths, chunk or self.chunk, self.invariant)

    def token_rows(self) -> Iterator[Tensor]:
        for module in (EMBEDDING, EMBEDDING if self.spec.tied_head else HEAD):
            yield self._store.checkpoint.matrix(module, HOST).dequantize()

    def experts(self) -> dict[int, Experts]:
        found: dict[int, Experts] = {}
        for index, layer in enumerate(self.decoder.layers):
            if layer.router is not None:
                found[index] = {role: getattr(layer, role).stack for role in EXPERT_ROLES}
                found[index]["router"] = self.values("router", index).float()
            if layer.expert_scales is not None:
                found[index]["expert_scales"] = layer.expert_scales
        return found

    def watched(self, see: See) -> "NativeEngine":
        other = copy.copy(self)
        other.prefiller = watched(self.prefiller, see)
        return other

    def values(self, role: str, layer: int) -> Tensor:
        linear = getattr(self.decoder.layers[layer], role)
        with activate(self.device):
            pieces = [linear.stack] if role in EXPERT_ROLES else linear.pieces
            return torch.cat([piece.to_bf16() for piece in pieces])

    def read(self, tokens: Sequence[int], count: int, tap: Tap) -> Tensor:
        outputs = []

        def keep(op: str, layer: int | None, output: Tensor) -> Tensor:
            if op == "layer_output" and layer == self.spec.layers - 1:
                outputs.append(output.clone())
            return tap(op, layer, output)

        self.open([len(tokens)]).prefill(0, tokens, 0, keep)
        with activate(self.device):
            return self.prefiller.logits(torch.cat(outputs)[-count:].clone(), None, None)

    def _build(self, phase: str) -> Decoder:
        as_stored = phase == "prefill" and self._policy.prefill == "bf16"
        head_format = AS_STORED if as_stored else self._policy.head
        self._loaded.add(embedding := self._store.embedding(head_format))
        head = self._head(phase, head_format)
        layers = []
        for layer in range(self.spec.layers):
            parts: dict[str, Any] = {}
            for role in self.spec.roles(layer):
                asked = self._store.checkpoint.quant_config.format_of(self._policy, role, layer)
                make = self._experts if role in EXPERT_ROLES else self._linear
                parts[role] = make(role, layer, phase, AS_STORED if as_stored else asked)
            parts |= {name: self._vector(tensor) for name, (tensor, _) in self.spec.vectors(layer).items()}
            layers.append(Layer(**parts))
        norm = self._vector(f"{FINAL_NORM}.weight")
        return Decoder(self.spec, self._ops, embedding.pieces[0], layers, norm, head, self._cache_scales)

    def _counted(self, vector: Tensor) -> Tensor:
        """Adds a vector to those that `bytes_held` counts."""
        return self._vectors.setdefault(id(vector), vector)

    def _vector(self, name: str) -> Tensor:
        return self._counted(self._store.vector(name))

    def _matrix(self, role: str, layer: int | None, format: str) -> LoadedWeights[Any]:
        stored = self._store.matrix(role, layer, format, self._policy.for_export)
        self._loaded.add(stored)
        return stored

    def _place(
        self, role: str, layer: int | None, phase: str, format: str
    ) -> tuple[list[Any], bool, Placement]:
        """The pieces of a matrix, whether they use our own kernels, and the record of that."""
        stored = self._matrix(role, layer, format)
        # Prefill multiplies one sequence at a time, in chunks that depend on its length alone, so torch's
        # product is invariant there. The head sees one row of it, as in decode.
        own = self.invariant and (phase == "decode" or role == "head")
        kernels = dict.fromkeys(piece.kernel if own else piece.vendor_kernel for piece in stored.pieces)
        placement = Placement(
            role, layer, phase, format, stored.format, "+".join(kernels), stored.nbytes, stored.note
        )
        placement.dequantized = stored.dequantized or (not self.invariant and stored.format != Bf16.name)
        self.placements.append(placement)
        return stored.pieces, own, placement

    def _experts(self, role: str, layer: int, phase: str, format: str) -> ExpertLinear:
        assert self.spec.mixture
        (stack,), own, placement = self._place(role, layer, phase, format)
        placement.bytes_read = stack.nbytes * self.spec.mixture.chosen // len(stack)
        one_kernel = stack.vendor_kernel == stack.kernel
        own |= one_kernel
        if one_kernel and not self.invariant:
            kept = "keeps the project's kernel, as torch's products would need the route on the host"
            placement.note = f"{placement.note}, and {kept}" if placement.note else kept
            placement.dequantized = self._matrix(role, layer, format).dequantized
        schemes = self._schemes(placement)
        if set(schemes) == {UNROUNDED}:
            return ExpertLinear(stack, own, placement)
        if self._in_fp8(placement, schemes, len(stack)):
            from gates.engines.native.fp8 import Fp8Experts

            return Fp8Experts(stack, placement, schemes)
        return RoundedExperts(stack, own, placement, schemes, self.device)

    def _schemes(self, placement: Placement) -> list[InputScheme]:
        """The input scheme of each module of a matrix. It also records them in `placement`."""
        site = placement.role, placement.layer
        schemes = [
            self._rounding.inputs(module, *site, placement.phase) for module in self.spec.modules(*site)
        ]
        placement.activations = scheme_label(schemes)
        return schemes

    def _in_fp8(self, placement: Placement, schemes: Sequence[InputScheme], experts: int = 1) -> bool:
        """Whether the tensor cores multiply this matrix in FP8. It also records that in `placement`."""
        able = has_fp8_kernel(self._policy, self.device) and not placement.dequantized
        if able := able and suits_fp8(placement.format.split("+"), schemes, experts):
            placement.kernel = FP8_KERNEL
        return able

    def _linear(self, role: str, layer: int | None, phase: str, format: str) -> Linear:
        pieces, own, placement = self._place(role, layer, phase, format)
        schemes = self._schemes(placement)
        placement.kv_cache = self._rounding.kv_cache if role == "qkv" else None
        if set(schemes) == {UNROUNDED}:
            return Linear(pieces, own, placement)
        if self._in_fp8(placement, schemes):
            from gates.engines.native.fp8 import Fp8Linear

            return Fp8Linear(pieces, placement, schemes[0])
        sizes = [out for out, _ in self.spec.modules(role, layer).values()]
        return RoundedLinear(pieces, own, placement, list(zip(schemes, sizes, strict=True)))

    def _head(self, phase: str, format: str) -> Head:
        if format not in HEAD_ONLY:
            return self._linear("head", None, phase, format)
        scored, *rescored = HEAD_ONLY[format].matrices
        first_pass = self._linear("head", None, phase, scored)
        matrices = first_pass.pieces + [self._matrix("head", None, name).pieces[0] for name in rescored]
        placement = first_pass.placement
        placement.requested = placement.format = format
        placement.kernel += "+rescore" * len(rescored)

        def slack() -> Tensor:
            bounds = self._counted(self._store.head_slack())
            placement.bytes_read += bounds.nbytes
            return bounds

        head = make_head(format, matrices, slack, self._ops)

        def counted(x: Tensor) -> Tensor:
            placement.calls += 1
            return head(x)

        return counted


def watched(decoder: Decoder, see: See) -> Decoder:
    """A copy of `decoder` that calls `see` with those values. It shares every weight."""
    layers = list(decoder.layers)
    for index, layer in enumerate(layers):
        if layer.expert_gate_up and layer.expert_down:
            gate_up, down = (
                _WatchedExperts(each.stack, each.invariant, each.placement, each, see)
                for each in (layer.expert_gate_up, layer.expert_down)
            )
            layers[index] = replace(layer, expert_gate_up=gate_up, expert_down=down)
    return _WatchedDecoder(**vars(replace(decoder, layers=layers)), see=see)


@dataclass
class _WatchedExperts(ExpertLinear):
    rounds: ClassVar[bool] = True  # so that no kernel fuses its product with the next step
    inner: ExpertLinear
    see: See

    def __call__(self, x: Tensor, route: Route) -> Tensor:
        role, layer = self.placement.role, self.placement.layer
        self.see(f"the input of {role}", layer, x)
        self.see(role, layer, product := self.inner(x, route))
        return product


@dataclass(kw_only=True)
class _WatchedDecoder(Decoder):
    see: See

    def hidden(self, run: Pass) -> tuple[Tensor, Tensor | None]:
        tap = run.tap

        def also(op: str, layer: int | None, output: Tensor) -> Tensor:
            scale = None if layer is None else self.layers[layer].layer_scale
            if layer is not None and scale is not None and op == "layer_output":
                self.see("the sum before the layer's scalar", layer, output / scale)
            return tap(op, layer, output) if tap else output

        run.tap = also
        return super().hidden(run)
