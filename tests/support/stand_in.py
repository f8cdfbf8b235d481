"""A small server on loopback that speaks as vLLM 0.26 or SGLang 1.0 does, and can be given faults."""

import json
import threading
from functools import lru_cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
import transformers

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


class StandIn:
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

    def __init__(self, folder, **changes):
        self.logits = model_logits(folder)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.before, self.after = lambda path, body: None, lambda path, body, answer: answer
        self.requests = []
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
        text = self.tokenizer.apply_chat_template(
            body["messages"], add_generation_prompt=True, tokenize=False
        )
        return {"tokens": self.tokenizer.encode(text, add_special_tokens=False)}

    def logprobs(self, tokens):
        return self.logits(tuple(tokens)).log_softmax(1)

    def decode(self, prompt, count, sampling):
        """The tokens, each one's raw logprobs, and the reason that they end."""
        assert sampling["temperature"] == 0
        if len(prompt) + count > self.context:
            raise Refusal(400, f"This model's maximum context length is {self.context} tokens.")
        tokens, rows, penalty = [], [], sampling.get("repetition_penalty", self.penalty)
        while len(tokens) < count:
            seen = [*prompt, *tokens]
            logits = self.logits(tuple(seen))[-1].clone()
            rows.append(logits.log_softmax(0))
            logits[seen] = torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
            tokens.append(int(logits.argmax()))
            if tokens[-1] in self.ends and not sampling.get("ignore_eos"):
                return tokens, rows, "stop"
        return tokens, rows, "length"


def _top(row, k):
    best = row.topk(k)
    return dict(zip(best.indices.tolist(), best.values.tolist(), strict=True))


class Vllm(StandIn):
    owner = "vllm"

    def at_version(self, body):
        return {"version": "0.26.0"}

    def at_metrics(self, body):
        return (
            b'# TYPE vllm:cache_config_info gauge\nvllm:cache_config_info{cache_dtype="fp8",engine="0"} 1.0\n'
        )

    def at_v1_completions_render(self, body):
        return [{"token_ids": body["prompt"], "sampling_params": {"repetition_penalty": self.penalty}}]

    def at_v1_completions(self, body):
        prompt, k = body["prompt"], body["logprobs"]
        if (k or 0) > self.max_logprobs:
            raise Refusal(400, f"Requested sample logprobs of {k}, over max allowed: {self.max_logprobs}")
        tokens, rows, reason = self.decode(prompt, body["max_tokens"], body)
        usage = {
            "prompt_tokens": len(prompt),
            "completion_tokens": len(tokens),
            "prompt_tokens_details": None,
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
    SAMPLING = frozenset(
        ["max_new_tokens", "temperature", "ignore_eos"]
        + [f"{kind}_penalty" for kind in ("repetition", "presence", "frequency")]
    )

    def at_server_info(self, body):
        return {"version": "1.0.1", "kv_cache_dtype": "auto", "tp_size": 1, "admin_api_key": "its own secret"}

    def at_model_info(self, body):
        preferred = None if self.penalty == 1 else {"repetition_penalty": self.penalty}
        return {"model_path": self.name, "preferred_sampling_params": preferred}

    def at_generate(self, body):
        def items(logprobs):
            return [[logprob, token, None] for token, logprob in logprobs.items()]

        prompt, sampling, k = body["input_ids"], body["sampling_params"], body["top_logprobs_num"]
        if not sampling.keys() <= self.SAMPLING:
            raise Refusal(400, "Unexpected keyword argument")
        tokens, rows, reason = self.decode(prompt, sampling["max_new_tokens"], sampling)
        meta = {"prompt_tokens": len(prompt), "completion_tokens": len(tokens), "cached_tokens": 0}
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
