"""SGLang's /generate. Its /v1/completions names the top tokens by their text."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from gates.common.errors import InputError
from gates.engines.server.api import (
    PENALTIES,
    Api,
    Completion,
    CompletionRequest,
    Drafts,
    Identity,
    Row,
    Stream,
    active,
)
from gates.engines.server.chat import RUNNING_USAGE
from gates.engines.server.client import Body

PATH = "/generate"
# Only these are copied from /server_info, which also holds the server's API keys.
_SETTINGS = (
    "dtype",
    "quantization",
    "kv_cache_dtype",
    "attention_backend",
    "tp_size",
    "pp_size",
    "dp_size",
    "ep_size",
    "speculative_algorithm",
    "enable_deterministic_inference",
    "disable_radix_cache",
    "weight_version",
)

_Item = tuple[float | None, int, str | None]
"""A logprob, an id and a text."""


@dataclass
class _Finish:
    type: str


@dataclass
class _Meta:
    prompt_tokens: int
    completion_tokens: int = 0
    cached_tokens: int | None = None
    spec_num_proposed_drafts: int = 0
    spec_num_correct_drafts: int = 0
    finish_reason: _Finish | None = None
    output_token_logprobs: list[_Item] = field(default_factory=list)
    output_top_logprobs: list[list[_Item] | None] = field(default_factory=list)
    input_token_logprobs: list[_Item] = field(default_factory=list)
    input_top_logprobs: list[list[_Item] | None] = field(default_factory=list)
    input_token_ids_logprobs: list[list[_Item] | None] | None = None


@dataclass
class _Reply:
    meta_info: _Meta


class Sglang(Api):
    kind = "sglang"

    def identify(self) -> Identity:
        told = self._about("server_info") | self._about("model_info")
        # These apply only to /generate. A chat takes those of the model's files, and they go unreported.
        preferred = told.get("preferred_sampling_params")
        # /v1/models gives the model's context even where the cache is smaller.
        limits = [self.card.max_model_len, told.get("max_req_len")]
        return Identity(
            version=told.get("version"),
            source=told.get("model_path"),
            context=min((each for each in limits if isinstance(each, int)), default=None),
            longest_prompt=longest if isinstance(longest := told.get("max_req_input_len"), int) else None,
            speculative=bool(told.get("speculative_algorithm")),
            penalties=(active(preferred, PENALTIES) or None) if isinstance(preferred, dict) else None,
            settings={name: told.get(name) for name in _SETTINGS},
        )

    def complete(self, request: CompletionRequest) -> Completion:
        meta = self._generate(self._body(request))
        tokens = [token for _, token, _ in meta.output_token_logprobs]
        if len(tokens) != meta.completion_tokens:
            raise self.client.fault(f"gave logprobs for {len(tokens)} of its {meta.completion_tokens} tokens")
        rows = [_row(items) for items in meta.output_top_logprobs]
        return Completion(
            tokens, rows, meta.finish_reason == _Finish("stop"), meta.prompt_tokens, meta.cached_tokens
        )

    def stream(self, prompt: Sequence[int], count: int) -> Stream:
        body = self._body(CompletionRequest(prompt, count, 0, past_end=True)) | {"stream": True}
        events = list(self.client.events(PATH, _Reply, body))
        tokens = max((event.meta_info.completion_tokens for _, event in events), default=0)
        for _, last in events[-1:]:
            meta = last.meta_info
            self._drafts.append(Drafts(meta.spec_num_proposed_drafts, meta.spec_num_correct_drafts))
        return Stream([seconds for seconds, _ in events], tokens)

    def chat_fields(self, request: Body, top_k: int | None, cached: bool) -> Body:
        """No logprobs: a chat's come after the penalties and the temperature, and name no ids."""
        fields: Body = {"return_input_ids_in_sglext": True, "return_output_ids_in_sglext": True}
        fields |= RUNNING_USAGE if top_k is None else {}
        return fields | ({} if cached else {"cache_salt": uuid.uuid4().hex})

    def score(
        self, prompt: Sequence[int], sequence: Sequence[int], top_k: int, wanted: Sequence[Sequence[int]]
    ) -> list[Row]:
        """Scores in one prefill. The lists start at the prompt's last token, which has no logprob."""
        fed, longest = [*prompt, *sequence], self.identity.longest_prompt
        if longest is not None and len(fed) > longest:
            raise InputError(
                f"The server at {self.client.url} can score {longest:,} tokens, and a prompt with its "
                f"answer has {len(fed):,}. Shorten the prompt, lower generation.max_new_tokens, or give the "
                "server more context."
            )
        body = self._body(CompletionRequest(fed, 0, top_k)) | {"logprob_start_len": len(prompt) - 1}
        body["token_ids_logprob_rows"] = [ids or [own] for own, ids in zip(sequence, wanted, strict=True)]
        meta = self._generate(body)
        chosen = meta.input_token_ids_logprobs or [None] * (1 + len(sequence))  # older ones ignore the rows
        lists = (meta.input_token_logprobs, meta.input_top_logprobs, chosen)
        if any(len(each) != 1 + len(sequence) for each in lists):
            raise self.client.fault(f"did not give logprobs for each of a sequence's {len(sequence)} tokens")
        return [
            {token: meta.input_token_logprobs[at][0]} | _row(chosen[at]) | _row(meta.input_top_logprobs[at])
            for at, token in enumerate(sequence, 1)
        ]

    def tokenize(self, text: str, special: bool) -> list[int] | None:
        return self._tokenized({"prompt": text, "add_special_tokens": special})

    def chat_tokens(self, request: Body) -> list[int] | None:
        """Omits `add_generation_prompt`, which makes SGLang render otherwise than for a user's chat."""
        return self._tokenized(
            request | {"add_generation_prompt": None} if request.get("add_generation_prompt") else request
        )

    def _about(self, name: str) -> dict[str, Any]:
        told = (self.client.offered(path, dict[str, Any]) for path in (f"/{name}", f"/get_{name}"))
        return next(filter(None, told), {})

    def _body(self, request: CompletionRequest) -> Body:
        sampling = {"temperature": 0, "max_new_tokens": request.count, "ignore_eos": request.past_end}
        return {
            "input_ids": list(request.prompt),
            "sampling_params": sampling | (PENALTIES if request.neutral else {}),
            "return_logprob": request.top_k > 0,
            "top_logprobs_num": request.top_k,
            "extra_key": request.salt,
            **({"lora_path": self.card.id} if self.card.parent else {}),
        }

    def _generate(self, body: Body) -> _Meta:
        meta = self.client.ask(PATH, _Reply, body).meta_info
        if meta.finish_reason not in (_Finish("stop"), _Finish("length")):
            reason = self.client.quote(meta.finish_reason.type if meta.finish_reason else "no reason given")
            raise self.client.fault(f"gave up on a request ({reason})")
        return meta


def _row(items: list[_Item] | None) -> Row:
    return {token: logprob for logprob, token, _ in items or ()}
