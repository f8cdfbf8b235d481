"""The one decoder. It knows nothing of formats or devices: those are behind `Linear` and `Ops`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from gates.checkpoint.spec import Mixture, ModelSpec, Rope
from gates.engines.native import torch_ops
from gates.engines.native.cache import PagedCache
from gates.engines.native.linear import Linear, Matrix
from gates.engines.native.mixture import ExpertLinear, mix
from gates.engines.native.ops import Ops
from gates.engines.protocols import Tap
from gates.kernels.contract import KEYS, Batch, Rotation, Routing


class Angles:
    def __init__(self, spec: ModelSpec, positions: int, device: torch.device) -> None:
        ropes = {attention.rope for attention in spec.attention}
        tables = {rope: _table(rope, positions, device, rope.short_context) for rope in ropes}
        long = {rope: _table(rope, positions, device, 0) for rope in ropes if rope.short_context}
        self._layers = [(each.rope, tables[each.rope], long.get(each.rope)) for each in spec.attention]

    def of(self, layer: int, prompt_length: int = 0) -> tuple[Tensor, Tensor]:
        """[positions, pairs] each. A prompt past the short context is all read at the long frequencies."""
        rope, table, long = self._layers[layer]
        return long if long and prompt_length > (rope.short_context or 0) else table


def _table(rope: Rope, positions: int, device: torch.device, long_from: int | None) -> tuple[Tensor, Tensor]:
    counts = torch.arange(positions, device=device)[:, None]
    angles = counts * torch.tensor(rope.frequencies, dtype=torch.float32, device=device)
    if long_from is not None:
        angles[long_from:] = counts[long_from:] * angles.new_tensor(rope.long_frequencies)
    return (angles.double().cos() * rope.gain).float(), (angles.double().sin() * rope.gain).float()


@dataclass
class Layer:
    """One layer's weights, named as in `ModelSpec.roles` and `.vectors`. What a family lacks is None."""

    qkv: Linear
    attn_out: Linear
    attn_norm: Tensor
    mlp_norm: Tensor
    gate_up: Linear | None = None
    down: Linear | None = None
    router: Linear | None = None
    expert_gate_up: ExpertLinear | None = None
    expert_down: ExpertLinear | None = None

    q_norm: Tensor | None = None
    k_norm: Tensor | None = None
    attn_out_norm: Tensor | None = None
    mlp_out_norm: Tensor | None = None
    layer_scale: Tensor | None = None

    # Where the experts run beside the dense MLP.
    dense_out_norm: Tensor | None = None
    experts_norm: Tensor | None = None
    experts_out_norm: Tensor | None = None
    router_scale: Tensor | None = None
    """The weight of the router's own norm."""
    expert_scales: Tensor | None = None


@dataclass
class Pass:
    """The inputs of one forward pass over some rows."""

    batches: Sequence[Batch]
    """The same rows, with the tables of each kind of layer."""
    cache: PagedCache
    angles: Angles
    tap: Tap | None = None
    prompt_length: int = 0
    routes: list[Tensor] = field(default_factory=list)
    """Each routed layer leaves its [rows, chosen] experts here."""

    @property
    def sizes(self) -> Sequence[int]:
        """In prefill, the rows of each sequence."""
        sequences = self.batches[0].sequences
        return sequences.sizes if sequences else ()


def _show(tap: Tap | None, op: str, layer: int | None, output: Tensor) -> Tensor:
    return output if tap is None else tap(op, layer, output).to(output).contiguous()


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


