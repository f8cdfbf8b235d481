"""compressed-tensors, which llm-compressor writes: a scheme for each group of modules."""

import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from gates.checkpoint.safetensors.integers import IntegerLayout, from_words, to_words
from gates.checkpoint.safetensors.layouts import ONE_VALUE, BadTensor, Fp4, Fp8, Layout, Mx, Plain, Shape
from gates.checkpoint.safetensors.makers.base import (
    PLAIN,
    Config,
    Foreign,
    Inputs,
    ModuleScheme,
    Quantization,
    Unsupported,
    cache_scheme,
    group_size,
    kind_of,
    names_in,
    refusal,
    tile_size,
)
from gates.checkpoint.safetensors.vllm_layer import VllmLayer
from gates.checkpoint.tensors import FLOATS, Expected
from gates.formats import mxfp4, nvfp4
from gates.formats.base import Weight
from gates.results.artifact import ArtifactDifference

_INDICES = ("I64", "I32")
_IN_WEIGHTS = ("weight_input", "weight_output")
"""The locations of the rotations that are folded into the weights, and leave nothing to do at run time."""
_VLLM_CLASSES = {
    "linear": "QKVParallelLinear MergedColumnParallelLinear RowParallelLinear",
    "experts": "RoutedExperts Linear",
    "head": "ParallelLMHead",
    "embedding": "VocabParallelEmbedding",
}


@dataclass(frozen=True)
class _Integers(IntegerLayout):
    per_tensor: bool = False

    def _scale_shapes(self, shape: Shape) -> tuple[tuple[int, ...], ...]:
        return ONE_VALUE if self.per_tensor else ((shape[0], self._groups(shape[1])),)

    def _common(self, shape: Shape) -> dict[str, Expected]:
        order = {"weight_g_idx": Expected(_INDICES, (shape[1:],))} if self.reordered else {}
        return {"weight_scale": Expected(FLOATS, self._scale_shapes(shape)), **order}

    def _read(self, stored: Mapping[str, Tensor], codes: Tensor, zeros: Tensor | None) -> Weight:
        order = self._order(stored, "weight_g_idx", codes.shape[1])
        return self._weight(codes, self._scales(stored, "weight_scale"), zeros, order)

    def _written(self, values: Tensor) -> Tensor:
        """Scales or zero points."""
        if self.per_tensor and (values != values[0]).any():
            raise ValueError(f"{self} has one scale, and this matrix's rows have several.")
        return values[0] if self.per_tensor else values


@dataclass(frozen=True)
class PackQuantized(_Integers):
    """Codes without a sign, in words along `in`. Zero points are in words along `out`."""

    def shape_of(self, codes: Shape) -> Shape:
        return codes[0], codes[1] * 32 // self.width

    def tensors(self, shape: Shape) -> dict[str, Expected]:
        rows, columns = shape
        zeros = Expected(("I32",), ((self._words(rows), self._groups(columns)),))
        return {
            "weight_packed": Expected(("I32",), ((rows, self._words(columns)),)),
            "weight_shape": Expected(_INDICES, ((2,),)),
            **self._common(shape),
            **({} if self.symmetric else {"weight_zero_point": zeros}),
        }

    def read(self, stored: Mapping[str, Tensor], shape: Shape) -> Weight:
        if (said := stored["weight_shape"].tolist()) != list(shape):
            raise BadTensor("weight_shape", f"says {said} of a matrix that is {list(shape)}")
        zeros = None if self.symmetric else from_words(stored["weight_zero_point"].T, self.width, shape[0]).T
        return self._read(stored, from_words(stored["weight_packed"], self.width, shape[1]), zeros)

    def write(self, weight: Weight) -> dict[str, Tensor]:
        checked = self._checked(weight)
        tensors = {
            "weight_packed": to_words(checked.unsigned(), self.width),
            "weight_shape": torch.tensor(checked.shape),
            "weight_scale": self._written(checked.scales),
        }
        if checked.zeros is not None:
            tensors["weight_zero_point"] = to_words(checked.zeros.T, self.width).T.contiguous()
        return tensors


