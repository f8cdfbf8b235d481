"""Exports of tiny checkpoints."""

from dataclasses import replace

import pytest
import torch
import transformers

from gates.common.errors import InputError
from gates.launch.modes import run
from gates.sides.side import Side
from support.driving import forced_logits, open_engine, random_tokens, same_bits
from support.planted import settings_for

TOKENS = random_tokens(9)

# A random model's logits lie close together, so no limit binds.
ANY_QUALITY = {
    "gate__name": "quality",
    "gate__quality__min_top1_agreement": 0.0,
    "gate__quality__min_top10_overlap": 0.0,
    "gate__quality__max_relative_l2": None,
    "gate__quality__max_abs_error": None,
    "gate__quality__max_mean_kl": 1000.0,
    "generation__batch_size": 2,
    "generation__max_new_tokens": 3,
    "generation__stop_at_eos": False,
    "prompts__texts": ["Name a river."],
}


def export(model, path, policy, arguments=(), **overrides):
    settings = settings_for(model, **ANY_QUALITY | {"export__path": str(path), "policy": policy} | overrides)
    return run(settings, path.parent, arguments)


def overridden(policy, overrides):
    policy = replace(policy, weights=replace(policy.weights), layers=dict(policy.layers))
    for override in overrides.split():
        key, value = override.split("=")
        match key.split(".")[1:]:
            case ["layers", layer, role]:
                policy.layers[int(layer)] = policy.layers.get(int(layer), {}) | {role: value}
            case ["weights", role]:
                setattr(policy.weights, role, value)
            case [name]:
                setattr(policy, name, value)
    return policy


def refusal(model, path, policy, **overrides):
    """Its message. No weights may load before it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Side, "load", lambda side: pytest.fail("The run started."))
        with pytest.raises(InputError) as error:
            export(model, path, policy, **overrides)
    return str(error.value)


def starts(model, path, policy):
    """Whether the run comes as far as loading weights."""

    def load(side):
        raise InputError("The run started.")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Side, "load", load)
        with pytest.raises(InputError) as error:
            export(model, path, policy)
    return str(error.value) == "The run started."


def logits(path, policy=None, device="cpu"):
    return forced_logits(open_engine(path, device, policy), [TOKENS], 2)


def assert_same_logits(source, policy, exported, device="cpu"):
    assert same_bits(logits(exported, None, device), logits(source, replace(policy, for_export=True), device))


def transformers_logits(path):
    """Those of `logits`. It must find a place for every tensor, and a tensor for every place."""
    wrapped = "text_config" in (path / "config.json").read_text()
    auto = transformers.AutoModelForImageTextToText if wrapped else transformers.AutoModelForCausalLM
    loaded, report = auto.from_pretrained(path, output_loading_info=True)
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    with torch.no_grad():
        return loaded(torch.tensor([TOKENS])).logits[:, -3:]
