"""A small server on loopback that speaks as vLLM or SGLang does, and can be given faults."""

import json
import random
import threading
from collections.abc import Iterator
from functools import lru_cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import torch
import transformers

from support.stand_in_chat import Chats
from support.tiny import EOS, load_reference


class Refusal(Exception):
    def __init__(self, status, message="refused", headers=None):
        self.status, self.message, self.headers = status, message, headers or {}


class Dropped(Exception):
    """The connection closes with no answer."""


@lru_cache
def model_logits(folder):
    """Tokens -> [tokens, vocab], from transformers in fp32."""
    model, lock = load_reference(folder), threading.Lock()

    @lru_cache(maxsize=4096)
    def logits(tokens):
        with lock, torch.no_grad():
            return model(torch.tensor([tokens])).logits[0]

    return logits


class StandIn(Chats):
    """`before(path, body)` may raise or wait, and `after(path, body, answer)` gives the answer to send."""

    owner = None
    name = "tiny"
    context = 4096
    max_logprobs = 20
    ends = (EOS,)
    key = None
    penalty = 1.0
    """Its default repetition penalty."""
    hidden = ()
    """The paths that it lacks."""
    block = 2
    """The tokens in a block of its prefix cache."""
    cached_logits = None
    """A fault: the logits of a completion that hit the prefix cache."""
    crowded_logits = None
    """A fault: the logits of a completion that runs among at least `crowd` at once."""
    crowd = 8
    patience = 0.3
    """The seconds for which such a completion waits for company."""
    drafts = None
    """With speculation, the tokens that each completion proposes and accepts."""

    def __init__(self, folder, **changes):
        self.logits = model_logits(folder)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.listen(**changes)

    def listen(self, **changes):
        self.before, self.after = lambda path, body: None, lambda path, body, answer: answer
        self.requests = []
        self._prefixes, self._company, self._running, self._crowds = set(), threading.Condition(), 0, 0
        vars(self).update(changes)
        self._http = _Server(("127.0.0.1", 0), _Handler)
        self._http.stand_in = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self._http.shutdown()
        self._http.server_close()

    def answer(self, path, body, headers):
        self.requests.append((path, body, headers))
        self.before(path, body)
        if self.key and path != "/health" and headers.get("Authorization") != self.key:
            raise Refusal(401, f"{headers.get('Authorization')} is not the key")
        route = getattr(self, "at" + path.replace("/", "_"), None)
        if route is None or path in self.hidden:
            raise Refusal(404, "Not Found")
        return self.after(path, body, route(body))

    def at_health(self, body):
        return {}

    def at_v1_models(self, body):
        card = {"id": self.name, "owned_by": self.owner, "root": self.name, "max_model_len": self.context}
        return {"object": "list", "data": [card]}

    def at_tokenize(self, body):
        if "prompt" in body:
            return {
                "tokens": self.tokenizer.encode(body["prompt"], add_special_tokens=body["add_special_tokens"])
            }
        return {"tokens": self.templated(body)}

    def templated(self, body):
        if not self.tokenizer.chat_template:
            raise Refusal(400, "You must provide a chat template")
        text = self.tokenizer.apply_chat_template(
            body["messages"], tools=body.get("tools"), add_generation_prompt=True, tokenize=False
        )
        return self.tokenizer.encode(text, add_special_tokens=False)

    def logprobs(self, tokens):
        return self.logits(tuple(tokens)).log_softmax(1)

    def complete(self, prompt, count, sampling, salt):
        """`decode` through the prefix cache and among the other requests, with the count of cached tokens."""
        prefixes = {(salt, *prompt[:end]) for end in range(self.block, len(prompt), self.block)}
        with self._company:
            cached = self.block * len(prefixes & self._prefixes)
            self._prefixes |= prefixes
            self._running, crowds = self._running + 1, self._crowds
            self._crowds += self._running >= self.crowd
            self._company.notify_all()
            # It answers so fast that requests would seldom overlap, unless each waits a little for company.
            waits = self.crowded_logits and count > 1
            crowded = waits and self._company.wait_for(lambda: self._crowds > crowds, self.patience)
            if waits and not crowded and self._running > 4:  # a crowd is gathering, on a busy machine
                crowded = self._company.wait_for(lambda: self._crowds > crowds, 10 * self.patience)
        faulty = self.crowded_logits if crowded else self.cached_logits if cached else None
        try:
            return *self.decode(prompt, count, sampling | {"logits": faulty}), cached
        finally:
            with self._company:
                self._running -= 1

    def decode(self, prompt, count, sampling):
        """The tokens, each one's raw logprobs, and the reason that they end."""
        assert sampling["temperature"] == 0
        if len(prompt) + count > self.context:
            raise Refusal(400, f"This model's maximum context length is {self.context} tokens.")
        steps = list(self.steps(prompt, count, sampling))
        return [step[0] for step in steps], [step[1] for step in steps], steps[-1][2] if steps else "length"

    def steps(self, prompt, count, sampling, forced=()):
        """Each token with its raw logprobs, and with the last the finish reason."""
        seen, draws = list(prompt), random.Random(sampling.get("seed"))
        penalty = sampling.get("repetition_penalty", self.penalty)
        for step in range(count):
            raw = (sampling.get("logits") or self.logits)(tuple(seen))[-1]
            logits = raw.numpy().astype(float)
            if penalty != 1:
                logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
            for token, bias in sampling.get("logit_bias", {}).items():
                logits[int(token)] += bias
            seen.append(forced[step] if forced else sample(logits, sampling, draws))
            ended = seen[-1] in self.ends and not sampling.get("ignore_eos")
            yield seen[-1], raw.log_softmax(0), "stop" if ended else "length" if step + 1 == count else None
            if ended:
                return


