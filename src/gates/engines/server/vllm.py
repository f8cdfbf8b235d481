"""vLLM: OpenAI's protocol, plus prompt logprobs, /tokenize and endpoints that report its settings."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gates.engines.server.api import PENALTIES, CompletionRequest, Identity, Row, active
from gates.engines.server.client import Body
from gates.engines.server.openai import PATH, OpenAi, Reply

_CACHE_SETTINGS = ("cache_dtype", "block_size", "enable_prefix_caching", "calculate_kv_scales")


@dataclass
class _Version:
    version: str


@dataclass
class _Rendered:
    sampling_params: dict[str, Any]


class Vllm(OpenAi):
    kind = "vllm"

    def identify(self) -> Identity:
        identity = super().identify()
        if version := self.client.offered("/version", _Version):
            identity.version = version.version
        # A request is rendered with the defaults filled in, and not run.
        body = {"model": self.card.id, "prompt": [0], "max_tokens": 1}
        if rendered := self.client.offered(f"{PATH}/render", list[_Rendered], body):
            identity.penalties = active(rendered[0].sampling_params, PENALTIES)
        if found := re.search(r"^vllm:cache_config_info\{(.{,8192})\}", self.client.text("/metrics"), re.M):
            labels = dict(re.findall(r'(\w+)="([^"]*)"', found[1]))
            identity.settings = {name: labels.get(name) for name in _CACHE_SETTINGS}
        return identity

    def extras(self, request: CompletionRequest) -> Body:
        return {"ignore_eos": request.past_end} | ({"watermarking": False} if request.neutral else {})

    def score(
        self, prompt: Sequence[int], sequence: Sequence[int], top_k: int, wanted: Sequence[Sequence[int]]
    ) -> list[Row]:
        """Scores in one prefill. A row holds the top k and the sequence's own token."""
        fed = [*prompt, *sequence]
        if len(fed) == self.identity.context:  # it must generate a token, which then gives the last row
            fed.pop()
        reply = self.client.ask(
            PATH, Reply, self.body(CompletionRequest(fed, 1, top_k)) | {"prompt_logprobs": top_k}
        )
        given = reply.choices[0].prompt_logprobs or []
        if len(given) != len(fed):
            raise self.client.fault(
                f"gave logprobs for {len(given)} of a prompt's {len(fed)} tokens",
                "With server.kind=openai, each step is asked for by itself.",
            )
        rows = [{token: each.logprob for token, each in (row or {}).items()} for row in given[len(prompt) :]]
        return [*rows, *self.completion(reply).rows][: len(sequence)]

    def tokenize(self, text: str, special: bool) -> list[int] | None:
        return self._tokenized({"prompt": text, "add_special_tokens": special})

    def chat_tokens(self, request: Body) -> list[int] | None:
        return self._tokenized(request)
