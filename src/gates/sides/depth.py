"""Chooses the depth of the long prompts in the deep suite, from what the sides can run."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from gates.checkpoint import Model
from gates.common.errors import InputError
from gates.prompts import Prompt, encode_prompts
from gates.prompts.encode import unencoded_prompts
from gates.prompts.tasks import only_tasks
from gates.settings.run import Settings
from gates.sides.side import Side
from gates.sides.tokens_file import stored_prompts

DEEPEST, DEEPEST_ON_CPU = 8192, 2048


class Depth(NamedTuple):
    tokens: int
    """The most that a long prompt has with its answer. 0 leaves the long prompts out."""
    cause: str = ""
    """Why it is no more, as the end of a sentence."""


def prompts_for(settings: Settings, model: Model, sides: Sequence[Side]) -> list[Prompt]:
    """The run's prompts. A note says why the long ones are shorter than usual, where they are."""
    new_tokens = settings.generation.max_new_tokens
    # In a trace too, so that it numbers the prompts as the gate did.
    if settings.by_answers or (settings.gate.rule.by_answers and settings.prompts.file):
        return _tasks(settings, model)
    if not settings.prompts.has_long:
        return encode_prompts(settings.prompts, model, new_tokens)
    depth = choose_depth(settings, sides, any(_on_cpu(side) for side in sides))
    prompts = encode_prompts(replace(settings.prompts, depth=depth.tokens), model, new_tokens)
    if not depth.cause:
        return prompts
    found = f"reach {depth.tokens:,} tokens" if prompts[-1].long else "are left out"
    note = f"The suite's long prompts {found}, {depth.cause}."
    return [replace(prompt, notes=(*prompt.notes, note)) for prompt in prompts]


def _tasks(settings: Settings, model: Model) -> list[Prompt]:
    if settings.policy.scores is not None:
        return []
    if all(map(settings.gives_only_text, settings.sides)):
        return only_tasks(unencoded_prompts(settings.prompts), settings.prompts.file)
    prompts = encode_prompts(settings.prompts, model, settings.generation.max_new_tokens)
    tasks = only_tasks(prompts, settings.prompts.file)
    return prompts if settings.baseline.recording else tasks  # a recording holds for all its prompts or none


def choose_depth(settings: Settings, sides: Sequence[Side], on_cpu: bool) -> Depth:
    """That of a stored side, or else `prompts.depth`, or else the most that every side can run."""
    if stored := next(_stored_depths(settings), None):
        return stored
    contexts = [Depth(side.model.context, f"as that is the context of {side.model.name}") for side in sides]
    if (chosen := settings.prompts.depth) is not None:
        if chosen > (context := min(contexts).tokens):
            raise InputError(f"prompts.depth={chosen} is past the model's context of {context:,}. Lower it.")
        return Depth(chosen)
    on_this_machine = Depth(DEEPEST)
    if on_cpu:
        on_this_machine = Depth(DEEPEST_ON_CPU, "as weights run on a CPU. prompts.depth=N sets another depth")
    depth = min([on_this_machine, *contexts])
    for side in (side for side in sides if side.policy.server.url is not None):
        from gates.engines.server.probe import served_context  # it imports the HTTP client

        if (context := served_context(side.policy.server, depth.tokens)) < depth.tokens:
            depth = Depth(context, f"as the {side.name}'s server takes no more")
    return depth


def _on_cpu(side: Side) -> bool:
    return side.device.type == "cpu" and not side.policy.remote


def _stored_depths(settings: Settings) -> Iterator[Depth]:
    """The depth with which each recording or tokens file of the run was made."""
    files = {}
    if settings.mode == "gate" and (name := settings.gate.baseline_tokens) is not None:
        files[name] = stored_prompts(name)
    for name in filter(None, (side.recording for side in settings.all_sides)):
        from gates.engines.server.recording import recorded_prompts

        files[name] = recorded_prompts(name)
    answer = settings.prompts.answer_room(settings.generation.max_new_tokens)
    for name, (count, longest) in files.items():
        has_long = longest and count > len(settings.prompts.short.texts)
        yield Depth(longest + answer if has_long else 0, f"as in {name}")
