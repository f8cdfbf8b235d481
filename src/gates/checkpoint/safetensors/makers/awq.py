"""AWQ, in AutoAWQ's GEMM layout.

Rounded to fp16, the weights equal those of AutoAWQ 0.2.9's `dequantize_gemm`, in groups of 32 and 128.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain

from torch import Tensor

from gates.checkpoint.safetensors.integers import IntegerLayout, from_words
from gates.checkpoint.safetensors.layouts import Shape
from gates.checkpoint.safetensors.makers.base import (
    PLAIN,
    Config,
    ModuleScheme,
    Quantization,
    Unsupported,
    code_width,
    group_size,
    missing_keys,
    names_in,
)
from gates.checkpoint.safetensors.vllm_layer import VllmLayer
from gates.checkpoint.tensors import FLOATS, Expected
from gates.formats.base import Weight


@dataclass(frozen=True)
class Awq(IntegerLayout):
    """All tensors are transposed. Codes and zero points are in words along `out`."""

    def shape_of(self, codes: Shape) -> Shape:
        return codes[1] * 32 // self.width, codes[0]

    def tensors(self, shape: Shape) -> dict[str, Expected]:
        rows, columns = shape
        return {
            "qweight": Expected(("I32",), ((columns, self._words(rows)),)),
            "qzeros": Expected(("I32",), ((self._groups(columns), self._words(rows)),)),
            "scales": Expected(FLOATS, ((self._groups(columns), rows),)),
        }

    def read(self, stored: Mapping[str, Tensor], shape: Shape) -> Weight:
        codes, zeros = (_by_row(stored[name])[: shape[0]] for name in ("qweight", "qzeros"))
        return self._weight(codes, self._scales(stored, "scales").T, zeros, None)


def _by_row(words: Tensor) -> Tensor:
    """A word holds four even rows, and then the four odd ones."""
    return from_words(words, 4, 8 * words.shape[1]).unflatten(1, (-1, 2, 4)).transpose(2, 3).flatten(1).T


def parse(keys: Config) -> Quantization:
    for key in ("version", "format", "checkpoint_format"):
        if str(keys.get(key) or "gemm").lower() != "gemm":
            raise Unsupported(f"quant_method=awq and {key}={keys[key]}")
    if not keys.get("zero_point", True):
        raise Unsupported("quant_method=awq and zero_point=false")
    width = code_width(keys.get("bits", keys.get("w_bit")), "awq", (4,))
    layout = Awq(width, group_size(keys.get("group_size", keys.get("q_group_size"))), symmetric=False)
    quantized, excluded = (ModuleScheme(layout),), names_in(keys, "modules_to_not_convert")

    def in_vllm(layer: VllmLayer) -> tuple[ModuleScheme, ...] | None:
        names = layer.names if layer.kind == "experts" else [*chain(layer.names, *layer.parts)]
        if layer.kind == "embedding" or (layer.kind == "head" and not keys.get("lm_head")):
            return PLAIN
        if not excluded:
            return None
        return PLAIN if any(each in name for name in names for each in excluded) else quantized

    refused = missing_keys(keys, "zero_point")
    return Quantization("AWQ", lambda module: quantized + PLAIN, in_vllm=in_vllm, refused=refused)
