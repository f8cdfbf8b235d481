"""A model's shape with seeded random weights, for timing without a download."""

import hashlib
import logging
import math
from collections.abc import Iterator
from functools import partial
from importlib import metadata
from statistics import fmean
from typing import Any

import torch
from pydantic import TypeAdapter
from torch import Tensor

from gates.checkpoint.architecture import describe, matrix_shapes, vector_sizes
from gates.checkpoint.base import Checkpoint, storage_notes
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

STD = 0.02
_UNIT = STD * math.sqrt(3) / 0x10000
_LOW_32 = 0xFFFFFFFF
_PIECE = 1 << 16  # The int64 temporaries stay in the cache.
_VERSION = 1
"""Part of the fingerprint: raise it when the same config gives other weights."""
_SOURCE = "model.random"
_LARGEST_INPUT = 32.0
_SCALES = range(128, 256, 16)
"""The E4M3 values whose bytes are 0x70 to 0x77."""
_TENSOR_SCALE = STD / math.sqrt(fmean(code**2 * scale**2 for code in E2M1_VALUES for scale in _SCALES))


def bell(name: str, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Nearly normal bf16 values: each is the sum of four uniform ones."""
    seed, values = _seed(name), torch.empty(shape, dtype=torch.bfloat16, device=device)
    if device.type == "cuda":
        from gates.kernels.noise import fill_bell

        fill_bell(values, seed, _UNIT)
        return values
    for piece, first in _hashes(values, seed):
        second = _mix(first + seed)
        total = (first & 0xFFFF) + (first >> 16) + (second & 0xFFFF) + (second >> 16) - 2 * 0xFFFF
        piece.copy_(total.float() * _UNIT)
    return values


def uniform_bytes(name: str, shape: tuple[int, ...], device: torch.device) -> Tensor:
    count = math.prod(shape)
    words = torch.empty(-(-count // 4), dtype=torch.int32, device=device)
    if device.type == "cuda":
        from gates.kernels.noise import fill_words

        fill_words(words, _seed(name))
    else:
        for piece, hashes in _hashes(words, _seed(name)):
            piece.copy_(hashes)  # keeps the low 32 bits
    return words.view(torch.uint8)[:count].view(shape)


def _seed(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:4], "little")


def _hashes(out: Tensor, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Each piece of `out`, with the hashes of its positions."""
    for start in range(0, out.numel(), _PIECE):
        piece = out.view(-1)[start : start + _PIECE]
        yield piece, _mix(torch.arange(start, start + len(piece), device=out.device) * 0x61C88647 + seed)


def _mix(values: Tensor) -> Tensor:
    """Scramble the low 32 bits. The factors are below 2^31, so that no product overflows."""
    values = values & _LOW_32
    for factor in (0x21F0AAAD, 0x735A2D97):
        values ^= values >> 16
        values.mul_(factor).bitwise_and_(_LOW_32)
    return values ^ (values >> 15)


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
