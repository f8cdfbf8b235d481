"""An engine over any causal LM that transformers runs.

The policy's formats are applied to the weights and dequantized again. All is held and computed in fp32:
rounded to bf16, a fine format such as `fp8_int4` would land on the original weights, and hide its error.
"""

import copy
import inspect
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gates.checkpoint import Model
from gates.common.errors import InputError
from gates.engines.engine import Engine
from gates.engines.native.heads import plain_head
from gates.engines.protocols import Ability, Experts, Footprint, Placement, Session, Tokens
from gates.engines.rounding import Rounding, scheme_label
from gates.engines.transformers import cache as kv
from gates.engines.transformers.experts import find_experts, reached_experts
from gates.engines.transformers.model import as_transformers, open_transformers
from gates.engines.transformers.roles import Roles, RoleWeight, require_matrices
from gates.engines.transformers.rounded import round_cache, round_inputs
from gates.engines.transformers.schemes import input_schemes
from gates.engines.transformers.session import CachedSession, Phase, RecomputingSession, SeparateRows
from gates.formats.inputs import UNROUNDED
from gates.formats.registry import HEAD_ONLY, find_format
from gates.settings.policy import ROLES, Policy

_FP32_BYTES, _BF16_BYTES = 4, 2
_CACHE_ARGUMENTS = ("past_key_values", "cache_params", "cache")  # by model, and by version of transformers