@dataclass
class Decoder:
    spec: ModelSpec
    ops: Ops
    embedding: Matrix
    layers: list[Layer]
    final_norm: Tensor
    head: Callable[[Tensor], Tensor]
    cache_scales: list[Tensor] | None = None
    """[3, kv_heads] for each layer, where the cache is in fp8."""

    @property
    def shares_passes(self) -> bool:
        """Whether several prompts may share a prefill pass: only if the experts are batch-invariant."""
        return all(layer.expert_down is None or layer.expert_down.invariant for layer in self.layers)

    def hidden(self, run: Pass) -> tuple[Tensor, Tensor | None]:
        """The residual after the last layer, and an update that the next norm has yet to add to it."""
        spec, ops, tap = self.spec, self.ops, run.tap
        embedded = _scaled(self.embedding.rows(run.batches[0].tokens), spec.embedding_scale)
        residual, update = _show(tap, "embedding", None, embedded), None  # [rows, hidden]
        for index, layer in enumerate(self.layers):
            residual, x = layer.qkv.add_norm(ops, residual, update, layer.attn_norm, spec.norm_eps)
            update = self._attention(index, _show(tap, "attn_norm", index, x), run)
            update = _scaled(self._normed(update, layer.attn_out_norm), spec.update_scale)
            add_norm = partial(layer.gate_up.add_norm, ops) if layer.gate_up else ops.add_norm
            residual, x = add_norm(residual, update, layer.mlp_norm, spec.norm_eps)
            update = self._mlp(index, residual, _show(tap, "mlp_norm", index, x), run)
            update = _scaled(self._normed(update, layer.mlp_out_norm), spec.update_scale)
            if tap is not None or layer.layer_scale is not None:  # the sum that the next norm would make
                total = residual + update
                total = total if layer.layer_scale is None else total * layer.layer_scale
                residual, update = _show(tap, "layer_output", index, total), None
        return residual, update

    def logits(self, residual: Tensor, update: Tensor | None, tap: Tap | None) -> Tensor:
        _, x = self.ops.add_norm(residual, update, self.final_norm, self.spec.norm_eps)
        logits = _scaled(self.head(_show(tap, "final_norm", None, x)), self.spec.logit_scale)
        cap = self.spec.logit_cap
        return _show(tap, "logits", None, logits if cap is None else self.ops.soft_cap(logits, cap))

    def _normed(self, x: Tensor, weight: Tensor | None) -> Tensor:
        return x if weight is None else self.ops.norm(x, weight, self.spec.norm_eps)

    def _attention(self, index: int, x: Tensor, run: Pass) -> Tensor:
        layer, attention, tap = self.layers[index], self.spec.attention[index], run.tap
        batch, pages = run.batches[run.cache.kind_of[index]], run.cache.layers[index]
        queries, qkv = self.spec.heads * attention.head_dim, layer.qkv(x, run.sizes)
        if attention.keys_as_values:
            qkv = torch.cat((qkv, qkv[:, queries:]), dim=1)
        cos, sin = run.angles.of(index, run.prompt_length)
        rotation = Rotation(cos, sin, layer.q_norm, layer.k_norm, self.spec.norm_eps, self.spec.value_norm)
        own = self.ops.rope_store(_show(tap, "qkv", index, qkv), rotation, batch, pages)
        if (rotated := _show(tap, "rope", index, own)) is not own:
            torch_ops.store(pages.keys, batch, rotated[:, queries:], pages.scale(KEYS))
        mixed = self.ops.attend(rotated, batch, pages, attention.window, attention.scale)
        return _show(tap, "attn_out", index, layer.attn_out(_show(tap, "attention", index, mixed), run.sizes))

    def _mlp(self, index: int, residual: Tensor, x: Tensor, run: Pass) -> Tensor:
        layer, mixture = self.layers[index], self.spec.routed(index)
        if mixture is None:
            return self._dense(index, x, run)
        if not mixture.beside_dense:
            return self._routed(index, mixture, x, x, run)
        dense = self._normed(self._dense(index, x, run), layer.dense_out_norm)
        router_x = self._normed(residual, layer.router_scale).bfloat16()
        routed = self._routed(
            index, mixture, router_x, self._normed(residual, layer.experts_norm).bfloat16(), run
        )
        return dense + self._normed(routed, layer.experts_out_norm)

    def _dense(self, index: int, x: Tensor, run: Pass) -> Tensor:
        layer, activation, tap = self.layers[index], self.spec.activation, run.tap
        assert layer.gate_up is not None
        assert layer.down is not None
        activated, own = layer.gate_up.gated(x, self.ops, activation, tap is not None, run.sizes)
        if own is not None and (gate_up := _show(tap, "gate_up", index, own)) is not own:
            activated = self.ops.activate(gate_up, activation)
        return _show(tap, "down", index, layer.down(activated, run.sizes))

    def _routed(self, index: int, mixture: Mixture, router_x: Tensor, x: Tensor, run: Pass) -> Tensor:
        layer, ops = self.layers[index], self.ops
        assert layer.router is not None
        assert layer.expert_gate_up is not None
        assert layer.expert_down is not None
        scores = _show(run.tap, "router", index, layer.router(router_x, run.sizes))
        rule = Routing(mixture.chosen, mixture.normalized, layer.expert_scales)
        mixed, route = mix(
            layer.expert_gate_up, layer.expert_down, x, scores, rule, ops, self.spec.activation
        )
        run.routes.append(route.experts)
        return _show(run.tap, "experts", index, mixed)
