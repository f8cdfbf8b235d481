"""Reads and checks the scales of a folder's activations and cache, whatever its family."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import torch

from gates.checkpoint.quant_config import QuantConfig, Refusal, StoredMatrix
from gates.checkpoint.safetensors.layouts import Fp4, Fp8
from gates.checkpoint.safetensors.makers.base import Cache, Foreign
from gates.checkpoint.safetensors.matrices import MatrixReader
from gates.checkpoint.safetensors.shards import Shards
from gates.checkpoint.safetensors.vllm_layer import EXPERT
from gates.checkpoint.spec import Site
from gates.common.errors import InputError
from gates.formats.fp8_cache import Fp8Cache
from gates.formats.inputs import UNROUNDED, InputScheme

_SCALE = re.compile(r"\.(input|output|activation|q|k|v|kv|prob|prob_output)_(global_)?scale$")
_OFFSET = re.compile(r"\.(input_zero_point|(q|k|v|kv)_zero_point|(k|v|kv)_bias)$")
_CACHE_SCALE = re.compile(r"\.(\d+)\.(?:.*\.)?(?:(q|k|v|kv)_scale|([qkv])_proj\.output_scale)$")
_FUSED = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv"),
    **dict.fromkeys(("gate_proj", "up_proj", "w1", "w3"), "gate_up"),
    **dict.fromkeys(("q_a_proj", "kv_a_proj_with_mqa"), "qkv_a"),
}
_CPU = torch.device("cpu")
_LARGEST = torch.finfo(torch.float32).max
_RECALIBRATE = "Calibrate and export the checkpoint again."


def is_scale(tensor: str) -> bool:
    """Whether `ScaleReader` accounts for the tensor of this name."""
    return bool(_SCALE.search(tensor) or _OFFSET.search(tensor))


def zero_biases(matrices: MatrixReader) -> list[str]:
    """The biases that are all zero, where the maker writes such for a matrix that has none."""
    names = [name for name in matrices.shards.entries if name.endswith(".bias")]
    return [n for n in names if matrices.quantization.zero_biases and not matrices.shards.read(n, _CPU).any()]


def weight_scale(shards: Shards, name: str) -> float:
    """The tensor's largest value. One that is missing or bad is refused where the weight is read."""
    return max(_numbers(shards, name), default=0.0) if name in shards.entries else 0.0


def _numbers(shards: Shards, name: str) -> list[float]:
    """Plain numbers are quicker to check than tensors, and a mixture of experts has 40,000 single ones."""
    return shards.read(name, _CPU).float().view(-1).tolist()


