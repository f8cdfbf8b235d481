"""An engine over any causal LM that transformers runs.

Weights are held as they are stored, or in the policy's format. All is computed in fp32: rounded to bf16,
a fine format such as `fp8_int4` would land on the original weights, and hide its error.
"""

from collections.abc import Iterator, Sequence

import torch

from gates.checkpoint import Model
from gates.common.errors import InputError
from gates.engines.engine import Engine, Routed
from gates.engines.protocols import Description, Experts, Placement, Session
from gates.engines.rounding import Rounding, scheme_label
from gates.engines.transformers import cache as kv
from gates.engines.transformers.base import TransformersModel
from gates.engines.transformers.configs import short_context
from gates.engines.transformers.experts import find_experts
from gates.engines.transformers.lazy import LazyTensor
from gates.engines.transformers.loaded import LoadedWeight, bytes_held, excess_bytes
from gates.engines.transformers.model import as_transformers
from gates.engines.transformers.phase import Phase
from gates.engines.transformers.rounding import input_schemes, round_cache, round_inputs
from gates.engines.transformers.session import CachedSession, RecomputingSession, SeparateRows, shared_length
from gates.engines.transformers.spread import Spread
from gates.engines.transformers.upcast import UpcastTensor
from gates.engines.transformers.weights import LoadedModule, build_module
from gates.formats.inputs import UNROUNDED
from gates.formats.registry import AS_STORED
from gates.settings.policy import EXPERT_ROLES, Policy


