"""Any OpenAI-compatible chat endpoint as a side. It may be paid for, so it is sent no probes."""

from collections.abc import Sequence
from dataclasses import replace
from http import HTTPStatus

from gates.engines.protocols import Advance, Description
from gates.engines.server.api import ModelCard
from gates.engines.server.chat import ChatReply, ask_chat
from gates.engines.server.client import BUSY, Body, Client
from gates.engines.server.live import concurrently
from gates.engines.server.probe import OWNERS, Models, model_card
from gates.engines.text.runner import TextRunner
from gates.prompts import Request
from gates.results.server import ServerResult
from gates.settings.generation import GenerationSettings
from gates.settings.server import ServerSettings

_CHAT = "/chat/completions"


class Endpoint(TextRunner):
    def __init__(self, settings: ServerSettings) -> None:
        # A URL that names the chat path itself may have another root than /v1.
        url = str(settings.url).rstrip("/")
        root = url.removesuffix(_CHAT)
        self._root = "/v1" if root == url or root.endswith("/v1") else ""
        self._client = Client(replace(settings, url=root), busy=(*BUSY, HTTPStatus.INTERNAL_SERVER_ERROR))
        self._card = self._find_model()

    def answer(
        self, requests: Sequence[Request], settings: GenerationSettings, on_progress: Advance
    ) -> list[ChatReply]:
        """A reply to each, with `settings.batch_size` requests at once. One that fails ends the run."""

        def ask(index: int) -> ChatReply:
            body = {"model": self._card.id, **_body(requests[index], settings.max_new_tokens)}
            return ask_chat(self._client, self._root + _CHAT, body)

        replies = {}
        for index, reply in concurrently(ask, len(requests), settings.batch_size):
            replies[index] = reply
            on_progress(1)
        return [replies[index] for index in range(len(requests))]

    def describe(self) -> Description:
        card, quote = self._card, self._client.quote
        server: ServerResult = {
            "kind": OWNERS.get(card.owned_by or "", "openai"),
            "version": None,
            "model": quote(card.id),
            "source": quote(card.root) if card.root else None,
            "context": card.max_model_len,
            "settings": {},
            "top_k": 0,
            "url": self._client.url,
            "recording": None,
        }
        return Description("a chat endpoint", [], [], server)

    def finish(self) -> None:
        self._client.close()

    def _find_model(self) -> ModelCard:
        """A hosted API may take names that it does not list. llama-server would answer to a wrong one."""
        client, path = self._client, f"{self._root}/models"
        client.wait(path)
        if (name := client.settings.model) is None:
            return model_card(client, client.ask(path, Models).data)
        cards = listed.data if (listed := client.offered(path, Models)) else []
        if any(card.owned_by in OWNERS for card in cards):
            return model_card(client, cards)
        return ModelCard(name)


def _body(request: Request, max_tokens: int) -> Body:
    """Greedy, unless the record has its own sampling. Hosted APIs refuse fields that OpenAI's lacks."""
    body = request.chat_request() or {}
    if body.get("add_generation_prompt"):
        del body["add_generation_prompt"]
    own = request.parameters
    return (
        body | {"temperature": 0} | own | {"max_tokens": min(own.get("max_tokens") or max_tokens, max_tokens)}
    )