class ScaleReader:
    """Building one refuses any scale that is not a positive number, whether or not a scheme uses it.

    `sites` has the role and layer of each of the text decoder's matrices, by its stored name.
    """

    def __init__(self, matrices: MatrixReader, sites: Mapping[str, Site]) -> None:
        self._matrices, self._shards, self._sites = matrices, matrices.shards, sites
        self._source = matrices.source
        self._scales = {name: self._positive(name) for name in self._shards.entries if _SCALE.search(name)}

    def quant_config(self, heads: int, kv_heads: Sequence[int]) -> QuantConfig:
        """`kv_heads` has the number of KV heads in each layer."""
        matrices = {
            module: StoredMatrix(site, self._matrices.form(module).label, self._inputs(module))
            for module, site in self._sites.items()
        }
        for modules in fused_parts(matrices):
            matrices |= self._with_one_weight_scale({module: matrices[module] for module in modules})
        static = [
            m for m, each in matrices.items() if isinstance(each.inputs, InputScheme) and each.inputs.scale
        ]
        pooled = {module for module in static if not isinstance(self._matrices.layout(module), Fp4)}
        # An FP8 layer's experts all share one input scale.
        for modules in [*fused_parts(set(static) - pooled), *fused_parts(pooled, across_experts=True)]:
            matrices |= self._with_one_input_scale({module: matrices[module] for module in modules})
        return QuantConfig(
            matrices, self._matrices.quantization.cache is not None, self._cache_scales(heads, kv_heads)
        )

    def _positive(self, name: str) -> list[float]:
        scales = _numbers(self._shards, name)
        bad = [f"{scale:g}" for scale in scales if not 1 / _LARGEST <= scale <= _LARGEST]
        if bad or not scales:
            found = bad[0] if bad else "no value"
            raise InputError(
                f"{name} in {self._source} holds {found}, and a scale must be finite and above zero. "
                f"{_RECALIBRATE}"
            )
        return scales

    def _foreign(self, setting: str) -> Refusal:
        return Refusal(f"{self._source} declares {setting}, a scheme that cannot be reproduced here.")

    def _lacks(self, name: str, scheme: str) -> Refusal:
        return Refusal(f"{self._source} lacks the tensor {name}, which its {scheme}. {_RECALIBRATE}")

    def _inputs(self, module: str) -> InputScheme | Refusal:
        layout, scheme = self._matrices.schemes[module]
        if isinstance(scheme, Foreign):
            return self._foreign(f"{scheme.setting} for {module}")
        if (
            scheme.name == "fp8_token"
            and EXPERT.search(module)
            and isinstance(layout, Fp8)
            and not layout.tile_rows
        ):
            return Refusal(
                f"{self._source} declares dynamic activations for experts with one weight scale. A server "
                "scales those by its whole batch, which cannot be reproduced here."
            )
        if not scheme.scale_names:
            return InputScheme(scheme.name, group=scheme.group)
        names = [f"{module}.{part}" for part in scheme.scale_names]
        if (name := next((name for name in names if name in self._scales), None)) is None:
            return self._lacks(names[0], f"{scheme.name} activations need")
        if len(self._scales[name]) != 1:
            return self._foreign(f"{len(self._scales[name])} values in {name}")
        if (offset := f"{module}.input_zero_point") in self._shards.entries and any(
            _numbers(self._shards, offset)
        ):
            return self._foreign(f"an offset in {offset}")
        scale = self._scales[name][0]
        return InputScheme(scheme.name, 1 / scale if scheme.divides else scale)

    def _with_one_input_scale(self, parts: dict[str, StoredMatrix]) -> dict[str, StoredMatrix]:
        """vLLM keeps the largest multiplier. Outside experts, it keeps the largest divisor too."""
        schemes = {m: each.inputs for m, each in parts.items() if isinstance(each.inputs, InputScheme)}
        ordered = sorted(set(schemes.values()), key=lambda scheme: scheme.scale or 0)
        largest = {scheme.name: scheme for scheme in ordered}
        smallest = {scheme.name: scheme for scheme in reversed(ordered)}
        united = {}
        for module, own in schemes.items():
            divides = getattr(self._matrices.layout(module), "divides", False) and not EXPERT.search(module)
            united[module] = replace(parts[module], inputs=(smallest if divides else largest)[own.name])
        return united

    def _with_one_weight_scale(self, parts: dict[str, StoredMatrix]) -> dict[str, StoredMatrix]:
        """Parts with one FP8 scale each must share it, unless the product is weight-only."""
        scales = {
            module: weight_scale(self._shards, f"{module}.{layout.scale}")
            for module, part in parts.items()
            if isinstance(layout := self._matrices.layout(module), Fp8)
            and layout.tile_rows is None
            and part.inputs != UNROUNDED
        }
        largest = max(scales.values(), default=0)
        return {m: replace(parts[m], fused_scale=largest) for m, own in scales.items() if own < largest}

    def _cache_scales(self, heads: int, by_layer: Sequence[int]) -> dict[int, Fp8Cache] | Refusal:
        scheme = self._matrices.quantization.cache
        if isinstance(scheme, Foreign):
            return self._foreign(scheme.setting)
        for name in filter(_OFFSET.search, self._shards.entries):
            if not name.endswith("input_zero_point") and any(_numbers(self._shards, name)):
                return self._foreign(f"an offset in {name}")
        found: dict[int, dict[str, tuple[float, ...]]] = defaultdict(dict)
        for name, scales in self._scales.items():
            if match := _CACHE_SCALE.search(name):
                layer, parts = int(match[1]), match[2] or match[3]
                kv_heads = by_layer[min(layer, len(by_layer) - 1)]
                if parts == "q" and len(scales) == heads:
                    scales = torch.tensor(scales).view(kv_heads, -1).amax(1).tolist()
                if len(scales) not in (1, kv_heads):
                    return self._foreign(f"{len(scales)} values in {name}")
                found[layer] |= dict.fromkeys(parts, tuple(scales))
        # Scales for some layers and not for others are what a calibration that failed leaves.
        needed = {part for parts in found.values() for part in parts}
        if needed - {"q"} or scheme == Cache(calibrated=True):
            needed |= {"k", "v"}
        for module, (role, index) in self._sites.items():
            if role == "qkv" and index is not None and (absent := sorted(needed - found[index].keys())):
                return self._lacks(f"{module.rpartition('.')[0]}.{absent[0]}_scale", "fp8 cache needs")
        return {layer: Fp8Cache(**parts) for layer, parts in found.items() if parts}


def fused_parts(modules: Iterable[str], across_experts: bool = False) -> list[list[str]]:
    """The modules that a server multiplies as one matrix."""
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for module in sorted(modules):
        parent, _, leaf = module.rpartition(".")
        parent = re.sub(r"(?<=\.experts)\.\d+$", "", parent) if across_experts else parent
        groups[parent, _FUSED.get(leaf, leaf)].append(module)
    return list(groups.values())