class TransformersEngine(Engine):
    def __init__(self, model: Model, policy: Policy, device: torch.device) -> None:
        self.device, self._model = device, as_transformers(model)
        self._roles = self._model.roles
        _check(policy, self._roles, model.name)
        self._policy, self._rounding = policy, Rounding(policy, self._model.declared)
        self._schemes = {phase: input_schemes(self._model, policy, phase) for phase in ("prefill", "decode")}
        schemes = {scheme for each in self._schemes["decode"].values() for scheme in each}
        self._rounds = self._rounding.kv_cache == "fp8" or bool(schemes - {UNROUNDED})
        # Held so that another engine of this model finds it loaded, and shares what neither changes.
        self.original = self._model.load(device)
        self._round_to_bf16()

        self.placements = []
        self._format_sizes: dict[Tensor, int] = {}
        decode = self._phase("decode", policy, self._module("decode", policy))
        if policy.prefill == "bf16":
            prefill = self._phase("prefill", Policy(), self._module("prefill", Policy()))
        else:
            prefill = self._phase("prefill", policy, decode.module)
        self.prefiller, self.decoder = prefill, decode
        self.breakpoints = frozenset({*decode.breakpoints, ("logits", None)})

        held = {*self.original.parameters(), *decode.module.parameters()}
        self.bytes_held = sum(parameter.nbytes for parameter in held)
        self.bytes_held += _FP32_BYTES * _head_copies(policy, self._roles, self.original)
        self.bytes_read = sum(placed.bytes_read for placed in self.placements if placed.phase == "decode")
        self._cache_argument, self._sample_cache = _probe_cache(self.original, device)
        if self._cache_argument is None and prefill.module is not decode.module:
            raise InputError(
                f"prefill=bf16 needs a KV cache, and {model.name} runs without one here. Set prefill=same."
            )
        self.notes = self._notes(policy)

    @property
    def format_bytes(self) -> int:
        sizes, quantized = {}, self._model.quantized
        for phase in (self.prefiller, self.decoder):
            for name, values in phase.module.named_parameters():
                stored = quantized[name].nbytes if name in quantized else _BF16_BYTES * values.numel()
                sizes[values] = self._format_sizes.get(values, stored)
        if (name := self._policy.head) not in HEAD_ONLY:
            return sum(sizes.values())
        head, formats = self.original.get_output_embeddings().weight, HEAD_ONLY[name].matrices
        tied = head is self.original.get_input_embeddings().weight
        if not (tied or "bf16" in formats or self._policy.prefill == "bf16"):
            del sizes[head]
        bits = sum(find_format(each).bits for each in formats if each != "bf16")
        return sum(sizes.values()) + round(head.numel() * bits / 8)

    def cache_bytes_read(self, length: int) -> int:
        return 0 if self._cache_argument is None else kv.bytes_read(self._sample_cache, length)

    def open(self, lengths: Sequence[int], chunk: int | None = None) -> Session:
        return SeparateRows(self._session) if self._rounds else self._session()

    def _session(self) -> Session:
        if self._cache_argument is None:
            return RecomputingSession(self.prefiller, self.decoder, self.device)
        return CachedSession(self.prefiller, self.decoder, self.device, self._cache_argument)

    def experts(self) -> dict[int, Experts]:
        return find_experts(self.decoder.module, self._roles)

    def reached_experts(self, prompts: Tokens, sequences: Tokens) -> dict[int, set[int]]:
        return reached_experts(self.decoder, self._roles, prompts, sequences, self._policy.prefill == "same")

    def _round_to_bf16(self) -> None:
        """What `bf16` means for a checkpoint in fp16 or fp32. A quantized one keeps its values."""
        owners = {matrix.module for matrix in self._roles.matrices}
        embedding = self.original.get_input_embeddings()
        for name, module in self.original.named_modules():
            if name in owners or module is embedding:
                for attribute, values in module.named_parameters(name, recurse=False):
                    if (
                        values.ndim > 1
                        and not attribute.endswith("bias")
                        and attribute not in self._model.quantized
                    ):
                        values.data.copy_(values.data.bfloat16())

    def _module(self, phase: str, policy: Policy) -> Any:
        """Modules of its own, over the original's tensors wherever the policy leaves them alone."""
        shared = itertools.chain(self.original.parameters(), self.original.buffers())
        module = copy.deepcopy(self.original, {id(tensor): tensor for tensor in shared})
        for matrix in self._roles.matrices:
            if (name := _format_of(policy, matrix)) in HEAD_ONLY:
                _replace_head(module.get_submodule(matrix.module), name)
            elif name != "bf16":
                values, size = _through_format(matrix.values(module), name, matrix.transposed)
                # A new parameter, so that an embedding tied to the head keeps the old one.
                parameter = nn.Parameter(values, requires_grad=False)
                setattr(module.get_submodule(matrix.module), matrix.attribute, parameter)
                self._format_sizes[parameter] = size
        round_inputs(module, self._schemes[phase], self._model.name)
        layers = range(self._model.layer_count)
        if caches := {layer: cache for layer in layers if (cache := self._rounding.cache(layer))}:
            round_cache(module, self._roles, caches, self._model.name)
        return module

    def _phase(self, name: str, policy: Policy, module: Any) -> Phase:
        owners: dict[tuple[str, int | None], list[RoleWeight]] = {}
        for matrix in self._roles.matrices:
            owners.setdefault((matrix.role, matrix.layer), []).append(matrix)
        placed = [(self._placement(name, policy, matrices), matrices) for matrices in owners.values()]
        self.placements += [placement for placement, _ in placed]
        return Phase(module, self._roles, placed)

    def _placement(self, phase: str, policy: Policy, matrices: list[RoleWeight]) -> Placement:
        requested = format = _format_of(policy, matrices[0])
        note = None
        quantized = self._model.quantized
        if stored := sorted({quantized[each.name].format for each in matrices if each.name in quantized}):
            if requested == "bf16":
                format, note = "+".join(stored), "The checkpoint's own codes are kept."
            else:
                note = f"Quantized again from the checkpoint's {'+'.join(stored)}."
        role, layer, size = matrices[0].role, matrices[0].layer, sum(map(self._bytes_read, matrices))
        placement = Placement(
            role, layer, phase, requested, format, "transformers_fp32", size, note, dequantized=True
        )
        schemes = self._schemes[phase]
        placement.activations = scheme_label(scheme for each in matrices for scheme in schemes[each.name])
        placement.kv_cache = self._rounding.kv_cache if role == "qkv" else None
        return placement

    def _bytes_read(self, matrix: RoleWeight) -> int:
        values = matrix.values(self.original)
        chosen = getattr(self._model.text_config, "num_experts_per_tok", None)
        if values.ndim == 3 and isinstance(chosen, int):
            return values[:chosen].nbytes
        return values.nbytes

    def _notes(self, policy: Policy) -> tuple[str, ...]:
        notes = []
        changed = [matrix for matrix in self._roles.matrices if _format_of(policy, matrix) != "bf16"]
        if changed and self._roles.left_alone:
            notes.append(
                "These matrices of the layers have no role, and keep their stored values: "
                f"{', '.join(self._roles.left_alone)}."
            )
        if any(matrix.values(self.original).ndim == 3 for matrix in changed):
            notes.append("Each expert is quantized by itself.")
        if self._rounds:
            notes.append("With rounded inputs or an fp8 cache, transformers decodes each row by itself.")
        if self._rounding.kv_cache == "fp8":
            notes.append("The fp8 cache's values are held in fp32, so its size here says nothing of fp8's.")
        if self._cache_argument is None:
            notes.append(
                "This architecture has no cache that can be batched, so each step computes its whole "
                "sequences again."
            )
        return tuple(notes)


