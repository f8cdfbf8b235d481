"""Connects to a server, and tests what it supports: most servers ignore unknown fields in silence."""

import math
import re
from contextlib import closing, suppress
from dataclasses import dataclass

from gates.checkpoint import Model
from gates.common.errors import InputError, ServerError
from gates.engines.server.api import Api, CompletionRequest, ModelCard
from gates.engines.server.client import Client, Refused
from gates.engines.server.live import LiveServer, are_logprobs
from gates.engines.server.llama_cpp import LlamaCpp
from gates.engines.server.model import width_of
from gates.engines.server.openai import OpenAi
from gates.engines.server.sglang import Sglang
from gates.engines.server.vllm import Vllm
from gates.results.server import ServerResult, Setting
from gates.settings.server import ServerSettings

APIS: dict[str, type[Api]] = {api.kind: api for api in (Vllm, Sglang, LlamaCpp, OpenAi)}
OWNERS = {"vllm": "vllm", "vllm-frontend-rs": "vllm", "sglang": "sglang", "llamacpp": "llama_cpp"}
_SHORTEST_TRIED = 512
_COMMON_CAPS = (20, 5)
_SENTENCE = "The river was high that spring, and the old bridge"


@dataclass
class Models:
    data: list[ModelCard]


def connect(settings: ServerSettings, model: Model) -> LiveServer:
    api = _api(Client(settings))
    _require_same_model(api, model)
    return LiveServer(api, model, _result(api, _top_k(api, model)))


def served_context(settings: ServerSettings, wanted: int) -> int:
    """The tokens that one request may have, up to `wanted`. A server that does not say is tried."""
    with closing(Client(settings)) as client:
        api = _api(client)
        if api.identity.context:
            return min(wanted, api.identity.context)
        while wanted >= _SHORTEST_TRIED:
            with suppress(Refused):
                api.complete(CompletionRequest([0] * (wanted - 1), 1, 1))
                break
            wanted //= 2
        return wanted


def _api(client: Client) -> Api:
    settings = client.settings
    client.wait("/health")
    try:
        card = model_card(client, client.ask("/v1/models", Models).data)
    except ServerError as error:
        raise InputError(f"{error} If it is no model server, correct server.url.") from error
    kind = OWNERS.get(card.owned_by or "", "openai") if settings.kind == "auto" else settings.kind
    return APIS[kind](client, card)


def model_card(client: Client, cards: list[ModelCard]) -> ModelCard:
    """That of `server.model`, or the only one."""
    name = client.settings.model
    chosen = [card for card in cards if name in (None, card.id)]
    if len(chosen) == 1:
        return chosen[0]
    names = client.quote(", ".join(card.id for card in cards)) or "none"
    problem = "does not serve just one model" if name is None else f"has no model '{name}'"
    raise InputError(f"The server at {client.url} {problem}. Set server.model to one of its models: {names}.")


def _require_same_model(api: Api, model: Model) -> None:
    """Refuse another hidden size or vocabulary. Smaller differences are left to the artifact check."""
    theirs, ours = api.identity.width, width_of(model)
    tokenizer, ids = model.tokenizer(), api.tokenize(_SENTENCE, special=False)
    if isinstance(theirs, int) and ours and theirs != ours:
        sign = f"its hidden size is {theirs}, not {ours}"
    elif tokenizer is not None and ids and not _spells(model, ids):
        sign = "its token ids stand for other text"
    else:
        return
    raise InputError(
        f"The server at {api.client.url} serves another model ({api.client.quote(api.card.id)}) than "
        f"{model.name}: {sign}. Check model.path, server.url and server.model."
    )


def _spells(model: Model, ids: list[int]) -> bool:
    tokenizer = model.tokenizer()
    if tokenizer is None or not 0 <= min(ids) <= max(ids) < model.vocab_size:
        return False
    return "river" in str(tokenizer.decode(ids))


def _top_k(api: Api, model: Model) -> int:
    """The number of logprobs that the server gives at each step, at most `server.top_k`."""
    tokenizer, url = model.tokenizer(), api.client.url
    prompt = [0] if tokenizer is None else tokenizer.encode(_SENTENCE)[:4]
    top_k = min(api.client.settings.top_k, model.vocab_size)
    while True:
        try:
            rows = api.complete(CompletionRequest(prompt, 1, top_k)).rows
            break
        except Refused as error:
            told = [int(cap) for cap in re.findall(r"max allowed: ([0-9]{1,9})", str(error))]
            if not (lower := [cap for cap in told or _COMMON_CAPS if 0 < cap < top_k]):
                raise
            top_k = lower[0]
    row = next(iter(rows), {}) or api.next_row(prompt, top_k)
    if len(row) < 2:
        raise InputError(f"The server at {url} gives no top logprobs. Start it so that it does.")
    if not are_logprobs(row):
        raise InputError(f"The server at {url} gives scores that are no logprobs. Start it with raw ones.")
    return min(top_k, len(row))


def _result(api: Api, top_k: int) -> ServerResult:
    identity, quote = api.identity, api.client.quote
    settings: dict[str, Setting] = {
        name: quote(value) if isinstance(value, str) else value
        for name, value in (identity.settings | (identity.penalties or {})).items()
        if isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
    }
    return {
        "kind": api.kind,
        "version": quote(str(identity.version)) if identity.version else None,
        "model": quote(api.card.id),
        "source": quote(str(identity.source)) if identity.source else None,
        "context": identity.context,
        "settings": settings,
        "top_k": top_k,
        "url": api.client.url,
        "recording": None,
    }
