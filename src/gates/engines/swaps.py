"""Native engines with one part swapped for that of another engine. No weight is copied."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from gates.engines.devices import activate
from gates.engines.engine import Engine, ProbedEngine
from gates.engines.native.cache import DTYPES
from gates.engines.native.decoder import Decoder, Pass
from gates.engines.native.engine import NativeEngine
from gates.kernels.contract import LayerCache, Route, Routing
from gates.settings.policy import EXPERT_ROLES

_EMBEDDED_AT_ONCE = 4096


class Part(NamedTuple):
    """A role's matrices with their biases and input rounding, a vector, a layer's cache or the embedding."""

    role: str
    layer: int | None


class Swaps:
    """Copies of `host`, each with one part of `donor`. They serve only `read`, over the shared vocabulary."""

    def __init__(self, host: Engine, donor: Engine) -> None:
        assert isinstance(host, NativeEngine)
        assert isinstance(donor, NativeEngine)
        self._engine, self._host, self._donor = host, host.prefiller, donor.prefiller
        self._vocab = min(host.spec.vocab_size, donor.spec.vocab_size)
        self.host, self.donor = self._running(self._host), self._running(self._donor)
        with activate(host.device):
            self.parts = {part: self._running(decoder) for part, decoder in self._decoders()}
            """For each part in which the two differ, the host with the donor's."""

    def _running(self, decoder: Decoder) -> ProbedEngine:
        engine = copy.copy(self._engine)
        engine.prefiller = engine.decoder = replace(decoder, head=lambda x: decoder.head(x)[:, : self._vocab])
        return engine

    def _decoders(self) -> Iterator[tuple[Part, Decoder]]:
        host, donor = self._host, self._donor
        ids = torch.arange(self._vocab, device=self._engine.device).split(_EMBEDDED_AT_ONCE)
        if not all(_same(host.embedding.rows(each), donor.embedding.rows(each)) for each in ids):
            yield Part("embedding", None), replace(host, embedding=donor.embedding)
        for layer in range(host.spec.layers):
            yield from self._in_layer(layer)
        if not _same(host.final_norm, donor.final_norm):
            yield Part("final_norm", None), replace(host, final_norm=donor.final_norm)
        x = self._inputs(len(host.final_norm))
        if not _same(host.head(x)[:, : self._vocab], donor.head(x)[:, : self._vocab]):
            yield Part("head", None), replace(host, head=donor.head)

    def _in_layer(self, layer: int) -> Iterator[tuple[Part, Decoder]]:
        host, own = self._host, self._host.layers[layer]
        roles = host.spec.roles(layer)
        for role in (*host.spec.vectors(layer), *roles):
            ours, theirs = getattr(own, role), getattr(self._donor.layers[layer], role)
            if not (self._same_product(role, layer, ours, theirs) if role in roles else _same(ours, theirs)):
                layers = list(host.layers)
                layers[layer] = replace(own, **{role: theirs})
                yield Part(role, layer), replace(host, layers=layers)
        ours, theirs = (
            None if each.cache_scales is None else each.cache_scales[layer] for each in (host, self._donor)
        )
        if not _same(ours, theirs):
            yield Part("kv_cache", layer), _OtherCache(**vars(host), layer=layer, scales=theirs)

    def _same_product(self, role: str, layer: int, *products: Callable[..., Tensor]) -> bool:
        x = self._inputs(next(iter(self._host.spec.modules(role, layer).values()))[1])
        arguments = self._for_every_expert(x) if role in EXPERT_ROLES else (x,)
        return _same(*(product(*arguments) for product in products))

    def _for_every_expert(self, x: Tensor) -> tuple[Tensor, Route]:
        """Copies of `x`, and a route that takes all its rows to each expert."""
        mixture = self._host.spec.mixture
        assert mixture
        groups = torch.arange(mixture.experts, device=x.device) // mixture.chosen
        scores = (groups == groups.unique()[:, None]).float().repeat_interleave(len(x), dim=0)
        return x.repeat(len(scores) // len(x), 1), self._host.ops.route(
            scores, Routing(mixture.chosen, True, None)
        )

    def _inputs(self, width: int) -> Tensor:
        """Rows from tiny to huge, since a static scale may show only where it clips or flushes them."""
        rows = torch.randn(8, width, generator=torch.Generator().manual_seed(0))
        return (rows * torch.logspace(-4, 4, len(rows))[:, None]).to(self._engine.device, torch.bfloat16)


@dataclass
class _OtherCache(Decoder):
    """A decoder that gives one layer pages of another type, or with other scales."""

    layer: int = 0
    scales: Tensor | None = None

    def hidden(self, run: Pass) -> tuple[Tensor, Tensor | None]:
        pages = run.cache.layers[self.layer]
        if pages.scales is not self.scales:  # a prompt's later chunks find them in place
            dtype = DTYPES["bf16" if self.scales is None else "fp8"]
            keys, values = pages.keys.new_empty((2, *pages.keys.shape), dtype=dtype)
            run.cache.layers[self.layer] = LayerCache(keys, values, self.scales)
        return super().hidden(run)


def _same(first: Tensor | None, second: Tensor | None) -> bool:
    return first is second if first is None or second is None else torch.equal(first, second)