class TransformersEngine(Engine):
    def __init__(
        self, model: Model, policy: Policy, device: torch.device, spread: Spread | None = None
    ) -> None:
        self.device, self._model, self._spread = device, as_transformers(model), spread or Spread(device)
        self._roles = self._model.roles
        _check_policy(policy, self._model)
        self._rounding = Rounding(policy, self._model.quant_config)
        self._schemes = {phase: input_schemes(self._model, policy, phase) for phase in ("prefill", "decode")}
        schemes = {scheme for each in self._schemes["decode"].values() for scheme in each}
        self._rounds = self._rounding.kv_cache == "fp8" or bool(schemes - {UNROUNDED})

        first = Policy() if policy.prefill == "bf16" else policy
        decode = self._load("decode", policy)
        prefill = decode if first is policy else self._load("prefill", first)
        self.decoder, self.prefiller = (Phase(each.module, self._roles, device) for each in (decode, prefill))
        self.breakpoints = frozenset({*self.decoder.breakpoints, ("logits", None)})
        self._cache_argument, self._sample_cache = kv.probe(decode.module, device)
        if self._cache_argument is None and prefill is not decode:
            raise InputError(
                f"prefill=bf16 needs a KV cache, and {model.name} runs without one here. Set prefill=same."
            )

        one_token = torch.ones((1, 1), dtype=torch.int64, device=device)
        if self._roles.experts and (routes := self.decoder.run(one_token, None, use_cache=False).routes):
            self.routed = Routed(list(self._roles.experts), routes[0].shape[2])
        self.decoder.placements = list(self._placements("decode", policy, decode.weights))
        self.prefiller.placements = list(self._placements("prefill", first, prefill.weights))
        self.placements = self.decoder.placements + self.prefiller.placements
        self.bytes_read = sum(placement.bytes_read for placement in self.decoder.placements)

        # Kept here, so that the other side's engine finds them loaded.
        self._loaded = {*decode.weights.values(), *prefill.weights.values()}
        vectors = [
            each
            for side in (decode, prefill)
            for each in side.module.parameters()
            if not isinstance(each, UpcastTensor)
        ]
        self._parts = [*vectors, *(part for each in self._loaded for part in each.parts)]
        self.bytes_held = bytes_held(self._parts)
        self.notes = tuple(self._notes())

    @property
    def format_bytes(self) -> int:
        return self.bytes_held - sum(map(excess_bytes, self._parts))

    def cache_bytes_read(self, length: int) -> int:
        return 0 if self._cache_argument is None else kv.bytes_read(self._sample_cache, length)

    def open(self, lengths: Sequence[int], chunk: int | None = None) -> Session:
        # transformers gives all rows the rope of the longest.
        shared = shared_length(lengths)
        if self._rounds or shared > short_context(self._model.text_config):
            return SeparateRows(self._session)
        return SeparateRows(self._session, shared) if shared < max(lengths, default=0) else self._session()

    def token_rows(self) -> Iterator[torch.Tensor]:
        module = self._model.lazy_module
        for table in (module.get_input_embeddings(), module.get_output_embeddings()):
            yield table.weight.read() if isinstance(table.weight, LazyTensor) else table.weight

    def experts(self) -> dict[int, Experts]:
        return find_experts(self.decoder.module, self._roles)

    def describe(self) -> Description:
        described = super().describe()
        attends = any(role == "qkv" for role, _ in self._roles.by_site)
        if attends and (self.prefiller.attended_whole or self.decoder.attended_whole):
            note = (
                "This architecture attends to a whole prompt at once, with memory that grows as its square."
            )
            return described._replace(notes=(*described.notes, note))
        return described

    def _session(self) -> CachedSession | RecomputingSession:
        if self._cache_argument is None:
            return RecomputingSession(self.prefiller, self.decoder, self.device)
        return CachedSession(self.prefiller, self.decoder, self.device, self._cache_argument)

    def _load(self, phase: str, policy: Policy) -> LoadedModule:
        loaded = build_module(self._model, policy, self._spread)
        self._spread.connect(loaded.module, self._roles)
        round_inputs(loaded.module, self._schemes[phase])
        layers = range(self._model.layer_count)
        if caches := {layer: cache for layer in layers if (cache := self._rounding.cache(layer))}:
            round_cache(loaded.module, self._roles, caches, self._model.name)
        return loaded

    def _placements(
        self, phase: str, policy: Policy, weights: dict[str, LoadedWeight]
    ) -> Iterator[Placement]:
        for (role, layer), matrices in self._roles.by_site.items():
            requested = format = self._model.quant_config.format_of(policy, role, layer)
            note = None
            if stored := "+".join(
                sorted({name for each in matrices for name in weights[each.name].stored_formats})
            ):
                if requested == AS_STORED:
                    format, note = stored, "The checkpoint's own codes are kept."
                else:
                    note = f"Quantized again from the checkpoint's {stored}."
            size = bytes_held(part for each in matrices for part in weights[each.name].parts)
            if role in EXPERT_ROLES and self.routed and layer in self._roles.experts:
                size = size * self.routed.chosen // self._roles.experts[layer]
            placement = Placement(
                role, layer, phase, requested, format, "transformers_fp32", size, note, dequantized=True
            )
            schemes = self._schemes[phase]
            placement.activations = scheme_label(scheme for each in matrices for scheme in schemes[each.name])
            placement.kv_cache = self._rounding.kv_cache if role == "qkv" else None
            placement.held_on = str(self._spread.home(layer)) if self._spread.is_spread else None
            yield placement

    def _notes(self) -> Iterator[str]:
        changed = {each.role for each in self.decoder.placements if each.requested != AS_STORED}
        if self._spread.is_spread:
            yield self._spread.note()
        if changed and self._roles.left_alone:
            yield (
                "These matrices of the layers have no role, and keep their stored values: "
                f"{', '.join(self._roles.left_alone)}."
            )
        if changed & EXPERT_ROLES.keys():
            yield "Each expert is quantized by itself."
        if self._rounds:
            yield "With rounded inputs or an fp8 cache, transformers decodes each row by itself."
        if self._rounding.kv_cache == "fp8":
            yield "The fp8 cache's values are held in fp32, so its size here says nothing of fp8's."
        if self._cache_argument is None:
            yield (
                "This architecture has no cache that can be batched, so each step computes its whole "
                "sequences again."
            )


def _check_policy(policy: Policy, model: TransformersModel) -> None:
    """Refuses the settings that this engine cannot run."""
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
    if policy.head != AS_STORED and not model.roles.of("head", None):
        raise InputError(
            f"head={policy.head} would change nothing: no weight of {model.name} has the role head. "
            "Set it to bf16."
        )
