"""What every maker's config is parsed into."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from gates.checkpoint.safetensors.layouts import Layout, Plain
from gates.checkpoint.safetensors.vllm_layer import VllmLayer
from gates.formats.base import BLOCK
from gates.results.artifact import ArtifactDifference

VLLM = "vLLM 0.36"
"""The version whose loaders are followed."""

Config = dict[str, Any]
"""A JSON object from a checkpoint's config files."""


class Inputs(NamedTuple):
    """The declared scheme of a matrix's activations. Its scale is read later."""

    name: str = "bf16"
    scale_names: tuple[str, ...] = ()
    """The tensors within the module, one of which holds its static scale."""
    divides: bool = False
    group: int = BLOCK


class Cache(NamedTuple):
    """An fp8 cache."""

    calibrated: bool
    """It must come with scales."""


class Foreign(NamedTuple):
    """A declared scheme that cannot be reproduced here."""

    setting: str


FP8_STATIC = Inputs("fp8_static", ("input_scale", "activation_scale"))


class ModuleScheme(NamedTuple):
    """How a module's weight is stored, and how its input is rounded. The default is no quantization."""

    layout: Layout = Plain()
    inputs: Inputs | Foreign = Inputs()


PLAIN = (ModuleScheme(),)


@dataclass(frozen=True)
class Quantization:
    maker: str | None = None
    """None where no weight is declared quantized."""
    schemes: Callable[[str], tuple[ModuleScheme, ...]] = lambda module: PLAIN
    """The schemes that a module of this name may have. Its tensors decide among them."""
    cache: Cache | Foreign | None = None
    zero_biases: bool = False
    """The maker may store a bias of zeros for a matrix that has none."""
    ignores: Callable[[str], bool] = lambda module: False
    """Whether the config says outright that a module is left plain."""
    in_vllm: Callable[[VllmLayer], Collection[ModuleScheme] | None] = lambda layer: None
    """The schemes that vLLM builds the layer for. None where it goes by the tensors, as we do."""
    refused: tuple[ArtifactDifference, ...] = ()
    """The settings for which vLLM refuses the whole config."""


def refusal(name: str, setting: str, remedy: str) -> ArtifactDifference:
    """`name` is the one by which `gate.allow` accepts it."""
    return {"name": name, "summary": f"{VLLM} refuses a quantization config with {setting}. {remedy}"}


def missing_keys(keys: Config, *required: str) -> tuple[ArtifactDifference, ...]:
    """A refusal for each key to which other loaders give a default, and vLLM none."""
    return tuple(refusal("missing_key", f"no {key}", "Add that key.") for key in required if key not in keys)


def names_in(keys: Config, key: str) -> list[str]:
    """A list of modules' names. GPTQ nests its list by the order of quantization."""
    listed = keys.get(key) or []
    names = [name for each in listed for name in (each if isinstance(each, list) else [each])]
    if not isinstance(listed, list) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"{key} is not a list of names")
    return names


class Unsupported(Exception):
    """A layout that cannot be read here. The message is the setting, as `key=value`."""


def tile_size(value: Any, key: str) -> tuple[int, int]:
    sizes = value.split("x") if isinstance(value, str) else value  # compressed-tensors once wrote "128x128".
    if not isinstance(sizes, list) or len(sizes) != 2 or min(map(int, sizes)) < 1:
        raise ValueError(f"{key}={value} is not two positive sizes")
    return int(sizes[0]), int(sizes[1])


def group_size(value: Any) -> int | None:
    """None for a whole row."""
    if type(value) is not int or not (value > 0 or value == -1):
        raise ValueError(f"group_size={value} is neither a positive size nor -1")
    return None if value == -1 else value


def code_width(value: Any, method: str, widths: tuple[int, ...] = (4, 8)) -> int:
    if value not in widths:
        raise Unsupported(f"quant_method={method} and bits={value}")
    return int(value)


def cache_scheme(keys: Any, calibrated: bool) -> Cache | Foreign | None:
    """From a `kv_cache_scheme` or a `kv_cache_quant_algo`."""
    if not keys:
        return None
    if isinstance(keys, str):
        return Cache(calibrated) if keys.lower() in ("fp8", "static") else Foreign(f"a KV cache in {keys}")
    strategy, dynamic, symmetric = keys.get("strategy"), keys.get("dynamic"), keys.get("symmetric", True)
    if kind_of(keys) == "float8" and strategy in (None, "tensor", "attn_head") and symmetric and not dynamic:
        return Cache(calibrated)
    return Foreign(
        f"a KV cache in {kind_of(keys)} of strategy={strategy}, symmetric={symmetric} and dynamic={dynamic}"
    )


def kind_of(keys: Config) -> str:
    return f"{keys.get('type', 'int')}{keys.get('num_bits', 8)}"
