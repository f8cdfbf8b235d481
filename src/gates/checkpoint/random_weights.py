"""A model's shape with seeded random weights, for timing without a download."""

import logging
import math
from functools import partial
from importlib import metadata
from statistics import fmean
from typing import Any

import torch
from pydantic import TypeAdapter
from torch import Tensor

from gates.checkpoint.architecture import describe, matrix_shapes, vector_sizes
from gates.checkpoint.base import Checkpoint, storage_notes
from gates.checkpoint.noise import STD, bell, uniform_bytes
from gates.checkpoint.quant_config import QuantConfig, StoredMatrix
from gates.checkpoint.safetensors.layouts import Fp4, Plain
from gates.checkpoint.safetensors.makers.base import Foreign
from gates.checkpoint.safetensors.quantization import parse_quantization
from gates.checkpoint.spec import EMBEDDING, FINAL_NORM, HEAD, ModelSpec
from gates.checkpoint.tokenizer import token_ids
from gates.common.errors import InputError
from gates.common.files import read_sealed, write_sealed
from gates.common.hashing import code_fingerprint, digest
from gates.common.paths import cache_root
from gates.formats.base import E4M3_MAX, Weight
from gates.formats.bf16 import Bf16
from gates.formats.inputs import InputScheme
from gates.formats.nvfp4 import E2M1_MAX, E2M1_VALUES, GROUP, Nvfp4
from gates.settings.policy import EXPERT_ROLES

_VERSION = 1
"""Part of the fingerprint: raise it when the same config gives other weights."""
_SOURCE = "model.random"
_LARGEST_INPUT = 32.0
_SCALES = range(128, 256, 16)
"""The E4M3 values whose bytes are 0x70 to 0x77."""
_TENSOR_SCALE = STD / math.sqrt(fmean(code**2 * scale**2 for code in E2M1_VALUES for scale in _SCALES))


class RandomCheckpoint(Checkpoint):
    """Each tensor depends on its name and shape alone, and has the same bits on every device."""

    random = True

    def __init__(self, name: str, config: dict[str, Any]) -> None:
        self.name = name
        self.fingerprint = partial(digest, [_VERSION, dict(config)])
        self.tokenizer = lambda: None
        self.spec, self.context = cached_description(config, _SOURCE)
        self.vocab_size, self.layer_count = self.spec.vocab_size, self.spec.layers
        self.end_tokens = token_ids(config.get("eos_token_id"), _SOURCE)
        self._matrices, self._vectors = matrix_shapes(self.spec), vector_sizes(self.spec)
        self._means = _means(self.spec)
        self.quant_config = _quant_config(self.spec, config)
        coded = self.quant_config.matrices
        self.stored_bits = {module: Nvfp4.bits if module in coded else Bf16.bits for module in self._matrices}
        self.notes = (
            "The weights are random: speeds and sizes hold, but the verdict is about no real model.",
            *storage_notes(name, kept=(each.format for each in coded.values())),
        )

    def matrix(self, module: str, device: torch.device) -> Weight:
        module = EMBEDDING if module == HEAD and self.spec.tied_head else module
        rows, columns = self._matrices[module]
        if module not in self.quant_config.matrices:
            return Bf16(bell(module, (rows, columns), device))
        codes = uniform_bytes(module, (rows, -(-columns // 2)), device)
        scales = uniform_bytes(f"{module}.weight_scale", (rows, -(-columns // GROUP)), device) & 0x07 | 0x70
        tensor_scale = torch.full((), _TENSOR_SCALE, device=device)
        return Nvfp4(codes, scales.view(torch.float8_e4m3fn), tensor_scale, columns)

    def vector(self, name: str, device: torch.device) -> Tensor:
        noise = bell(name, (self._vectors[name],), device).float()
        if name.endswith(".bias"):
            return noise
        offset = self.spec.norm_offset if name.endswith(".weight") else 0
        if self.spec.output_norms and name == f"{FINAL_NORM}.weight":
            return noise / STD - offset  # Of either sign, or a tied head would repeat its input.
        return (1 + noise) * self._means.get(name, 1) - offset


def cached_description(config: dict[str, Any], source: str) -> tuple[ModelSpec, int]:
    """`describe`, cached on disk: it imports transformers, which a random model otherwise never needs."""
    libraries = [metadata.version("transformers"), torch.__version__, torch.backends.cpu.get_cpu_capability()]
    key = digest([config, code_fingerprint(), libraries])
    path, adapter = cache_root() / "descriptions" / f"{key}.json", TypeAdapter(tuple[ModelSpec, int])
    if (kept := read_sealed(path, key)) is not None:
        return adapter.validate_python(kept)
    description = describe(config, source)
    try:
        write_sealed(path, key, adapter.dump_python(description, mode="json"))
    except OSError as error:
        logging.getLogger(__name__).warning(
            "A model's description cannot be kept for the next run: %s", error
        )
    return description


def _means(spec: ModelSpec) -> dict[str, float]:
    """The vectors that are not near 1. They give scores of the usual size, and keep the model from chaos.

    A normed update is as large as its norm says. Beside a residual of that size, each flipped route or 4-bit
    rounding would flip more in the next layer, until any change of format left nothing of the logits.
    """
    update = 0.1 * STD * spec.embedding_scale
    fixed = {"attn_out_norm": update, "mlp_out_norm": update, "experts_out_norm": 0.15}
    means: dict[str, float] = {}
    for layer, attention in enumerate(spec.attention):
        own = fixed | {
            "q_norm": attention.head_dim**-0.5 / attention.scale,
            "router_scale": spec.hidden_size**0.5,
        }
        means |= {name: own[kind] for kind, (name, _) in spec.vectors(layer).items() if kind in own}
    return means


def _quant_config(spec: ModelSpec, config: dict[str, Any]) -> QuantConfig:
    """A mixture's `quantization_config` applies to its experts and its cache."""
    if spec.mixture is None:
        return QuantConfig()
    quantization, matrices = parse_quantization(config, _SOURCE), {}
    for module, site in spec.module_sites().items():
        layout, inputs = quantization.schemes(module)[0]
        if site[0] not in EXPERT_ROLES or layout == Plain():
            continue
        if not isinstance(layout, Fp4) or isinstance(inputs, Foreign):
            raise InputError(
                f"Random experts are made in bf16 or NVFP4 only. Change {_SOURCE}.quantization_config."
            )
        scale = _LARGEST_INPUT / (E2M1_MAX * E4M3_MAX) if inputs.scale_names else None
        matrices[module] = StoredMatrix(site, Nvfp4.name, InputScheme(inputs.name, scale))
    if isinstance(quantization.cache, Foreign):
        raise InputError(f"{_SOURCE} declares {quantization.cache.setting}. Declare an fp8 cache, or none.")
    return QuantConfig(matrices, fp8_cache=quantization.cache is not None)
