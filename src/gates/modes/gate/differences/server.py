"""How a server's model, tokenizer, chat template, end tokens and context differ from what is expected."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta

from transformers import PreTrainedTokenizerBase

from gates.chat.text import contrast
from gates.checkpoint import Model
from gates.common.errors import InputError
from gates.common.text import counted, quoted
from gates.engines.server.remote import Remote
from gates.prompts import Prompt
from gates.prompts.request import Request, text_of
from gates.prompts.template import TEMPLATE_DATE, is_templated, rendered
from gates.results.artifact import ArtifactDifference
from gates.sides.job import model_text
from gates.sides.probes import CONVERSATIONS
from gates.sides.same_ids import TokenizerIds, id_differences

MAX_PROMPTS = 64
"""Of the run's own, evenly spread."""
_SIZE = re.compile(r"(?<![\d.])(\d+(?:[._]\d+)?)([mb])(?![a-z\d])")

Differences = Iterator[ArtifactDifference]


def server_differences(model: Model, prompts: Sequence[Prompt], servers: Mapping[str, Remote]) -> Differences:
    """Once the servers have generated. `servers` holds the sides that are servers, by name.

    Each is held against the model's own files. But between two servers, the baseline's is the reference for
    the chat template and for the context.
    """
    requests = [prompt.request for prompt in prompts[:: math.ceil(len(prompts) / MAX_PROMPTS)]]
    found = {side: list(_id_differences(model, requests, side, each)) for side, each in servers.items()}
    # Each is asked even where nothing is compared, so that its recording holds the answers.
    chats = {side: _chats(each, [*requests, *CONVERSATIONS]) for side, each in servers.items()}
    baseline = servers.get("baseline")
    compared = baseline is not None and len(servers) > 1 and all(chats.values())
    for side, server in servers.items():
        whose = f"The {side}'s server"
        yield from _other_model(model, whose, server)
        yield from (each for each in found[side] if not compared or each["name"] != "chat_template")
        # Two servers that both follow the model's template may still print other dates.
        own = all(
            each["name"] != "chat_template" for name in (side, "baseline") for each in found.get(name, ())
        )
        if compared and not (own and _has_template(model)):
            yield from _template_difference(model, whose, chats[side], chats["baseline"])
        yield from _generation_differences(model, whose, server)
        context, before = server.server["context"], baseline.server["context"] if baseline else None
        if context and before and context < before:
            summary = f"{whose} has a context of {context:,} tokens, and the baseline's of {before:,}."
            yield {"name": "context", "summary": summary}
        elif context and context < model.context:
            server.notes.append(
                f"{whose} takes {context:,} tokens a request, of the model's {model.context:,}."
            )


def _has_template(model: Model) -> bool:
    return (tokenizer := model.tokenizer()) is not None and bool(tokenizer.chat_template)


def _chats(server: Remote, requests: Sequence[Request]) -> dict[str, list[int] | None]:
    """Each chat's ids, or None where it is refused. Empty for a server that gives no chat's ids."""
    bodies = ((each.where, body) for each in requests if (body := each.chat_request()))
    ids = {where: server.chat_tokens(body) for where, body in bodies if server.can_answer(body)}
    return ids if any(ids.values()) else {}


def _template_difference(
    model: Model, whose: str, chats: Mapping[str, list[int] | None], before: Mapping[str, list[int] | None]
) -> Differences:
    """Compares texts, since another split of the same text is the tokenizer's difference."""
    texts = [
        (where, model_text(model, ids) if ids else None, model_text(model, expected))
        for where, ids in chats.items()
        if (expected := before.get(where)) and ids != expected
    ]
    if differing := [(where, text, expected) for where, text, expected in texts if text != expected]:
        where, text, expected_text = differing[0]
        more = f" and {len(differing) - 1:,} more" if len(differing) > 1 else ""
        how = "it refuses that" if text is None else contrast(text, expected_text)
        summary = f"{whose} has another chat template than the baseline's, on {where}{more}: {how}."
        yield {"name": "chat_template", "summary": summary}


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


