"""GPTQ, as AutoGPTQ and GPTQModel write it.

Rounded to 16 bits, the weights equal those that GPTQModel 7.7.0 dequantizes, for 4 and 8 bits, v1 and v2,
`dynamic` rules and `desc_act`. Loaded in bf16, it rounds the fp16 scales too, and differs by up to 0.8%.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain

from torch import Tensor

from gates.checkpoint.safetensors.integers import IntegerLayout, from_words
from gates.checkpoint.safetensors.layouts import BadTensor, Shape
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
    refusal,
)
from gates.checkpoint.safetensors.vllm_layer import VllmLayer
from gates.checkpoint.tensors import FLOATS, Expected
from gates.formats.base import Weight
from gates.results.artifact import ArtifactDifference

_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}


@dataclass(frozen=True)
class Gptq(IntegerLayout):
    """All tensors are transposed. Codes are in words along `in`, and zero points in words along `out`."""

    version: int = 1
    """The first stores each zero point less one."""
    has_order: bool = True
    """The oldest files have no `g_idx`."""

    def shape_of(self, codes: Shape) -> Shape:
        return codes[1], codes[0] * 32 // self.width

    def tensors(self, shape: Shape) -> dict[str, Expected]:
        rows, columns = shape
        return {
            "qweight": Expected(("I32",), ((self._words(columns), rows),)),
            "qzeros": Expected(("I32",), ((self._groups(columns), self._words(rows)),)),
            "scales": Expected(FLOATS, ((self._groups(columns), rows),)),
            **({"g_idx": Expected(("I32", "I64"), ((columns,),))} if self.has_order else {}),
        }

    def is_ambiguous(self, qzeros: Tensor) -> bool:
        """Whether a zero point is 0, whose borrow some loaders undo and others do not."""
        fields = from_words(qzeros, self.width, qzeros.shape[1] * 32 // self.width)
        return self.version == 1 and int(fields.max()) == (1 << self.width) - 1

    def read(self, stored: Mapping[str, Tensor], shape: Shape) -> Weight:
        rows, columns = shape
        # Added to whole words, which undoes the borrow that a zero point of 0 took from its neighbour.
        words = stored["qzeros"] + (_ONE_IN_EACH_FIELD[self.width] if self.version == 1 else 0)
        zeros = from_words(words, self.width, rows).T
        # vLLM does not read those of a symmetric checkpoint, and other loaders do.
        if self.symmetric and (zeros != self._middle).any():
            raise BadTensor("qzeros", f"holds zero points that contradict sym=true in GPTQ v{self.version}")
        return self._weight(
            from_words(stored["qweight"].T, self.width, columns),
            self._scales(stored, "scales").T,
            None if self.symmetric else zeros,
            self._order(stored, "g_idx", columns),
        )


def parse(keys: Config) -> Quantization:
    for key in ("is_marlin_format", "adapter"):
        if keys.get(key):
            raise Unsupported(f"quant_method=gptq and {key}={keys[key]}")
    # GPTQModel's rules for single modules. The first that matches wins, and one with a minus leaves it plain.
    rules = [
        (
            re.compile(re.sub(r"^[+-]:", "", rule)),
            PLAIN if rule[:2] == "-:" else _schemes(keys | changes),
        )
        for rule, changes in (keys.get("dynamic") or {}).items()
    ]
    usual = _schemes(keys)

    def schemes(module: str) -> tuple[ModuleScheme, ...]:
        return next((each for pattern, each in rules if pattern.match(module)), usual)

    listed = names_in(keys, "modules_in_block_to_quantize")

    def in_vllm(layer: VllmLayer) -> tuple[ModuleScheme, ...]:
        if layer.kind == "embedding" or (layer.kind == "head" and not keys.get("lm_head")):
            return PLAIN
        # It tries the rules on the fused layer's name alone, so one that names q, k and v is passed over.
        found = next((each for pattern, each in rules if any(map(pattern.match, layer.names))), usual)
        if not listed or layer.kind == "experts" or found == PLAIN:
            return found
        names = [*chain(layer.names, *layer.parts)]
        return found[:-1] if any(each in name for name in names for each in listed) else PLAIN

    layouts = [each[0].layout for each in (usual, *(found for _, found in rules))]
    return Quantization(
        "GPTQ",
        schemes,
        zero_biases=True,
        ignores=lambda module: schemes(module) == PLAIN,
        in_vllm=in_vllm,
        refused=(
            *missing_keys(keys, "sym", "desc_act"),
            *_refusals([e for e in layouts if isinstance(e, Gptq)]),
        ),
    )


def _refusals(layouts: list[Gptq]) -> Iterator[ArtifactDifference]:
    if any(each.reordered and each.group for each in layouts):
        yield refusal("activation_order", "desc_act=true and groups", "Quantize with desc_act=false.")
    if not all(each.symmetric for each in layouts):
        yield refusal("asymmetric_gptq", "sym=false", "Quantize with sym=true.")


def _schemes(keys: Config) -> tuple[ModuleScheme, ...]:
    format = str(keys.get("checkpoint_format") or keys.get("format") or "gptq").lower()
    if format not in ("gptq", "gptq_v2"):
        raise Unsupported(f"quant_method=gptq and checkpoint_format={format}")
    width, group = code_width(keys.get("bits"), "gptq"), group_size(keys["group_size"])
    reordered = bool(keys.get("desc_act"))
    fields = width, group, bool(keys.get("sym", True)), reordered, 2 if format == "gptq_v2" else 1
    layouts = [Gptq(*fields)] if reordered else [Gptq(*fields), Gptq(*fields, has_order=False)]
    return *map(ModuleScheme, layouts), ModuleScheme()