@dataclass(frozen=True)
class IntQuantized(_Integers):
    """Codes and zero points with a sign, a byte each."""

    def shape_of(self, codes: Shape) -> Shape:
        return codes

    def tensors(self, shape: Shape) -> dict[str, Expected]:
        zeros = {} if self.symmetric else {"weight_zero_point": Expected(("I8",), self._scale_shapes(shape))}
        return {"weight": Expected(("I8",), (shape,)), **self._common(shape), **zeros}

    def read(self, stored: Mapping[str, Tensor], shape: Shape) -> Weight:
        zeros = None if self.symmetric else self._unsigned(stored, "weight_zero_point")
        return self._read(stored, self._unsigned(stored, "weight"), zeros)

    def write(self, weight: Weight) -> dict[str, Tensor]:
        checked = self._checked(weight)
        tensors = {"weight": self._signed(checked.unsigned()), "weight_scale": self._written(checked.scales)}
        if checked.zeros is not None:
            tensors["weight_zero_point"] = self._signed(self._written(checked.zeros))
        return tensors

    def _unsigned(self, stored: Mapping[str, Tensor], name: str) -> Tensor:
        values = stored[name].view(torch.uint8) + self._middle  # wraps around
        if int(values.max()) >> self.width:
            raise BadTensor(name, f"holds a value of more than {self.width} bits")
        return values

    def _signed(self, values: Tensor) -> Tensor:
        return (values - self._middle).view(torch.int8)


