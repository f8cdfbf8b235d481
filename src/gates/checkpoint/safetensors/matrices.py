"""Reads a folder's matrices for both engines, each in the layout that the quantization config declares."""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import cache

import torch

from gates.checkpoint.safetensors.layouts import CODES, BadTensor, Form, Layout, Plain, Shape
from gates.checkpoint.safetensors.makers.base import ModuleScheme, Quantization
from gates.checkpoint.safetensors.shards import Shards
from gates.checkpoint.safetensors.vllm_layer import vllm_layer
from gates.checkpoint.tensors import FLOATS, Expected, require_finite
from gates.common.errors import InputError
from gates.formats.base import Weight
from gates.formats.bf16 import Dequantized
from gates.formats.encoded import Encoded

PLAIN_TYPES = (*FLOATS, "F64")


class MatrixReader:
    """Chooses each module's scheme from the config and the tensors' headers. Modules go by stored names.

    `shards` and `stacks` are as `unstacked` returns them. `aliases` lists every module, with the other names
    that a config may use for it. `shapes` are those that the architecture calls for; without them, each is
    worked out from its codes. A module in `optional` may be plain whatever the config says: a router or an
    embedding, for one, is no "Linear" in most models. The same holds for every stack of experts.
    """

    def __init__(
        self,
        source: str,
        shards: Shards,
        stacks: Mapping[str, str],
        quantization: Quantization,
        aliases: Mapping[str, Sequence[str]],
        optional: Collection[str],
        shapes: Mapping[str, Shape] | None = None,
    ) -> None:
        self.source, self.shards, self.stacks, self.quantization = source, shards, stacks, quantization
        self._given, self._codes = shapes or {}, {} if shapes else matrix_codes(shards)
        self._in_vllm = cache(quantization.in_vllm)
        self.names: dict[str, list[str]] = {}
        """By module, all its names, the stored one first."""
        self.schemes: dict[str, ModuleScheme] = {}
        for module, others in aliases.items():
            stack = [stacks[module], stacks[module].rpartition(".")[0]] if module in stacks else []
            self.names[module] = list(dict.fromkeys([module, *stack, *others]))
            exempt = (stack or module in optional) and is_plain(shards, module)
            self.schemes[module] = ModuleScheme() if exempt else self._scheme(module)
        self.shapes = {module: self._shape(module, self.layout(module)) for module in aliases}
        self.quantized = [module for module in aliases if self.layout(module) != Plain()]

    def layout(self, module: str) -> Layout:
        return self.schemes[module].layout

    def form(self, module: str) -> Form:
        return self.layout(module).form(self.shapes[module][1])

    def schemes_in_vllm(self, module: str) -> Collection[ModuleScheme] | None:
        """The schemes that vLLM builds the module's layer for. None where it goes by the tensors."""
        return self._in_vllm(vllm_layer(self.names[module])) if self.quantization.maker else None

    def tensors(self, modules: Collection[str]) -> dict[str, Expected]:
        """The tensors that the folder must hold for these modules."""
        return {
            f"{module}.{part}": tensor
            for module in modules
            for part, tensor in self.layout(module).tensors(self.shapes[module]).items()
        }

    def require_some_quantized(self) -> None:
        if self.quantization.maker and not self.quantized:
            raise InputError(
                f"{self.source} declares {self.quantization.maker} quantization, but none of its weights is "
                "quantized. Export it with compressed weights, or remove the declaration."
            )

    def read(self, module: str, device: torch.device, encoded: bool = False) -> Weight:
        """With `encoded`, a form that has no kernel keeps its codes, and is dequantized at each use."""
        layout, shape = self.layout(module), self.shapes[module]
        names = {part: f"{module}.{part}" for part in layout.tensors(shape)}
        stored = {
            part: require_finite(self.shards.read(name, device), name, self.source)
            for part, name in names.items()
        }
        try:
            weight = layout.read(stored, shape)
        except BadTensor as error:
            part, fault = error.args
            raise InputError(
                f"{module}.{part} in {self.source} {fault}. Download or export the checkpoint again."
            ) from error
        if encoded and isinstance(weight, Dequantized):
            return Encoded(stored, lambda codes: layout.read(codes, shape).dequantize(), shape, weight.label)
        return weight

    def encoded_bits(self, module: str) -> float:
        """The bits per weight of what `read` returns with `encoded`."""
        if not (form := self.form(module)).dequantized:
            return form.bits
        nbytes = sum(self.shards.entries[name].nbytes for name in self.tensors([module]))
        return 8 * nbytes / math.prod(self.shapes[module])

    def _scheme(self, module: str) -> ModuleScheme:
        """The first of the declared schemes that fits the tensors best."""
        names, quantization = self.names[module], self.quantization
        if any(map(quantization.ignores, names)):
            return ModuleScheme()
        declared = [each for each in map(quantization.schemes, names) if each[0].layout != Plain()]
        options = [scheme for each in declared or [quantization.schemes(module)] for scheme in each]
        # Among overlapping targets, the tensors may follow vLLM's choice and not the maker's.
        options += [each for each in self.schemes_in_vllm(module) or () if each.layout != Plain()]
        options = list(dict.fromkeys(options))
        return (
            max(options, key=lambda scheme: self._fit(module, scheme.layout)) if options[1:] else options[0]
        )

    def _shape(self, module: str, layout: Layout) -> Shape:
        return self._given.get(module) or layout.shape_of(self._codes[module])

    def _fit(self, module: str, layout: Layout) -> tuple[float, int, int]:
        """The share of the layout's tensors that have their type, their number, and how many their shape."""
        tensors, typed, shaped = layout.tensors(self._shape(module, layout)), 0, 0
        for part, expected in tensors.items():
            entry = self.shards.entries.get(f"{module}.{part}")
            if entry and entry.dtype in (PLAIN_TYPES if layout == Plain() else expected.dtypes):
                typed, shaped = typed + 1, shaped + (entry.shape in expected.shapes)
        return typed / len(tensors), typed, shaped


def is_plain(shards: Shards, module: str) -> bool:
    """Whether the module's weight is stored as values, and not as codes."""
    entry = shards.entries.get(f"{module}.weight")
    return entry is not None and entry.dtype in PLAIN_TYPES


def matrix_codes(shards: Shards) -> dict[str, Shape]:
    """Each module that holds a matrix, with the stored shape of its codes or values."""
    return {
        name.rpartition(".")[0]: (entry.shape[0], entry.shape[1])
        for name, entry in shards.entries.items()
        if name.rpartition(".")[2] in CODES and len(entry.shape) == 2
    }
