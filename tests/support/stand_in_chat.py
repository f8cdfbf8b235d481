"""The stand-in servers' chat endpoint, and a model for them that reasons, calls tools and writes text."""

import json
import re
from functools import cache

import numpy as np
import torch
import transformers

from support.tiny import EOS, write_checkpoint

CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.S)
TEMPLATE = (
    "{{ bos_token }}{% for tool in tools or [] %}{{ tool.function.name }} in <tool_call>\n{% endfor %}"
    "{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}<|end|>{% endfor %}"
    "<|turn|>assistant\n<think>"
)


def write_talker(folder):
    """A checkpoint whose template opens the reasoning. Serve it with `logits=talking(folder)`."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(write_checkpoint(folder, num_hidden_layers=1))
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


@cache
def talking(folder, noise=0.0, seed=1):
    """Logits that depend on the last token alone: the reasoning `~`, then random ASCII that seldom ends."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    table = 2.5 * torch.randn(301, 301, generator=torch.Generator().manual_seed(0))
    table += noise * torch.randn(301, 301, generator=torch.Generator().manual_seed(seed))
    table[:, [not re.fullmatch("[ -;=-z]+", tokenizer.decode([token])) for token in range(301)]] = -30
    table[:, EOS] = 0
    opening, thought, closing = tokenizer.convert_tokens_to_ids(["<think>", "~", "</think>"])
    table[opening, thought] = table[thought, closing] = 40
    return lambda tokens: table[np.array(tokens)]


def example(schema):
    """A value that fits a simple JSON schema."""
    if "enum" in schema:
        return schema["enum"][0]
    if schema.get("type", "object") == "object":
        return {name: example(each) for name, each in schema.get("properties", {}).items()}
    return {"boolean": True, "integer": 7}.get(schema["type"], "a text")


class Chats:
    """/v1/chat/completions for a `StandIn`. Each attribute is a setting of the server, or a fault."""

    reasoning_field = "reasoning"
    """None for a server with no reasoning parser."""
    tool_parser = True
    enforces_formats = True
    chat_defaults = None
    """The sampling fields of a request that lacks them."""
    default_length = None
    length_cap = None
    processed_logprobs = False

    def sampling_of(self, body):
        """What the sampler really does."""
        return body

    def script(self, body):
        """The whole answer after the reasoning, for a request that the random text would not do for."""
        question = str(body["messages"][-1]["content"])
        if body.get("tools") and body.get("tool_choice") != "none":
            function = body["tools"][-("time" in question)]["function"]
            call = {"name": function["name"], "arguments": example(function.get("parameters", {}))}
            return f"<tool_call>\n{json.dumps(call, separators=(',', ':'))}\n</tool_call>"
        if body.get("response_format") and self.enforces_formats:
            return json.dumps(example(body["response_format"].get("json_schema", {}).get("schema", {})))
        return None if question.isascii() else question[-12:]

    def thinks(self, prompt):
        return self.tokenizer.convert_ids_to_tokens(prompt[-1]) == "<think>"

    def spell(self, tokens, body):
        return self.tokenizer.decode(tokens, skip_special_tokens=True)

    def message(self, text, prompt, body):
        """The text in the fields of an answer. A call that is still open is held back from a stream."""
        fields = {"content": text}
        if self.reasoning_field and self.thinks(prompt):
            fields[self.reasoning_field], _, fields["content"] = text.partition("</think>")
        calls = [json.loads(each) for each in CALL.findall(text)] if self.tool_parser else []
        if calls or (self.tool_parser and body.get("tools") and body.get("stream")):
            fields["content"] = fields["content"].partition("<")[0]
        functions = [{"name": each["name"], "arguments": json.dumps(each["arguments"])} for each in calls]
        return fields | {"tool_calls": [{"index": n, "function": each} for n, each in enumerate(functions)]}

    def chat_steps(self, prompt, body):
        """After each token: that token, its logprobs, the text that may be shown, and the finish reason."""
        room = self.context - len(prompt)
        count = min(body.get("max_tokens") or self.default_length or room, self.length_cap or room, room)
        sampling = self.sampling_of({"temperature": 1, **(self.chat_defaults or {}), **body})
        forced, stops, tokens = [], body.get("stop", []), []
        if (script := self.script(body)) is not None:
            # With no reasoning parser, a grammar applies from the first token.
            reasons = self.thinks(prompt) and (self.reasoning_field or not body.get("response_format"))
            thought = "~</think>" if reasons else ""
            forced = [*self.tokenizer.encode(thought + script, add_special_tokens=False), EOS]
        for token, row, finish in self.steps(prompt, count, sampling, forced):
            tokens.append(token)
            row = (row / (sampling["temperature"] or 1)).log_softmax(0) if self.processed_logprobs else row
            if not (finish or stops or body.get("stream")):
                yield token, row, None, None
                continue
            text = self.spell(tokens, body)
            if found := [text.index(stop) for stop in stops if stop in text]:
                yield token, row, text[: min(found)], "stop"
                return
            if not finish:  # it may still become a stop string, a character or a tag
                text = text[: max(0, len(text) + 1 - max(map(len, stops), default=1))]
                text = re.sub("<[^>]*$", "", text.rstrip("\ufffd"))
            yield token, row, text, finish

    def at_v1_chat_completions(self, body):
        prompt = self.chat_prompt(body)
        steps = self.chat_steps(prompt, body)
        if body.get("stream"):
            return self.chat_events(prompt, steps, body)
        steps = list(steps)
        message = self.message(steps[-1][2], prompt, body)
        choice = {"message": message, "finish_reason": _finish(steps[-1][3], message)}
        answer = {"choices": [choice | self.choice_ids(steps, body)], "usage": _usage(prompt, steps)}
        return answer | self.answer_ids(prompt, steps, body)

    def chat_events(self, prompt, steps, body):
        yield {"choices": [{"delta": {"role": "assistant", "content": ""}, "finish_reason": None}]}
        sent, done = {}, []
        for step in steps:
            done.append(step)
            message = self.message(step[2], prompt, body)
            delta = {name: each[len(sent.get(name, "")) :] for name, each in message.items()}
            choice = {"delta": delta, "finish_reason": _finish(step[3], message)}
            yield {"choices": [choice | self.choice_ids([step], body)]}
            sent = message
        yield {"choices": [], "usage": _usage(prompt, done)} | self.answer_ids(prompt, done, body)


def _finish(reason, message):
    return "tool_calls" if reason == "stop" and message["tool_calls"] else reason


def _usage(prompt, steps):
    return {"prompt_tokens": len(prompt), "completion_tokens": len(steps)}