def parse(keys: Config) -> Quantization:
    for group in ((keys.get("transform_config") or {}).get("config_groups") or {}).values():
        if online := {each["location"] for each in group.get("apply") or ()}.difference(_IN_WEIGHTS):
            raise Unsupported(f"a transform_config that rotates at run time (location={min(online)})")
    if (sparse := (keys.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise Unsupported(f"the sparse format {sparse}")
    cache = cache_scheme(keys.get("kv_cache_scheme"), calibrated=True)
    groups = list(((keys.get("config_groups") or {}) if cache else keys["config_groups"]).values())
    targets = {
        target: tuple(
            ModuleScheme(each, _inputs(group)) for each in _group_layouts(group, keys.get("format"))
        )
        for group in groups
        if any(group.get(key) for key in ("weights", "input_activations", "output_activations"))
        for target in group["targets"]
    }
    ignored = _Targets(target for key in ("ignore", "ignored_layers") for target in keys.get(key) or ())
    chosen, ignored_by_vllm = _Targets(targets), _Targets(names_in(keys, "ignore"))

    @functools.cache
    def ignores(module: str) -> bool:
        return ignored.match(module) is not None

    @functools.cache
    def schemes(module: str) -> tuple[ModuleScheme, ...]:
        target = None if ignores(module) else chosen.match(module)
        return PLAIN if target is None else targets[target]

    def in_vllm(layer: VllmLayer) -> tuple[ModuleScheme, ...]:
        names = layer.parts[0] if layer.kind == "experts" else [*chain(layer.names, *layer.parts)]
        target = None if ignored_by_vllm.first(names) else chosen.match_in_vllm(layer)
        return PLAIN if target is None else targets[target]

    cache_only = cache is not None and not any(group.get("weights") for group in groups)
    maker, refused = None if cache_only else "compressed-tensors", tuple(_refusals(keys, groups))
    return Quantization(maker, schemes, cache, ignores=ignores, in_vllm=in_vllm, refused=refused)


def _refusals(keys: Config, groups: list[Config]) -> Iterator[ArtifactDifference]:
    if (keys.get("sparsity_config") or {}).get("targets"):
        yield refusal("sparsity_config", "a sparsity_config that has targets", "Remove it.")
    weighted = [group for group in groups if group.get("weights")]
    if any(_is_reordered(group["weights"]) for group in weighted):
        yield refusal("activation_order", "actorder=group", "Quantize with actorder=weight.")
    for group in weighted:
        layout = _group_layouts(group, keys.get("format"))[0]
        unpacked = isinstance(layout, IntQuantized) or (
            isinstance(layout, PackQuantized) and layout.per_tensor
        )
        if isinstance(layout, Fp8) and group["weights"]["strategy"] == "group":
            yield refusal("unsupported_scheme", "FP8 weights in groups", "Scale them by channel or by block.")
        elif unpacked and not group.get("input_activations"):
            setting = "weight-only integers that are not packed, or have one scale"
            yield refusal(
                "unsupported_scheme", setting, "Export them pack-quantized, by channel or by group."
            )


def _is_reordered(weights: Config) -> bool:
    """`weight` and `static` put the columns back in order before they are stored."""
    return str(weights.get("actorder")).lower() in ("group", "dynamic", "true")


class _Targets:
    """Names, `re:` patterns and classes. Where several match, the library and vLLM choose differently."""

    def __init__(self, targets: Iterable[str]) -> None:
        self._order = {target: index for index, target in enumerate(dict.fromkeys(targets))}
        self._patterns = {
            each: re.compile(each[3:]) for each in sorted(self._order) if each.startswith("re:")
        }

    def match(self, module: str) -> str | None:
        """The library's choice: the name, then the patterns in alphabetical order, then the class."""
        kind = "Embedding" if module.endswith(".embed_tokens") else "Linear"
        return next(self._matching(module), kind if kind in self._order else None)

    def first(self, names: Iterable[str]) -> str | None:
        """The first in the config that matches one of the names."""
        return min(chain(*map(self._matching, names)), key=self._order.__getitem__, default=None)

    def match_in_vllm(self, layer: VllmLayer) -> str | None:
        """vLLM's choice: the layer's name, then its first part if all parts match, then its class."""
        parts, classes = [self.first(names) for names in layer.parts], _VLLM_CLASSES[layer.kind].lower()
        by_parts = parts[0] if parts and all(parts) else None
        by_class = next((target for target in self._order if target.lower() in classes), None)
        if layer.kind == "experts":  # It tries the stacks' names last.
            return by_parts or by_class or self.first(f"{name}.gate_up_proj" for name in layer.names)
        return self.first(layer.names) or by_parts or by_class

    def _matching(self, name: str) -> Iterator[str]:
        if name in self._order:
            yield name
        yield from (target for target, pattern in self._patterns.items() if pattern.match(name))


def _group_layouts(group: Config, format: str | None) -> tuple[Layout, ...]:
    if not (weights := group.get("weights")):
        return (Plain(),)
    if kind_of(weights) in ("int4", "int8"):
        return _integer_layouts(weights, group.get("format") or format)
    return (_float_layout(weights),)


def _integer_layouts(weights: Config, format: str | None) -> tuple[Layout, ...]:
    size, symmetric = weights.get("group_size"), bool(weights.get("symmetric", True))
    strategy = weights.get("strategy") or {None: "tensor", -1: "channel"}.get(size, "group")
    if strategy not in ("tensor", "channel", "group"):
        raise Unsupported(f"{kind_of(weights)} weights of strategy={strategy}")
    group = group_size(size) if strategy == "group" else None
    reordered = group is not None and _is_reordered(weights)
    fields = int(weights.get("num_bits", 8)), group, symmetric, reordered, strategy == "tensor"
    if format in ("int-quantized", "naive-quantized"):
        return (IntQuantized(*fields),)
    if format not in (None, "pack-quantized", "mixed-precision"):
        raise Unsupported(f"{kind_of(weights)} weights in the format {format}")
    if strategy == "tensor" and not symmetric:
        raise Unsupported(f"packed asymmetric {kind_of(weights)} weights of strategy=tensor")
    return (PackQuantized(*fields),) + (() if format == "pack-quantized" else (IntQuantized(*fields),))


def _float_layout(weights: Config) -> Layout:
    kind = kind_of(weights)
    strategy, group = weights.get("strategy"), weights.get("group_size")
    if not weights.get("symmetric", True):
        raise Unsupported(f"asymmetric {kind} weights")
    if kind == "float4" and group == mxfp4.GROUP:
        return Mx()
    if kind == "float4" and group == nvfp4.GROUP:
        return Fp4("weight_packed", "weight_global_scale", divides=True)
    if kind == "float8":
        if strategy == "tensor":
            return Fp8("weight_scale")
        if strategy == "channel":
            return Fp8("weight_scale", 1)
        if strategy == "block":
            return Fp8("weight_scale", *tile_size(weights["block_structure"], "block_structure"))
        if strategy == "group":
            return Fp8("weight_scale", *tile_size([1, group], "group_size"))
    raise Unsupported(f"{kind} weights of strategy={strategy} and group_size={group}")


def _inputs(group: Config) -> Inputs | Foreign:
    if group.get("output_activations"):
        return Foreign("output_activations")
    if not (keys := group.get("input_activations")):
        return Inputs()
    kind, dynamic, size = kind_of(keys), keys.get("dynamic", False), keys.get("group_size")
    strategy = keys.get("strategy") or ("group" if size else "tensor")
    prefix = {"float8": "fp8", "int8": "int8"}.get(kind)
    if not group.get("weights"):
        return Foreign(f"{kind} activations without quantized weights")
    if not keys.get("symmetric", True):
        return Foreign(f"asymmetric {kind} activations")
    if kind == "float4" and size == nvfp4.GROUP and dynamic == "local":
        return Inputs("nvfp4", ("input_global_scale",), divides=True)
    if prefix and strategy == "tensor" and not dynamic:
        return Inputs(f"{prefix}_static", ("input_scale",))
    # vLLM scales by the token for a dynamic `tensor` too.
    if dynamic is True and (prefix, strategy) in (("fp8", "token"), ("fp8", "tensor"), ("int8", "token")):
        return Inputs(f"{prefix}_token")
    if (prefix, strategy) == ("fp8", "group") and dynamic is True and isinstance(size, int) and size > 0:
        return Inputs("fp8_group", group=size)
    return Foreign(f"{kind} activations of strategy={strategy}, group_size={size} and dynamic={dynamic}")
