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
from gates.engines.protocols import Ability, Footprint, Placement, Session
from gates.engines.transformers import cache as kv
from gates.engines.transformers.model import as_transformers, open_transformers
from gates.engines.transformers.roles import Roles, RoleWeight, find_roles, require_matrices
from gates.engines.transformers.session import CachedSession, Phase, RecomputingSession
from gates.formats.registry import HEAD_ONLY, find_format
from gates.settings.policy import ROLES, Policy

_FP32_BYTES = 4
_CACHE_ARGUMENTS = ("past_key_values", "cache_params", "cache")  # by model, and by version of transformers


class TransformersEngine(Engine):
    def __init__(self, model: Model, policy: Policy, device: torch.device) -> None:
        self.device, self._model = device, as_transformers(model)
        self._roles = find_roles(self._model.skeleton, model.layer_count)
        _check(policy, self._roles, model.name)
        # Held so that another engine of this model finds it loaded, and shares what neither changes.
        self.original = self._model.load(device)
        self._round_to_bf16()

        self.placements = []
        decode = self._phase("decode", policy, self._with_formats(policy))
        if policy.prefill == "bf16":
            prefill = self._phase("prefill", Policy(), self._with_formats(Policy()))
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

    def cache_bytes_read(self, length: int) -> int:
        return 0 if self._cache_argument is None else kv.bytes_read(self._sample_cache, length)

    def open(self, lengths: Sequence[int], chunk: int | None = None) -> Session:
        if self._cache_argument is None:
            return RecomputingSession(self.prefiller, self.decoder, self.device)
        return CachedSession(self.prefiller, self.decoder, self.device, self._cache_argument)

    def _round_to_bf16(self) -> None:
        """What `bf16` means for a checkpoint in fp16 or fp32. A quantized one keeps its values."""
        owners = {matrix.module for matrix in self._roles.matrices}
        embedding = self.original.get_input_embeddings()
        for name, module in self.original.named_modules():
            if (name in owners or module is embedding) and name not in self._model.stored_formats:
                for attribute, values in module.named_parameters(recurse=False):
                    if values.ndim > 1 and not attribute.endswith("bias"):
                        values.data.copy_(values.data.bfloat16())

    def _with_formats(self, policy: Policy) -> Any:
        """Modules of its own, over the original's tensors wherever the policy leaves them alone."""
        shared = itertools.chain(self.original.parameters(), self.original.buffers())
        module = copy.deepcopy(self.original, {id(tensor): tensor for tensor in shared})
        for matrix in self._roles.matrices:
            if (name := _format_of(policy, matrix)) in HEAD_ONLY:
                _replace_head(module.get_submodule(matrix.module), name)
            elif name != "bf16":
                values = _through_format(matrix.values(module), name, matrix.transposed)
                # A new parameter, so that an embedding tied to the head keeps the old one.
                parameter = nn.Parameter(values, requires_grad=False)
                setattr(module.get_submodule(matrix.module), matrix.attribute, parameter)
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
        if stored := sorted(
            {self._model.stored_formats.get(matrix.module, "") for matrix in matrices} - {""}
        ):
            if requested == "bf16":
                format, note = "+".join(stored), "The checkpoint's own codes are kept."
            else:
                note = f"Quantized again from the checkpoint's {'+'.join(stored)}."
        role, layer, size = matrices[0].role, matrices[0].layer, sum(map(self._bytes_read, matrices))
        return Placement(
            role, layer, phase, requested, format, "transformers_fp32", size, note, dequantized=True
        )

    def _bytes_read(self, matrix: RoleWeight) -> int:
        values = matrix.values(self.original)
        chosen = getattr(self._model.config.get_text_config(decoder=True), "num_experts_per_tok", None)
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
            notes.append("Each expert is quantized by itself. Only those that the prompts reach are tested.")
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
    roles, count = find_roles(opened.skeleton, model.layer_count), opened.parameter_count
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


def _through_format(values: Tensor, name: str, transposed: bool) -> Tensor:
    """Blocks run along the input, however the matrix is stored. Each expert has scales of its own."""
    result = torch.empty_like(values)
    matrices, results = (values.mT, result.mT) if transposed else (values, result)
    if values.ndim == 2:
        matrices, results = matrices[None], results[None]
    for matrix, target in zip(matrices, results, strict=True):
        target.copy_(find_format(name).quantize(matrix.contiguous()).dequantize())
    return result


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
