"""Whether an answer's content, reasoning and tool calls are what its tokens spell.

No model's format is built in. The fields must be found in the tokens' text, and what is left over must be
markup: tags, and words of the chat template.
"""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from itertools import zip_longest

from transformers import PreTrainedTokenizerBase

from gates.chat.parsing import CLOSING, OPENING
from gates.chat.records import Fault, Report, Transcript
from gates.common.text import quoted
from gates.engines.server.chat import ChatReply, Exchange
from gates.engines.server.client import Body

TAG = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{2,40}\]|◁/?\w+▷")
UNFINISHED_TAG = re.compile(r"(<[^<>\s]{0,40}|\[/?[A-Z_]{0,40})$")
_REASONING = re.compile("think|thought|reason|analysis|inner", re.I)
_BROKEN = "\ufffd"
_SHOWN = 24
_CALL_KEYS = ("name", "type", "id", "function", "arguments", "parameters")
"""A model may write these around a call's arguments."""


class Speller:
    """Turns an answer's tokens into text, as the model's own tokenizer does."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, end_tokens: Collection[int], template: str
    ) -> None:
        self._tokenizer, self._ends = tokenizer, {*end_tokens, tokenizer.eos_token_id} - {None}
        self.end_texts = tuple(filter(None, (self._decode([each]) for each in self._ends)))
        # A server may print or drop these, as its parsers need. llama.cpp takes any <|name|> for special.
        added = tokenizer.added_tokens_decoder.values()
        optional = {each.content for each in added if each.special or each.content.startswith("<|")}
        self._optional = _any_of({*optional, _BROKEN})
        self._markup = _any_of({*re.findall(r"[A-Za-z]{2,}", template), "json", "```", ":"})

    def spellings(self, exchange: Exchange) -> list[str]:
        """The texts that a healthy server may make of the tokens. Empty where they cannot be known."""
        reply, body = exchange.reply, exchange.body
        if body["messages"][-1]["role"] == "assistant":  # some servers repeat the message that is continued
            return []
        if reply.has_all_tokens:
            tokens = reply.tokens[: -1 if reply.tokens[-1] in self._ends else None]
            texts = [self._decode(tokens)]
            while texts[-1].endswith(_BROKEN):  # an unfinished character may hold back its whole tokens
                texts.append(self._decode(tokens := tokens[:-1]))
        elif reply.raw_text is not None and not (exchange.streamed or body.get("stop")):
            # It lacks the last token of an answer that was cut inside a character.
            cut = reply.finish == "length" and not reply.raw_text.endswith(reply.content[-8:])
            texts = [] if cut else [reply.raw_text]
        else:
            return []
        if not texts or _BROKEN in texts[-1]:  # decoders disagree on the bytes around an invalid one
            return []
        # Some servers repeat the tag with which the prompt opened the reasoning.
        tail = self._prompt_tail(reply)
        opening = tail[found.start() :] if (found := OPENING.search(tail)) and self.reasons(reply) else ""
        return [start + text for start in dict.fromkeys(["", opening]) for text in texts]

    def reasons(self, reply: ChatReply) -> bool:
        """Whether the prompt ends inside the reasoning."""
        tail = self._prompt_tail(reply)
        return bool(_REASONING.search(tail)) and not CLOSING.search(tail)

    def splits_characters(self, reply: ChatReply) -> bool:
        """Whether some character of the answer took several tokens."""
        return not reply.has_all_tokens or any(_BROKEN in self._decode([each]) for each in reply.tokens)

    def bare(self, text: str) -> str:
        return self._optional.sub("", text)

    def is_markup(self, text: str) -> bool:
        return not self._markup.sub("", UNFINISHED_TAG.sub("", TAG.sub("", text))).strip()

    def _prompt_tail(self, reply: ChatReply) -> str:
        return self._decode(reply.prompt[-5:])

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))


def judge_text(
    server: Transcript, baseline: Transcript | None, own: Mapping[int, Body], speller: Speller, report: Report
) -> None:
    answers = server.answered()
    report.add_faults((each, text_fault(each, speller)) for each in answers)
    if not any(each.reply.finish == "stop" for each in server.answered("stop")):
        report.not_exercised.append("stop strings")

    ours, theirs = (
        {each.reply.reasoning_field for each in side.answered()} - {None} if side else set()
        for side in (server, baseline)
    )
    if ours and theirs and ours != theirs:
        example = next(each for each in answers if each.reply.reasoning)
        what = f"gives its reasoning as `{ours.pop()}`, and the baseline's as `{theirs.pop()}`"
        report.differs("reasoning_field", what, example)
    messages = (message for request in own.values() for message in request["messages"])
    logged = any(each.get("reasoning") or each.get("reasoning_content") for each in messages)

    def leak(exchange: Exchange) -> Fault | None:
        reply, before = exchange.reply, baseline.answer_to(exchange) if baseline else None
        reasons = speller.reasons(reply) or OPENING.match(reply.content.lstrip())
        if reply.reasoning:
            return None
        # The tokens tell an empty reasoning, which a parser has removed, from one that never ended.
        spelled = speller.spellings(exchange)
        thought, *rest = CLOSING.split(spelled[0] if spelled else reply.content)
        thought = speller.bare(TAG.sub("", thought)).strip()
        if (
            not (rest or (reasons and spelled))
            or not thought
            or thought[:_SHOWN] not in TAG.sub("", reply.content)
        ):
            return None
        if before and before.reply.reasoning:
            why = "unlike the baseline's"
        elif reasons and rest and ours:
            why = "though it parses other answers"
        elif reasons and logged and not (ours or baseline):
            why = "though the run's requests hold it apart"
        else:
            return None
        return Fault("reasoning_parser", f"leaves the reasoning in the content, {why}", _start(reply.content))

    report.add_faults((each, leak(each)) for each in answers)


def text_fault(exchange: Exchange, speller: Speller) -> Fault | None:
    reply, stops = exchange.reply, exchange.body.get("stop") or []
    for text in (reply.content, reply.reasoning):
        if reply.finish != "length" and text.rstrip().endswith(speller.end_texts):
            end = next(each for each in speller.end_texts if text.rstrip().endswith(each))
            return Fault("added_text", f"prints the end token `{end}` in its answers")
        if any(stop in text for stop in stops):
            return Fault("stop_strings", "leaves a stop string in its answer")
    spellings = speller.spellings(exchange)
    # Where stop strings overlap, servers differ in which one counts. One may span a token that is dropped.
    forms = [form for text in spellings for form in (text, speller.bare(text))]
    stopped = [form.partition(stop)[0] for form in forms for stop in stops if stop in form]
    faults = [_fault(exchange, text, speller) for text in (*stopped, *spellings)]
    if faults and all(faults):
        return faults[0]
    if reply.finish == "length" and any(forms and all(stop in form for form in forms) for stop in stops):
        return Fault("stop_strings", "goes on generating after a stop string")
    return None


def _fault(exchange: Exchange, spelled: str, speller: Speller) -> Fault | None:
    reply, body = exchange.reply, exchange.body
    if reply.calls or (reply.finish == "length" and (body.get("tools") or body.get("response_format"))):
        return _call_fault(exchange, spelled, speller)

    def tidy(text: str) -> str:
        """Where the reasoning was parsed, its tags are judged apart."""
        return speller.bare(CLOSING.sub("", OPENING.sub("", text)) if reply.reasoning else text).strip()

    text, reasoning, content = map(tidy, (spelled, reply.reasoning, reply.content))
    before, _, rest = text.partition(reasoning) if reasoning else ("", "", text)
    between, _, after = rest.rpartition(content) if content else (rest, "", "")
    if reasoning not in text or content not in rest:
        return _mismatch(text, reasoning + content)
    parsed = reply.reasoning or TAG.search(spelled) or body.get("response_format")
    for gap in (before, between, UNFINISHED_TAG.sub("", after) if reply.finish == "length" else after):
        if gap.strip() and not (parsed and speller.is_markup(gap)):
            return Fault("lost_text", "leaves out text that its tokens spell", _start(gap))
    return _misplaced(reply, spelled, tidy, speller) if reasoning else None


def _misplaced(reply: ChatReply, spelled: str, tidy: Callable[[str], str], speller: Speller) -> Fault | None:
    """For an answer with reasoning."""
    parts, reasoning, content = CLOSING.split(spelled), tidy(reply.reasoning), tidy(reply.content)
    if len(parts) == 1:
        opened = speller.reasons(reply) or not spelled.lstrip().startswith(reasoning)
        wrong = bool(reply.prompt) and not opened
    else:
        printed = len(CLOSING.findall(reply.reasoning + reply.content)) == len(parts) - 1
        printed |= bool(OPENING.search(reply.content)) and not OPENING.search("".join(parts[1:]))
        wrong = (
            printed or reasoning not in tidy("".join(parts[:-1])) or content not in tidy("".join(parts[1:]))
        )
    detail = f"the reasoning is {_start(reply.reasoning)}, and the content {_start(reply.content)}"
    return Fault("reasoning_parser", "puts text in the wrong field", detail) if wrong else None


def _call_fault(exchange: Exchange, spelled: str, speller: Speller) -> Fault | None:
    """A parser rewrites a call as JSON, and may drop the text after it, so only words are compared."""
    reply, body = exchange.reply, exchange.body
    given = [speller.bare(reply.content), speller.bare(reply.reasoning)]
    if reply.finish != "length":
        given += [leaf for call in reply.calls for leaf in _leaves(call.arguments)]
        # A call by name may be generated without that name.
        given += [] if isinstance(body.get("tool_choice"), dict) else [call.name for call in reply.calls]
    text = speller.bare(spelled)
    unescaped = re.sub(r"\\u([0-9a-fA-F]{4})", lambda found: chr(int(found[1], 16)), text)
    for word in re.findall(r"\w+", " ".join(given)):
        if word not in text and word not in unescaped:
            return Fault("added_text", "gives text that its tokens do not spell", quoted(word))
    if reply.finish == "length" or body.get("parallel_tool_calls") is False:
        return None
    arrived = " ".join(
        [reply.content, reply.reasoning, *(f"{call.name} {call.arguments}" for call in reply.calls)]
    )
    for function in (tool.get("function", {}) for tool in body.get("tools") or ()):
        name = str(function.get("name"))
        if len(re.findall(rf'(?:"name":\s*"|=){re.escape(name)}[">]', text)) > arrived.count(name):
            return Fault("lost_text", "leaves out a tool call that its tokens spell", quoted(name))
        for key in (function.get("parameters") or {}).get("properties") or ():
            written = re.search(rf'"{re.escape(key)}":|={re.escape(key)}>', text)
            if written and key not in arrived + " ".join(given) and key not in _CALL_KEYS:
                return Fault("lost_text", "leaves out an argument that its tokens spell", quoted(key))
    return None


def _leaves(arguments: str) -> Iterator[str]:
    """The keys, strings and whole numbers of a call's arguments. Other values have several spellings."""
    pending = []
    with suppress(ValueError, RecursionError):
        pending.append(json.loads(arguments))
    while pending:
        value = pending.pop()
        if isinstance(value, dict | list):
            pending += [*value, *(value.values() if isinstance(value, dict) else ())]
        elif type(value) in (str, int):
            yield str(value)


def _mismatch(spelled: str, given: str) -> Fault:
    rest = iter(spelled)
    if all(character in rest for character in given):
        return Fault("lost_text", "leaves out text that its tokens spell", contrast(given, spelled))
    return Fault("added_text", "gives text that its tokens do not spell", contrast(given, spelled))


def contrast(given: str, expected: str) -> str:
    """Both texts, from where they part."""
    start = next((at for at, (a, b) in enumerate(zip_longest(given, expected)) if a != b), 0)
    return f"from character {start} it gives {_start(given[start:])}, not {_start(expected[start:])}"


def _start(text: str) -> str:
    return quoted(text[:_SHOWN])


def _any_of(texts: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(filter(None, texts), key=len, reverse=True))))
