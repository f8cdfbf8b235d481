"""What a server does to a user's request otherwise than the model's own files say."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta

from transformers import PreTrainedTokenizerBase

from gates.checkpoint import Model
from gates.common.errors import InputError
from gates.common.text import counted, quoted
from gates.engines.server.live import LiveServer
from gates.engines.server.remote import Remote
from gates.prompts import Prompt
from gates.prompts.request import Request, text_of
from gates.prompts.template import TEMPLATE_DATE, is_templated, rendered
from gates.results.artifact import UNCHECKED, ArtifactDifference
from gates.sides.job import model_text
from gates.sides.probes import CONVERSATIONS
from gates.sides.same_ids import id_differences

MAX_PROMPTS = 64
"""Of the run's own, evenly spread."""
_SIZE = re.compile(r"(?<![\d.])(\d+(?:[._]\d+)?)([mb])(?![a-z\d])")

Differences = Iterator[ArtifactDifference]


def server_differences(
    model: Model,
    prompts: Sequence[Prompt],
    side: str,
    remote: Remote,
    baseline: Remote | None,
    strictly: bool,
) -> list[ArtifactDifference]:
    """Once the server has generated. `baseline` is the other side, where that is a server too."""
    whose = f"The {side}'s server"
    if isinstance(remote, LiveServer) and remote.findings.penalties is None:
        remote.try_defaults([prompts[0].tokens])
    found = [
        *_other_model(model, whose, remote),
        *_text_differences(model, prompts, whose, remote),
        *_generation_differences(model, whose, remote),
        *_penalties(model, whose, remote, baseline, strictly),
    ]
    context, before = remote.server["context"], baseline.server["context"] if baseline else None
    if context and before and context < before:
        summary = f"{whose} has a context of {context:,} tokens, and the baseline's of {before:,}."
        found.append({"name": "context", "summary": summary})
    elif context and context < model.context:
        remote.notes.append(f"{whose} takes {context:,} tokens a request, of the model's {model.context:,}.")
    return found


def _other_model(model: Model, whose: str, remote: Remote) -> Differences:
    """Models of one family share a tokenizer, and most servers tell no more of a model than its name."""
    served = remote.server["source"] or remote.server["model"]
    ours, theirs = _sizes(model.name), _sizes(served)
    if ours and theirs and not any(0.8 < mine / other < 1.25 for mine in ours for other in theirs):
        yield {"name": "model", "summary": f"{whose} serves another model, {served}, not {model.name}."}


def _sizes(name: str) -> list[float]:
    """The counts of parameters that a name states, such as `8B`, in millions."""
    last = re.sub(r"[0-9a-f]{12,}", "", name.rstrip("/").rpartition("/")[2].lower())
    sizes = (float(n.replace("_", ".")) * (1000 if unit == "b" else 1) for n, unit in _SIZE.findall(last))
    return [size for size in sizes if size > 1]  # "1M" is a context


class _NotOffered(Exception):
    """The server has no tokenizer to ask."""


@dataclass(frozen=True)
class _ServedIds:
    remote: Remote
    tokenizer: PreTrainedTokenizerBase
    templates: bool
    """It can be asked for a chat's ids."""

    def text_ids(self, text: str, add_special: bool) -> list[int]:
        if (ids := self.remote.tokenize(text, add_special)) is None:
            raise _NotOffered
        return ids

    def chat_ids(self, entry: Request) -> list[int]:
        """Where no template is to be compared, it agrees with the model's text in the server's splitting."""
        tokenizer, request = self.tokenizer, entry.chat_request()
        if not is_templated(entry, tokenizer) or request is None:
            text = text_of(entry.conversation()[0])
            return self.text_ids(text, not (tokenizer.bos_token and text.startswith(tokenizer.bos_token)))
        if not self.templates:
            return self.text_ids(rendered(entry, tokenizer), False)
        if (ids := self.remote.chat_tokens(request)) is None:
            raise InputError("it gives no ids")
        return ids


def _text_differences(model: Model, prompts: Sequence[Prompt], whose: str, remote: Remote) -> Differences:
    tokenizer, serving = model.tokenizer(), model.serving()
    if tokenizer is None:
        yield {"name": UNCHECKED, "summary": f"{model.name} has no tokenizer to hold a server's against."}
        return
    templates = remote.chat_tokens(CONVERSATIONS[0].chat_request() or {}) is not None
    days = [remote.findings.day + timedelta(days) for days in (0, -1, 1)]  # its clock may be in another zone
    try:
        found = id_differences(
            tokenizer,
            _ServedIds(remote, tokenizer, templates),
            [prompt.entry for prompt in prompts[:: math.ceil(len(prompts) / MAX_PROMPTS)]],
            portable=(remote.server["kind"] == "llama_cpp") != bool(serving and serving.gguf),
            dates=[TEMPLATE_DATE, *days],
        )
    except _NotOffered:
        summary = f"{whose} does not give a text's ids, so its tokenizer and chat template are not checked."
        yield {"name": UNCHECKED, "summary": summary}
        return
    for each in found:
        summary = each["summary"].replace("The candidate", whose, 1).replace("the baseline's", "the model's")
        yield {"name": each["name"], "summary": summary}
    if tokenizer.chat_template and not templates:
        summary = f"{whose} does not give a chat's ids, so its chat template is not checked."
        yield {"name": UNCHECKED, "summary": summary}


def _generation_differences(model: Model, whose: str, remote: Remote) -> Differences:
    found, tokenizer = remote.findings, model.tokenizer()
    extra = found.extra_ends - {tokenizer.eos_token_id if tokenizer else None}  # every server ends at that
    for name, tokens, what in (
        ("added_end_token", extra, "ends at {}, and the model does not"),
        ("lost_end_token", found.missed_ends, "goes on after {}, where the model ends"),
    ):
        if tokens:
            named = ", ".join(
                f"{quoted(model_text(model, [token]))} ({token})" for token in sorted(tokens)[:5]
            )
            yield {"name": name, "summary": f"{whose} {what.format(named)}."}
    if found.not_greedy:
        steps = counted(found.not_greedy, "step")
        summary = f"{whose} did not choose its likeliest token at {steps}, though it was asked to."
        yield {"name": "sampling", "summary": summary}


def _penalties(
    model: Model, whose: str, remote: Remote, baseline: Remote | None, strictly: bool
) -> Differences:
    """A warning, which stops a release. Those that users would meet on the baseline too are a note."""
    told = remote.findings.penalties
    if not (told or remote.findings.penalized):
        return
    serving = model.serving()
    own = serving.defaults if serving else {}
    if told:
        expected = (baseline.findings.penalties if baseline else None) or own
        shared = all(
            value in (expected.get(name), expected.get(name.replace("repeat_", "repetition_")))
            for name, value in told.items()
        )
    else:
        shared = baseline.findings.penalized if baseline else own.get("repetition_penalty") not in (None, 1)
    listed = ", ".join(f"{name}={value}" for name, value in (told or {}).items()) or "a penalty"
    summary = (
        f"{whose} applies {listed} by default. The gate's requests switch that off, and a user's may not."
    )
    if shared:
        remote.notes.append(summary)
    else:
        yield {"name": "penalties" if strictly else UNCHECKED, "summary": summary}
