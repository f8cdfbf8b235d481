"""vLLM: OpenAI's protocol, plus prompt logprobs, /tokenize and endpoints that report its settings."""

import re
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from gates.engines.server.api import (
    PENALTIES,
    PLAIN_SAMPLING,
    CompletionRequest,
    Drafts,
    Identity,
    Row,
    active,
)
from gates.engines.server.chat import RUNNING_USAGE
from gates.engines.server.client import Body
from gates.engines.server.openai import PATH, OpenAi, Reply

LONGEST_PREFILL = 1024
"""The longest prompt that is scored with `prompt_logprobs`. That returns a top k for every prompt token, and
before 0.36 it can hold all their logits in memory that vLLM has not reserved, which kills the server."""
_CACHE_SETTINGS = ("cache_dtype", "block_size", "enable_prefix_caching", "calculate_kv_scales")


@dataclass
class _Version:
    version: str


@dataclass
class _Rendered:
    sampling_params: dict[str, Any]


class Vllm(OpenAi):
    kind = "vllm"
    no_penalties: ClassVar[Body] = PENALTIES | {"watermarking": False}

    def identify(self) -> Identity:
        identity = super().identify()
        if version := self.client.offered("/version", _Version):
            identity.version = version.version
        # A request is rendered with the defaults filled in, and not run. Without --enable-scale-out: 403.
        body = {"model": self.card.id, "prompt": [0], "max_tokens": 1}
        if rendered := self.client.offered(f"{PATH}/render", list[_Rendered], body):
            identity.penalties = active(rendered[0].sampling_params, PENALTIES)
            identity.sampling = active(rendered[0].sampling_params, PLAIN_SAMPLING)
        metrics = self.client.text("/metrics")
        identity.speculative = "vllm:spec_decode_num_draft_tokens" in metrics
        if found := re.search(r"^vllm:cache_config_info\{(.{,8192})\}", metrics, re.M):
            labels = dict(re.findall(r'(\w+)="([^"]*)"', found[1]))
            identity.settings = {name: labels.get(name) for name in _CACHE_SETTINGS}
        return identity

    def extras(self, request: CompletionRequest) -> Body:
        return {"ignore_eos": request.past_end}

    def chat_fields(self, request: Body, top_k: int | None, cached: bool) -> Body:
        fields: Body = {"return_token_ids": True} | ({} if cached else {"cache_salt": uuid.uuid4().hex})
        if top_k:
            fields |= {"logprobs": True, "top_logprobs": top_k, "return_tokens_as_token_ids": True}
        return fields | (RUNNING_USAGE if top_k is None else {})

    def drafts(self) -> Drafts:
        """The whole server's, so they include the requests of its other users."""
        metrics = self.client.text("/metrics")

        def total(name: str) -> int:
            pattern = rf"^vllm:spec_decode_num_{name}_tokens_total\b.* (\d+\.?\d*(?:e\+\d\d)?)$"
            return round(sum(map(float, re.findall(pattern, metrics, re.M))))

        return Drafts(total("draft"), total("accepted"))

    def score(
        self, prompt: Sequence[int], sequence: Sequence[int], top_k: int, wanted: Sequence[Sequence[int]]
    ) -> list[Row]:
        """Scores in one prefill. A row holds the top k and the sequence's own token."""
        if len(prompt) > LONGEST_PREFILL:
            return self._score_by_steps(prompt, sequence, top_k)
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

    def _score_by_steps(self, prompt: Sequence[int], sequence: Sequence[int], top_k: int) -> list[Row]:
        """Sends one request for each step. Each finds the earlier steps in the prefix cache."""
        salt, starts = uuid.uuid4().hex, ([*prompt, *sequence[:step]] for step in range(len(sequence)))
        answers = (self.complete(CompletionRequest(each, 1, top_k, shared_salt=salt)) for each in starts)
        return [next(iter(answer.rows), {}) for answer in answers]

    def tokenize(self, text: str, special: bool) -> list[int] | None:
        return self._tokenized({"prompt": text, "add_special_tokens": special})

    def chat_tokens(self, request: Body) -> list[int] | None:
        return self._tokenized(request)
