"""The one decoder. It knows nothing of formats or devices: those are behind `Linear` and `Ops`."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from gates.checkpoint.spec import ModelSpec
from gates.engines.native import torch_ops
from gates.engines.native.cache import PagedCache
from gates.engines.native.linear import Linear, Matrix
from gates.engines.native.ops import Ops
from gates.engines.protocols import Tap
from gates.kernels.contract import KEYS, Batch, Rotation


@dataclass
class Layer:
    qkv: Linear
    attn_out: Linear
    gate_up: Linear
    down: Linear
    attn_norm: Tensor
    mlp_norm: Tensor
    q_norm: Tensor | None = None
    k_norm: Tensor | None = None


def _show(tap: Tap | None, op: str, layer: int | None, output: Tensor) -> Tensor:
    return output if tap is None else tap(op, layer, output).to(output).contiguous()


@dataclass
class Decoder:
    spec: ModelSpec
    ops: Ops
    embedding: Matrix
    layers: list[Layer]
    final_norm: Tensor
    head: Callable[[Tensor], Tensor]
    cache_scales: Tensor | None = None
    """[layers, 3, kv_heads], where the cache is in fp8."""

    def hidden(self, batch: Batch, cache: PagedCache, tap: Tap | None) -> tuple[Tensor, Tensor | None]:
        """The residual after the last layer, and an update that the next norm has yet to add to it."""
        ops, eps = self.ops, self.spec.norm_eps
        residual = _show(tap, "embedding", None, self.embedding.rows(batch.tokens))  # [rows, hidden]
        update = None
        for index, layer in enumerate(self.layers):
            residual, x = ops.add_norm(residual, update, layer.attn_norm, eps)
            update = self._attention(index, _show(tap, "attn_norm", index, x), batch, cache, tap)
            residual, x = ops.add_norm(residual, update, layer.mlp_norm, eps)
            update = self._mlp(index, _show(tap, "mlp_norm", index, x), tap)
            if tap is not None:  # the same fp32 sum that the next norm would make
                residual, update = _show(tap, "layer_output", index, residual + update), None
        return residual, update

    def logits(self, residual: Tensor, update: Tensor | None, tap: Tap | None) -> Tensor:
        _, x = self.ops.add_norm(residual, update, self.final_norm, self.spec.norm_eps)
        return _show(tap, "logits", None, self.head(_show(tap, "final_norm", None, x)))

    def _attention(self, index: int, x: Tensor, batch: Batch, cache: PagedCache, tap: Tap | None) -> Tensor:
        layer, pages = self.layers[index], cache.layers[index]
        qkv = _show(tap, "qkv", index, layer.qkv(x))
        rotation = Rotation(cache.cos, cache.sin, layer.q_norm, layer.k_norm, self.spec.norm_eps)
        own = self.ops.rope_store(qkv, rotation, batch, pages)
        rotated = _show(tap, "rope", index, own)
        if rotated is not own:
            keys = rotated[:, self.spec.heads * self.spec.attention[index].head_dim :]
            torch_ops.store(pages.keys, batch, keys, pages.scale(KEYS))
        mixed = _show(
            tap, "attention", index, self.ops.attend(rotated, batch, pages, self.spec.attention[index].window)
        )
        return _show(tap, "attn_out", index, layer.attn_out(mixed))

    def _mlp(self, index: int, x: Tensor, tap: Tap | None) -> Tensor:
        layer = self.layers[index]
        activated, own = layer.gate_up.gated(x, self.ops, keep_halves=tap is not None)
        if own is not None and (gate_up := _show(tap, "gate_up", index, own)) is not own:
            activated = self.ops.swiglu(gate_up)
        return _show(tap, "down", index, layer.down(activated))