def sample(logits, sampling, draws):
    """In vLLM's order: the temperature, min-p, top-k, then top-p."""
    if sampling["temperature"] == 0:
        return int(logits.argmax())
    order = np.argsort(-logits)
    weights = np.exp((logits[order] - logits.max()) / sampling["temperature"])
    weights[weights < sampling.get("min_p", 0)] = 0
    if sampling.get("top_k", 0) > 0:
        weights[sampling["top_k"] :] = 0
    weights[weights.cumsum() - weights >= sampling.get("top_p", 1) * weights.sum()] = 0
    return int(order[np.searchsorted(weights.cumsum(), draws.random() * weights.sum())])


def _top(row, k):
    best = row.topk(k)
    return dict(zip(best.indices.tolist(), best.values.tolist(), strict=True))


class Vllm(StandIn):
    owner = "vllm"
    scale_out = False
    """Whether it was started with --enable-scale-out."""

    def at_version(self, body):
        return {"version": "0.26.0"}

    def at_metrics(self, body):
        lines = [
            "# TYPE vllm:cache_config_info gauge",
            'vllm:cache_config_info{cache_dtype="fp8",engine="0"} 1.0',
        ]
        completions = sum(path == "/v1/completions" for path, _, _ in self.requests)
        for name, count in zip(("draft", "accepted"), self.drafts or (), strict=False):
            lines.append(
                f'vllm:spec_decode_num_{name}_tokens_total{{engine="0"}} {float(count * completions)}'
            )
        return "\n".join(lines).encode()

    def at_v1_completions_render(self, body):
        if not self.scale_out:
            raise Refusal(403, "Start the server with --enable-scale-out")
        sampling = {"repetition_penalty": self.penalty, **(self.chat_defaults or {})}
        return [{"token_ids": body["prompt"], "sampling_params": sampling}]

    def chat_prompt(self, body):
        if body.get("tools") and body.get("tool_choice") != "none" and not self.tool_parser:
            raise Refusal(400, "tool choice requires --tool-call-parser to be set")
        return self.templated(body)

    def choice_ids(self, steps, body):
        """As in vLLM, the sampled token comes first among the top logprobs, and may push the last one out."""

        def entry(token, logprob):
            return {"token": f"token_id:{token}", "logprob": logprob}

        def listed(token, row, *_):
            top = list(({token: row[token].item()} | _top(row, body["top_logprobs"])).items())
            return entry(*top[0]) | {"top_logprobs": [entry(*each) for each in top[: body["top_logprobs"]]]}

        ids = {"token_ids": [step[0] for step in steps]} if body.get("return_token_ids") else {}
        return ids | {
            "logprobs": {"content": [listed(*step) for step in steps]} if body.get("logprobs") else None
        }

    def answer_ids(self, prompt, steps, body):
        return {"prompt_token_ids": prompt} if body.get("return_token_ids") else {}

    def at_v1_completions(self, body):
        prompt, k = body["prompt"], body["logprobs"]
        if (k or 0) > self.max_logprobs:
            raise Refusal(400, f"Requested sample logprobs of {k}, over max allowed: {self.max_logprobs}")
        tokens, rows, reason, cached = self.complete(prompt, body["max_tokens"], body, body.get("cache_salt"))
        usage = {
            "prompt_tokens": len(prompt),
            "completion_tokens": len(tokens),
            "prompt_tokens_details": {"cached_tokens": cached},
        }
        if body.get("stream"):
            chunks = [{"choices": [{"text": "x", "finish_reason": None}]} for _ in tokens]
            return (*chunks, {"choices": [], "usage": usage})
        tops = [{token: row[token].item()} | _top(row, k) for token, row in zip(tokens, rows, strict=True)]
        logprobs = {
            "tokens": [f"token_id:{token}" for token in tokens],
            "top_logprobs": [{f"token_id:{token}": each for token, each in top.items()} for top in tops],
        }
        choice = {"finish_reason": reason, "logprobs": logprobs, "prompt_logprobs": None}
        if (k := body.get("prompt_logprobs")) is not None:
            scored = zip(prompt[1:], self.logprobs(prompt), strict=False)
            tops = [{token: row[token].item()} | _top(row, k) for token, row in scored]
            choice["prompt_logprobs"] = [None, *({t: {"logprob": p} for t, p in top.items()} for top in tops)]
        return {"choices": [choice], "usage": usage, "system_fingerprint": "vllm-0.26.0-1234"}


