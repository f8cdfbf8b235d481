"""Compares what two checkpoints tell a server: tokenizer, template, end tokens, context and defaults."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence

from transformers import PreTrainedTokenizerBase

from gates.checkpoint import Model
from gates.checkpoint.serving import Serving
from gates.checkpoint.tokenizer import UnknownTokenizer
from gates.prompts import Request
from gates.results.artifact import ArtifactDifference
from gates.sides.job import Job
from gates.sides.same_ids import TokenizerIds, id_differences
from gates.sides.same_text import decoding_differences, hidden_tokens, vanished_tokens

# Each setting, with the value at which it does nothing.
_PENALTIES = {
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "no_repeat_ngram_size": 0,
}
_SAMPLING: dict[str, object] = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}
_SAMPLING |= {"xtc_probability": 0, "mirostat": 0, "sequence": "its server's"}

Tokenizer = PreTrainedTokenizerBase | None


def file_differences(job: Job) -> Iterator[ArtifactDifference]:
    """No weight is read. A baseline without a tokenizer goes by the files of `model=`."""
    candidate = job.candidate.model
    baseline = job.baseline.model if _tokenizer(job.baseline.model) is not None else job.model
    before, after = baseline.serving(), candidate.serving()
    if baseline is candidate or candidate.random:
        return
    if before is None or after is None:
        yield _difference(
            "missing_tokenizer", "A side has no files, so its tokenizer and its end tokens were not compared."
        )
        return
    ours, theirs = _tokenizer(baseline), _tokenizer(candidate)
    requests = [prompt.request for prompt in job.prompts]
    if ours is None:
        if baseline.vocabulary() or candidate.vocabulary():
            yield _uncompared_tokenizer(baseline)
        if before.template != after.template:
            summary = (
                "The candidate's chat template has other text, and there is no tokenizer to try it with."
            )
            yield _difference("chat_template", summary)
    elif theirs is None:
        yield from _without_tokenizer(candidate, after, ours, requests)
    else:
        yield from _ids(ours, theirs, requests, portable=before.gguf != after.gguf)
    if ours is not None:
        hidden = hidden_tokens(before, ours)
        ends = after.declared_ends | _served_ends(after, theirs)  # `_end_tokens` judges those
        yield from vanished_tokens(ours, hidden_tokens(after, theirs) - hidden - ends, after.gguf)
        if theirs is not None:
            written = {token for token in ours.get_vocab().values() if token < candidate.vocab_size} - hidden
            yield from decoding_differences(ours, theirs, sorted(written))
    yield from _end_tokens(before, after, ours, ours if theirs is None else theirs)
    if candidate.context < baseline.context:
        lengths = f"{candidate.context:,} tokens, and the baseline's {baseline.context:,}"
        yield _difference("context", f"The candidate's context is {lengths}.")
    yield from _defaults(before, after)
    if after.truncation not in (None, before.truncation):
        yield _difference(
            "truncation",
            f"The candidate's tokenizer.json truncates at {after.truncation} tokens, so a server that loads "
            'it as it is cuts longer prompts. Set its "truncation" to null.',
        )


def _difference(name: str, summary: str) -> ArtifactDifference:
    return {"name": name, "summary": summary}


def _uncompared_tokenizer(model: Model) -> ArtifactDifference:
    name, cause = "missing_tokenizer", "no tokenizer"
    if model.vocabulary():
        name, cause = "unknown_tokenizer", "a tokenizer or pre-tokenizer that is not known here"
    return _difference(name, f"{model.name} has {cause}, so the two sides' ids were not compared.")


def _tokenizer(model: Model) -> Tokenizer:
    try:
        return model.tokenizer()
    except UnknownTokenizer:
        return None


def _ids(
    ours: PreTrainedTokenizerBase,
    theirs: PreTrainedTokenizerBase,
    requests: Sequence[Request],
    portable: bool,
) -> Iterator[ArtifactDifference]:
    for each in id_differences(ours, TokenizerIds(theirs), requests, portable=portable):
        if each["name"] == "chat_template" and not (ours.chat_template and theirs.chat_template):
            side = "candidate" if ours.chat_template else "baseline"
            each["summary"] = f"The {side} has no chat template. {each['summary']}"
        yield each


def _without_tokenizer(
    candidate: Model, serving: Serving, ours: PreTrainedTokenizerBase, requests: Sequence[Request]
) -> Iterator[ArtifactDifference]:
    """The candidate's template can still be compared, over the baseline's tokenizer."""
    yield _uncompared_tokenizer(candidate)
    if serving.template_unknown:
        if ours.chat_template:
            summary = f"{candidate.name} has no chat template, so its runtime will pick one."
            yield _difference("runtime_template", summary)
    elif candidate.vocabulary() or serving.template:
        borrowed = copy.copy(ours)
        borrowed.chat_template = serving.template
        yield from _ids(ours, borrowed, requests, portable=False)


def _end_tokens(
    before: Serving, after: Serving, ours: Tokenizer, theirs: Tokenizer
) -> Iterator[ArtifactDifference]:
    def name(token: int) -> str:
        return str(ours.convert_ids_to_tokens(token) or "") if ours is not None and token >= 0 else ""

    def listed(tokens: Iterable[int]) -> str:
        return ", ".join(f"{token} {name(token)}".strip() for token in sorted(tokens)) or "none"

    needed, kept = _served_ends(before, ours), _served_ends(after, theirs)
    if before.gguf:  # Of those that llama.cpp takes by name, a folder needs the ones that close a turn.
        needed = {t for t in needed if t in before.declared_ends or name(t) in str(before.template)}
    # vLLM reads one file, and other servers all of them.
    lost = (needed - kept) | (before.declared_ends - kept - after.declared_ends)
    old, new = before.declared_ends | _served_ends(before, ours), after.declared_ends | kept
    # llama.cpp makes a control token of each that it takes by name.
    declared = after.declared_ends if after.gguf else new
    ordinary = {token for token in declared - old if not _is_special(token, ours)}
    values = (
        f"it stops at {listed(kept | ordinary)}, and the baseline at {listed(needed | before.declared_ends)}"
    )
    if after.one_end:  # It must be one of the baseline's, and the one that closes a turn.
        template = str(ours.chat_template if ours is not None else before.template)
        closing = {token for token in lost if name(token) and name(token) in template}
        certain = set() if not kept else closing if kept & old else lost
        if lost - certain:
            yield _difference(
                "unlisted_end_token",
                f"The candidate's file does not list the end token {listed(lost - certain)}. "
                "Whether its runtime stops there was not checked.",
            )
        lost = certain
    if lost:
        yield _difference("lost_end_token", f"The candidate lacks the end token {listed(lost)}: {values}.")
    if ordinary:
        summary = f"The candidate makes an end token of the ordinary {listed(ordinary)}: {values}."
        yield _difference("added_end_token", summary)


def _served_ends(serving: Serving, tokenizer: Tokenizer) -> set[int]:
    own = None if serving.gguf or tokenizer is None else tokenizer.eos_token_id
    return {*serving.served_ends, *([] if own is None else [own])}


def _is_special(token: int, tokenizer: Tokenizer) -> bool:
    added = None if tokenizer is None else tokenizer.added_tokens_decoder.get(token)
    return added is not None and added.special


def _defaults(before: Serving, after: Serving) -> Iterator[ArtifactDifference]:
    """Between formats that different servers run, a setting counts only where a file declares it.

    Converters drop some of a folder's settings, so there the candidate answers for its own alone.
    """
    one_server = (before.gguf, before.server_defaults) == (after.gguf, after.server_defaults)
    declaring = (before, after) if before.gguf else (after,)

    def value(side: Serving, key: str, neutral: object) -> object:
        declared = side.defaults.get(key)
        return side.server_defaults.get(key, neutral) if declared is None else declared

    def changed(settings: Mapping[str, object]) -> str:
        pairs = {
            key: (value(after, key, neutral), value(before, key, neutral))
            for key, neutral in settings.items()
            if one_server or any(side.defaults.get(key) is not None for side in declaring)
        }
        return ", ".join(f"{key}={a} where the baseline has {b}" for key, (a, b) in pairs.items() if a != b)

    if text := changed(_PENALTIES):
        yield _difference("penalties", f"By default, the candidate is served with {text}.")
    if text := changed(_SAMPLING):
        yield _difference("sampling_defaults", f"By default, the candidate is sampled with {text}.")
    limit, usual = after.defaults.get("max_new_tokens"), before.defaults.get("max_new_tokens")
    if isinstance(limit, int) and not (isinstance(usual, int) and usual <= limit):
        summary = f"The candidate caps answers at max_new_tokens={limit}, and the baseline at {usual}."
        yield _difference("max_new_tokens", summary)