@dataclass
class _ServedIds:
    remote: Remote
    tokenizer: PreTrainedTokenizerBase
    templates: bool
    """It can be asked for a chat's ids."""
    unrecorded: int = 0
    """The questions that a recording has no answer to. The model's own ids stand in for those."""

    def text_ids(self, text: str, add_special: bool) -> list[int]:
        if not self.remote.can_answer([text, add_special]):
            self.unrecorded += 1
            return TokenizerIds(self.tokenizer).text_ids(text, add_special)
        if (ids := self.remote.tokenize(text, add_special)) is None:
            raise _NotOffered
        return ids

    def chat_ids(self, request: Request) -> list[int]:
        """Where no template is to be compared, this is the model's text in the server's splitting."""
        tokenizer, body = self.tokenizer, request.chat_request()
        if not is_templated(request, tokenizer) or body is None:
            text = text_of(request.conversation()[0])
            return self.text_ids(text, not (tokenizer.bos_token and text.startswith(tokenizer.bos_token)))
        if not self.templates or not self.remote.can_answer(body):
            self.unrecorded += self.templates
            return self.text_ids(rendered(request, tokenizer), False)
        if (ids := self.remote.chat_tokens(body)) is None:
            raise InputError("it gives no ids")
        return ids


def _id_differences(model: Model, requests: Sequence[Request], side: str, remote: Remote) -> Differences:
    """Against the model's own tokenizer and template."""
    whose, tokenizer, serving = f"The {side}'s server", model.tokenizer(), model.serving()
    if tokenizer is None:
        summary = f"{model.name} has no tokenizer to hold a server's against."
        yield {"name": "unchecked_server_tokenizer", "summary": summary}
        return
    templates = remote.chat_tokens(CONVERSATIONS[0].chat_request() or {}) is not None
    days = [remote.findings.day + timedelta(days) for days in (0, -1, 1)]  # its clock may be in another zone
    served = _ServedIds(remote, tokenizer, templates)
    try:
        found = id_differences(
            tokenizer,
            served,
            requests,
            portable=(remote.server["kind"] == "llama_cpp") != bool(serving and serving.gguf),
            dates=[TEMPLATE_DATE, *days],
        )
    except _NotOffered:
        summary = f"{whose} does not give a text's ids, so its tokenizer and chat template are not checked."
        yield {"name": "unchecked_server_tokenizer", "summary": summary}
        return
    for each in found:
        summary = each["summary"].replace("The candidate", whose, 1).replace("the baseline's", "the model's")
        yield {"name": each["name"], "summary": summary}
    if tokenizer.chat_template and not templates:
        summary = f"{whose} does not give a chat's ids, so its chat template is not checked."
        yield {"name": "unchecked_server_template", "summary": summary}
    if served.unrecorded:
        summary = f"The {side}'s recording lacks the ids of some built-in texts and chats. Record it again."
        yield {"name": "unrecorded_ids", "summary": summary}


def _generation_differences(model: Model, whose: str, remote: Remote) -> Differences:
    found, tokenizer = remote.findings, model.tokenizer()
    extra = found.extra_ends - {tokenizer.eos_token_id if tokenizer else None}  # every server ends at that
    for name, tokens, what in (
        ("added_end_token", extra, "ends at {}, and the model does not"),
        ("lost_end_token", found.missed_ends, "goes on after {}, where the model ends"),
    ):
        if tokens:
            named = ", ".join(
                f"{quoted(model_text(model, [token]))} (id {token})" for token in sorted(tokens)[:5]
            )
            yield {"name": name, "summary": f"{whose} {what.format(named)}."}
    if found.unscored:
        summary = f"{whose} gave no logprobs at {counted(found.unscored, 'step')}, so those were not judged."
        yield {"name": "missing_logprobs", "summary": summary}
    if found.not_greedy:
        steps = counted(found.not_greedy, "step")
        summary = f"{whose} did not choose its likeliest token at {steps}, though it was asked to."
        yield {"name": "sampling", "summary": summary}
