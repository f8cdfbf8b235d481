"""Families that depart from the plain decoder get no wrong diagnosis."""

import shutil
from dataclasses import replace
from functools import cache

import pytest
import torch
from support.driving import random_tokens
from support.tiny import open_path, write_variant
from support.tiny_quantized import edit_tensors

import gates
from gates.engines.native.engine import NativeEngine
from gates.engines.native.weights import WeightStore
from gates.modes.trace.sides import side_of_engine
from gates.settings.policy import Policy

TOKENS, PREFILLED = random_tokens(13), 12
ALONE = {"isolate": True, "keep_going": True}
LAYER = 2
"""Gemma's has full attention, with larger heads and no v_proj."""


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    """Name -> its folder, and its healthy side."""

    @cache
    def written(name):
        folder = write_variant(tmp_path_factory.mktemp(name), name)
        return folder, gates.engine_side(folder, device="cpu")

    return written


def traced(reference, candidate, **options):
    return gates.align(reference, candidate, TOKENS, position=PREFILLED, **options)


def running(folder, change):
    """A side that runs by `change(spec)`."""
    model = open_path(folder)
    model.spec = change(model.spec)
    return side_of_engine(NativeEngine(WeightStore(model, torch.device("cpu")), Policy()), "faulty", model)


def attention(**changes):
    def change(spec):
        layers = list(spec.attention)
        layers[LAYER] = replace(layers[LAYER], **{key: new(layers[LAYER]) for key, new in changes.items()})
        return replace(spec, attention=tuple(layers))

    return change


def model_with(**changes):
    return lambda spec: replace(spec, **changes)


SCALE = attention(scale=lambda own: 2 * own.scale)
BASE = attention(rope=lambda own: replace(own.rope, frequencies=tuple(f**1.5 for f in own.rope.frequencies)))
NO_GAIN = attention(rope=lambda own: replace(own.rope, gain=1.0))

# family, fault, op, layer, cause, words of its sentence
FAULTS = [
    ("gemma4_moe", SCALE, "attention", LAYER, "attention_scale", "scaled by 2"),
    ("granitemoe", SCALE, "attention", LAYER, "attention_scale", "scaled by 2"),
    ("gemma4_moe", BASE, "rope", LAYER, "rope_base", "its base"),
    ("phi3_longrope", BASE, "rope", LAYER, "rope_base", "its base"),
    ("phi3_longrope", NO_GAIN, "rope", LAYER, "scale", "rotated part"),
    ("gemma4_moe", model_with(value_norm=False), "attention", 0, "norm_weight", "values"),
    ("gemma4_moe", model_with(activation="silu"), "down", 0, "weights", "the activation"),
    (
        "gemma4_moe",
        model_with(logit_cap=None),
        "logits",
        None,
        "soft_cap",
        "reference alone caps its logits softly, at 5",
    ),
    (
        "granitemoe",
        model_with(update_scale=1.0),
        "mlp_norm",
        0,
        "unknown",
        "the factor on attention's output",
    ),
    ("granitemoe", model_with(logit_scale=1.0), "logits", None, "scale", "scaled by"),
    ("granitemoe", model_with(embedding_scale=1.0), "embedding", None, "scale", "scaled by 0.1667"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "change", "op", "layer", "kind", "words"), FAULTS)
def test_a_fault_is_placed_and_named(family, name, change, op, layer, kind, words):
    folder, healthy = family(name)
    (cause,) = traced(healthy, running(folder, change))["causes"]
    assert (cause["op"], cause["layer"], cause["kind"]) == (op, layer, kind)
    assert words in cause["sentence"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma4_moe", "granitemoe", "phi3_longrope"])
def test_a_healthy_engine_has_every_breakpoint_and_no_fault(family, name):
    folder, ours = family(name)
    sides = gates.engine_side(folder, engine="transformers", device="cpu"), ours
    alone, free = traced(*sides, **ALONE), traced(*sides)
    assert alone["aligned"]
    assert not any("Not compared" in note for note in alone["notes"])
    assert {cause["kind"] for cause in alone["causes"] + free["causes"]} <= {"noise", "routing_tie"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tensor", "op", "words"),
    [
        ("post_attention_layernorm.weight", "mlp_norm", "the norm after attention"),
        ("post_feedforward_layernorm_2.weight", "layer_output", "what norms the MLP's output"),
        ("router.scale", "router", "the router's own norm"),
        ("router.per_expert_scale", "experts", "routing weights differ"),
    ],
)
def test_a_step_without_a_breakpoint_is_named_once(family, tmp_path, tensor, op, words):
    original, healthy = family("gemma4_moe")
    folder = shutil.copytree(original, tmp_path / "copy")
    edit_tensors(folder, {f"model.layers.1.{tensor}": lambda weight: weight.flip(0)})
    (cause,) = traced(healthy, gates.engine_side(folder, device="cpu"), **ALONE)["causes"]
    assert (cause["op"], cause["layer"]) == (op, 1)
    assert words in cause["sentence"]