class TransformersBackend:
    name = "transformers"
    abilities = frozenset({Ability.LOGITS, Ability.SESSIONS})
    open = staticmethod(open_transformers)
    build = TransformersEngine

    def footprint(
        self, model: Model, policies: Sequence[Policy], device: torch.device, lengths: Sequence[int]
    ) -> Footprint:
        return Footprint(weight_bytes(model, policies), 0)


def weight_bytes(model: Model, policies: Sequence[Policy]) -> int:
    """What engines with these policies hold together on one device, known before any weight is read."""
    opened = as_transformers(model)
    roles, count = opened.roles, opened.parameter_count
    for policy in policies:
        changed = (m for m in roles.matrices if _format_of(policy, m) not in ("bf16", *HEAD_ONLY))
        count += sum(matrix.values(opened.skeleton).numel() for matrix in changed)
        count += _head_copies(policy, roles, opened.skeleton)
    return _FP32_BYTES * count


def _head_copies(policy: Policy, roles: Roles, module: Any) -> int:
    """The weights that a head-only format holds beside the module's own."""
    copies = len(HEAD_ONLY[policy.head].matrices) if policy.head in HEAD_ONLY else 0
    return copies * sum(head.values(module).numel() for head in roles.of("head", None))


def _format_of(policy: Policy, matrix: RoleWeight) -> str:
    return policy.head if matrix.layer is None else policy.format_of(matrix.role, matrix.layer)


def _check(policy: Policy, roles: Roles, source: str) -> None:
    if policy.kernels != "invariant":
        raise InputError(
            f"kernels={policy.kernels} would change nothing: with model.engine=transformers, torch "
            "multiplies on both sides. Remove it, or use model.engine=gates."
        )
    if policy.head == "certified_fp8":
        raise InputError(
            "head=certified_fp8 vouches for the argmax of the project's own bf16 head, which "
            "model.engine=transformers does not run. Use model.engine=gates, or head=refined_fp8."
        )
    if policy.head != "bf16":
        require_matrices(roles, "head", None, f"head={policy.head}", source)
    for role in ROLES:
        if (name := getattr(policy.weights, role)) != "bf16":
            require_matrices(roles, role, None, f"weights.{role}={name}", source)
    for layer, formats in policy.layers.items():
        for role, name in formats.items():
            if name != "bf16":
                require_matrices(roles, role, layer, f"layers.{layer}.{role}={name}", source)


def _replace_head(linear: Any, name: str) -> None:
    """A head that is more than a matrix. Its input is rounded to bf16, as in the project's own engine."""
    if linear.bias is not None:
        raise InputError(f"head={name} takes no bias, and this model's head has one. Use head=block_fp8.")
    head = plain_head(name, linear.weight.bfloat16())
    linear.forward = lambda x: head(x.flatten(0, -2)).unflatten(0, x.shape[:-1])


def _through_format(values: Tensor, name: str, transposed: bool) -> tuple[Tensor, int]:
    """The values and the format's bytes. Blocks run along the input, and each expert has its own scales."""
    result, size = torch.empty_like(values), 0
    matrices, results = (values.mT, result.mT) if transposed else (values, result)
    if values.ndim == 2:
        matrices, results = matrices[None], results[None]
    for matrix, target in zip(matrices, results, strict=True):
        weight = find_format(name).quantize(matrix.contiguous())
        target.copy_(weight.dequantize())
        size += weight.nbytes
    return result, size


@torch.no_grad()
def _probe_cache(module: Any, device: torch.device) -> tuple[str | None, Any]:
    """The argument that takes the cache, and a sample of it. None where rows can't share a cache."""
    accepted = inspect.signature(module.forward).parameters
    argument = next((name for name in _CACHE_ARGUMENTS if name in accepted), None)
    if argument is None:
        return None, None
    one = torch.ones((1, 1), dtype=torch.int64, device=device)
    output = module(input_ids=one, attention_mask=one, use_cache=True, return_dict=True)
    cache = getattr(output, argument, None)
    if not kv.can_join(cache):
        return None, None
    # Padding shifts a row's positions, unless the model can be told them.
    if kv.has_positions(cache) and "position_ids" not in accepted:
        return None, None
    return argument, cache