class Gateway(Vllm):
    """Only OpenAI's own paths get through."""

    owner = "someone"
    hidden = ("/health", "/version", "/metrics", "/tokenize", "/v1/completions/render")


class Sglang(StandIn):
    """After srt/entrypoints/http_server.py, srt/managers/tokenizer_manager.py and its logprob processor."""

    owner = "sglang"
    reasoning_field = "reasoning_content"
    cache_tokens = 1 << 20
    """The capacity of its cache, which may be less than the context that /v1/models gives."""
    SAMPLING = frozenset(
        ["max_new_tokens", "temperature", "ignore_eos"]
        + [f"{kind}_penalty" for kind in ("repetition", "presence", "frequency")]
    )

    def at_server_info(self, body):
        longest = min(self.context, self.cache_tokens)
        told = {"version": "1.0.1", "kv_cache_dtype": "auto", "tp_size": 1, "admin_api_key": "its own secret"}
        told |= {"speculative_algorithm": "NGRAM" if self.drafts else None}
        return told | {"max_req_len": longest, "max_req_input_len": longest - 6}

    def sampling_of(self, body):
        """`penalty` is that of /generate. A chat has its own, in `chat_defaults`."""
        return {"repetition_penalty": 1} | body

    def chat_prompt(self, body):
        if body.get("stream") and body.get("return_token_ids"):
            raise Refusal(400, "return_token_ids is not supported with streaming")
        if body.get("top_k") == 0:
            raise Refusal(400, "top_k must be -1 (disable) or at least 1")
        return self.templated(body)

    def choice_ids(self, steps, body):
        return {}

    def answer_ids(self, prompt, steps, body):
        ids = {"input_ids": prompt, "output_ids": [[step[0] for step in steps]]}
        return {"sglext": {name: each for name, each in ids.items() if body.get(f"return_{name}_in_sglext")}}

    def at_model_info(self, body):
        preferred = None if self.penalty == 1 else {"repetition_penalty": self.penalty}
        return {"model_path": self.name, "preferred_sampling_params": preferred}

    def at_generate(self, body):
        def items(logprobs):
            return [[logprob, token, None] for token, logprob in logprobs.items()]

        prompt, sampling, k = body["input_ids"], body["sampling_params"], body["top_logprobs_num"]
        if not sampling.keys() <= self.SAMPLING:
            raise Refusal(400, "Unexpected keyword argument")
        count, salt = sampling["max_new_tokens"], body.get("extra_key")
        tokens, rows, reason, cached = self.complete(prompt, count, sampling, salt)
        meta = {"prompt_tokens": len(prompt), "completion_tokens": len(tokens), "cached_tokens": cached}
        meta |= zip(("spec_num_proposed_drafts", "spec_num_correct_drafts"), self.drafts or (), strict=False)
        if body.get("stream"):
            counts = range(1, len(tokens) + 1)
            return tuple(
                {"meta_info": meta | {"completion_tokens": n, "finish_reason": None}} for n in counts
            )
        meta |= {
            "finish_reason": {"type": reason},
            "output_token_logprobs": [[row[t].item(), t, None] for t, row in zip(tokens, rows, strict=True)],
            "output_top_logprobs": [items(_top(row, k)) for row in rows],
        }
        if (start := body.get("logprob_start_len", -1)) >= 0:
            scored, chosen = self.logprobs(prompt)[start:-1], body["token_ids_logprob_rows"]
            if tokens or len(chosen) != len(prompt) - start - 1:
                raise Refusal(400, "token_ids_logprob_rows does not fit")
            own = [[row[t].item(), t, None] for t, row in zip(prompt[start + 1 :], scored, strict=True)]
            picked = [items({t: row[t].item() for t in ids}) for ids, row in zip(chosen, scored, strict=True)]
            meta["input_token_logprobs"] = [[None, prompt[start], None], *own]
            meta["input_top_logprobs"] = [None, *(items(_top(row, k)) for row in scored)]
            meta["input_token_ids_logprobs"] = [None, *picked]
        return {"text": "", "output_ids": tokens, "meta_info": meta}


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        """A client that has given up is no news."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, headers = 200, {}
        try:
            answer = self.server.stand_in.answer(self.path, json.loads(sent or "null"), self.headers)
        except Refusal as refusal:
            status, headers, answer = refusal.status, refusal.headers, {"error": {"message": refusal.message}}
        except Dropped:
            return
        if isinstance(answer, Iterator):  # made as it is sent, so that the client can hang up
            self.send_response(status)
            self.end_headers()
            for event in answer:
                self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())
            return
        if isinstance(answer, tuple):
            answer = "".join(f"data: {each}\n\n" for each in (*map(json.dumps, answer), "[DONE]")).encode()
        content = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_GET

    def log_message(self, *arguments):
        pass
