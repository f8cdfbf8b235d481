"""A checkpoint's weights on one device, quantized and packed on demand, and shared between policies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from gates.checkpoint.base import Checkpoint
from gates.checkpoint.spec import EMBEDDING
from gates.engines.devices import activate, synchronize
from gates.engines.native.dense import DenseMatrix
from gates.engines.native.heads import score_slack
from gates.engines.native.linear import Matrix
from gates.engines.native.stacks import DenseStack, Stack
from gates.formats.base import Weight
from gates.formats.bf16 import Bf16, Dequantized, values_of
from gates.formats.exportable import codes_digest, depends_on_export, quantize_for_export, settled
from gates.formats.integers import Integers
from gates.formats.packing import can_fuse
from gates.formats.registry import AS_STORED, find_format, is_lossless
from gates.formats.stacking import Fp32, can_stack, quantize_each
from gates.settings.policy import EXPERT_ROLES

WeightKey = tuple[str, int | None, str, bool]
"""(role, layer, format, whether its scales are those of an export)."""
Piece = TypeVar("Piece", Matrix, Stack)


@dataclass(frozen=True, eq=False)
class LoadedWeights(Generic[Piece]):
    """The weights of one role of a layer, of the head or of the embedding, in one format on a device."""

    pieces: list[Piece]
    format: str
    note: str | None
    """Why they are not quite what the policy asks for."""
    dequantized: bool
    widening: int
    """The bytes by which its bf16 copies exceed what the checkpoint stores."""
    integers: bool

    @property
    def nbytes(self) -> int:
        return sum(piece.nbytes for piece in self.pieces)


def _label(weights: Sequence[Weight]) -> str:
    return "+".join(dict.fromkeys(weight.label for weight in weights))


def _convert(
    sources: list[Weight], format: str, for_export: bool, experts: bool
) -> tuple[list[list[Weight]], str | None]:
    """Converts each source to slabs in `format`. Also returns the note for `LoadedWeights`."""
    stored = _label(sources)
    if for_export:
        sources = list(map(settled, sources))
    if format == AS_STORED:
        kept = f"runs as the checkpoint stores it, in {stored}"
        if any(isinstance(source, Dequantized) for source in sources):
            kept = "runs from a bf16 copy of what the checkpoint stores"
        return [[source] for source in sources], None if stored == format else kept
    if for_export and stored != format:
        parts = quantize_for_export(find_format(format), list(map(values_of, sources)))
    elif experts and all(source.label != format for source in sources):
        parts = list(quantize_each(find_format(format), sources))
    else:
        parts = [
            [source] if source.label == format else find_format(format).quantize_slabs(values_of(source))
            for source in sources
        ]
    if stored not in (AS_STORED, format):
        return parts, f"dequantized from the checkpoint's {stored}, and quantized again"
    packed_bytes = sum(slab.nbytes for part in parts for slab in part)
    if is_lossless(format) and packed_bytes >= sum(source.nbytes for source in sources):
        return [[source] for source in sources], f"stays bf16, as {format} would make it larger"
    return parts, None


class WeightStore:
    """A matrix stays loaded for as long as some engine holds it."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self.checkpoint, self.spec, self.device = checkpoint, checkpoint.spec, device
        self._matrices: WeakValueDictionary[WeightKey, LoadedWeights[Any]] = WeakValueDictionary()
        self._vectors: dict[str, Tensor] = {}
        self._slack: Tensor | None = None
        self.digests: dict[WeightKey, list[str]] | None = None
        """If set, loading a matrix stores the `codes_digest` of each of its parts here."""

    def vector(self, name: str) -> Tensor:
        """A norm's weight or a bias, with the family's offset or factor already applied."""
        if name not in self._vectors:
            values = self.checkpoint.vector(name, self.device)
            if name.endswith(".router.scale"):
                values = values * self.spec.hidden_size**-0.5
            elif name.endswith(".weight") and self.spec.norm_offset:
                values = values + self.spec.norm_offset
            self._vectors[name] = values
        return self._vectors[name]

    def embedding(self, head_format: str) -> LoadedWeights[Matrix]:
        """A tied head serves as the embedding too, in any format that keeps its values."""
        if self.spec.tied_head:
            head = self.matrix("head", None, head_format if is_lossless(head_format) else AS_STORED)
            if head.dequantized or head.integers or is_lossless(head.format):
                return head
        return self.matrix("embedding", None, AS_STORED)

    def matrix(
        self, role: str, layer: int | None, format: str, for_export: bool = False
    ) -> LoadedWeights[Any]:
        """`role` is one of a layer's, or `head` or `embedding` with no layer. Experts are one `Stack`."""
        key = self.key(role, layer, format, for_export)
        if (stored := self._matrices.get(key)) is None:
            with activate(self.device):
                stored = self._matrices[key] = self._build(key)
            synchronize(self.device)  # kernels read weights without waiting for the kernel before them
        return stored

    def key(self, role: str, layer: int | None, format: str, for_export: bool) -> WeightKey:
        """A matrix that an export leaves as it is, such as a plain one, is shared with other policies."""
        matrices = self.checkpoint.quant_config.matrices
        modules = self.spec.modules(role, layer) if for_export and role != "embedding" else {}
        stored = [matrices[module].format for module in modules if module in matrices]
        return role, layer, format, for_export and depends_on_export(format, stored)

    def convert(self, key: WeightKey) -> tuple[list[list[Weight]], str | None]:
        """Each module's weight in slabs, and a note on them."""
        role, layer, format, for_export = key
        with activate(self.device):
            sources = self._sources(role, layer)
            experts = role in EXPERT_ROLES
            # An export gives an expert's gate and up one scale, and each expert its own.
            size = (2 if role == "expert_gate_up" else 1) if experts and for_export else len(sources)
            converted = [
                _convert(sources[i : i + size], format, for_export, experts)
                for i in range(0, len(sources), size)
            ]
        notes = (note for _, note in converted if note)
        return [part for parts, _ in converted for part in parts], next(notes, None)

    def head_slack(self) -> Tensor:
        """`score_slack` of the stored head."""
        if self._slack is None:
            (head,) = self._sources("head", None)
            self._slack = score_slack(values_of(head))
        return self._slack

    def _sources(self, role: str, layer: int | None) -> list[Weight]:
        if role == "embedding":
            table = self.checkpoint.matrix(EMBEDDING, self.device)
            return [table if isinstance(table, Bf16 | Integers) else Bf16.quantize(table.dequantize())]
        loaded = self._matrices.get((role, layer, AS_STORED, False))
        if loaded and loaded.format == Bf16.name:
            rows = [out for out, _ in self.spec.modules(role, layer).values()]
            return [Bf16(part) for part in loaded.pieces[0].to_bf16().split(rows)]
        fused = self.checkpoint.quant_config.fused
        return [
            fused(name, self.checkpoint.matrix(name, self.device)) for name in self.spec.modules(role, layer)
        ]

    def _build(self, key: WeightKey) -> LoadedWeights[Any]:
        role, layer, _, _ = key
        parts, note = self.convert(key)
        if self.digests is not None:
            self.digests[key] = list(map(codes_digest, parts))
        biases = []
        if layer is not None and role in self.spec.biased_roles:
            biases = [self.vector(f"{module}.bias") for module in self.spec.modules(role, layer)]
        weights = [part[0] for part in parts]
        widened = any(isinstance(weight, Dequantized) or not weight.has_kernel for weight in weights)
        gated = self.spec.activation if role.endswith("gate_up") else None
        pieces: list[Any]
        if role in EXPERT_ROLES:
            pieces = [self._stack(parts, gated)]
            if (
                self.device.type != "cpu"
                and all(each.has_kernel for each in weights)
                and not can_stack(parts)
            ):
                widened, note = True, f"runs from an fp32 copy, as its experts are in {_label(weights)}"
        elif can_fuse(parts):
            pieces = [self._place(parts, torch.cat(biases) if biases else None, gated)]
        else:
            pieces = [self._place([part], biases[i] if biases else None) for i, part in enumerate(parts)]
        widening = sum(each.nbytes - each.stored_bytes for each in weights if isinstance(each, Dequantized))
        return LoadedWeights(
            pieces, _label(weights), note, widened, widening, isinstance(weights[0], Integers)
        )

    def _stack(self, parts: list[list[Weight]], gated: str | None) -> Stack:
        size = 2 if gated else 1
        starts = range(0, len(parts), size)
        if self.device.type == "cpu":
            experts = ([slab for part in parts[start : start + size] for slab in part] for start in starts)
            return DenseStack(list(map(DenseMatrix, experts)))
        from gates.kernels.stacks import PackedStack

        if can_stack(parts):
            return PackedStack([parts[start : start + size] for start in starts], gated)
        stack = self._stack([[Fp32(slab.dequantize()) for slab in part] for part in parts], gated)
        stack.nbytes = sum(slab.nbytes for part in parts for slab in part)  # as `DenseMatrix` counts them
        return stack

    def _place(self, parts: list[list[Weight]], bias: Tensor | None, gated: str | None = None) -> Matrix:
        if self.device.type == "cpu" or not parts[0][0].has_kernel:
            return DenseMatrix([slab for part in parts for slab in part], bias)
        from gates.kernels.linear import PackedMatrix

        return PackedMatrix(parts, bias, gated)
