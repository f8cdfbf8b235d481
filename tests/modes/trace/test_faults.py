"""Faults planted in the project's own engine, each to be placed and named from the tensors alone."""

import dataclasses
import itertools
import json
from types import SimpleNamespace

import pytest
import torch
from support.driving import open_engine, random_tokens
from support.tiny import write_variant

import gates
from gates.checkpoint import open_checkpoint
from gates.engines.native import torch_ops
from gates.formats.block_fp8 import BlockFp8
from gates.modes.trace.sides import side_of_engine
from gates.settings.model import ModelSettings
from gates.settings.policy import ROLES, RoleFormats
from gates.settings.side import SideSettings

TOKENS, PREFILLED = random_tokens(15), 12
LAYER = 1


def replace_op(engine, name, faulty):
    """`faulty` takes the op's arguments, and runs in its place in the layer whose cache is among them."""
    sessions, open_session = [], engine.open
    engine.open = lambda *arguments: sessions.append(open_session(*arguments)) or sessions[-1]

    def op(*args):
        wrong = any(argument is sessions[-1].cache.layers[LAYER] for argument in args)
        return (faulty if wrong else getattr(torch_ops, name))(*args)

    engine.prefiller.ops = engine.decoder.ops = SimpleNamespace(**vars(torch_ops) | {name: op})


def matrix(engine, role):
    return getattr(engine.decoder.layers[LAYER], role).pieces[0]


def after(engine, role, change):
    piece = matrix(engine, role)
    multiply, vendor = piece.multiply, piece.vendor
    piece.multiply, piece.vendor = lambda x: change(multiply(x)), lambda *given: change(vendor(*given))


def norm_epsilon(engine):
    def add_norm(residual, update, weight, eps):
        wrong = weight is engine.decoder.layers[LAYER].mlp_norm
        return torch_ops.add_norm(residual, update, weight, 0.5 if wrong else eps)

    engine.prefiller.ops = engine.decoder.ops = SimpleNamespace(**vars(torch_ops) | {"add_norm": add_norm})


def epsilon_of_every_norm(engine):
    engine.prefiller.spec = engine.decoder.spec = dataclasses.replace(engine.spec, norm_eps=1e-2)


def norm_weight_left_out(engine):
    engine.decoder.layers[LAYER].attn_norm.fill_(1)


def attention_scale(engine):
    def attend(rotated, *rest):
        return torch_ops.attend(rotated * 2, *rest)

    replace_op(engine, "attend", attend)


def attention_window(engine):
    replace_op(
        engine,
        "attend",
        lambda rotated, batch, cache, _, scale: torch_ops.attend(rotated, batch, cache, 5, scale),
    )


def rotated_by(engine, angles):
    def rope_store(qkv, rotation, batch, cache):
        turns = angles(torch.arange(64.0)[:, None], torch.tensor(engine.spec.attention[0].rope.frequencies))
        return torch_ops.rope_store(qkv, rotation._replace(cos=turns.cos(), sin=turns.sin()), batch, cache)

    replace_op(engine, "rope_store", rope_store)


def rope_base(engine):
    rotated_by(engine, lambda positions, frequencies: positions * frequencies**1.25)  # 10,000 -> 100,000


def rope_position_in_decode(engine):
    rotated_by(engine, lambda positions, frequencies: (positions + (positions >= PREFILLED)) * frequencies)


def rope_pairing(engine):
    size = engine.spec.attention[0].head_dim
    rotated_width = (engine.spec.heads + engine.spec.attention[0].kv_heads) * size

    def rope_store(qkv, rotation, batch, cache):
        qkv = qkv.clone()
        qkv[:, :rotated_width] = qkv[:, :rotated_width].unflatten(1, (-1, size // 2, 2)).mT.flatten(1)
        return (
            torch_ops.rope_store(qkv, rotation, batch, cache).unflatten(1, (-1, 2, size // 2)).mT.flatten(1)
        )

    replace_op(engine, "rope_store", rope_store)


def cache_slot_off_by_one(engine):
    def rope_store(qkv, rotation, batch, cache):
        if batch.sequences:
            return torch_ops.rope_store(qkv, rotation, batch, cache)
        early = rotation._replace(cos=rotation.cos[1:], sin=rotation.sin[1:])
        for part in (cache.keys, cache.values):
            torch_ops.store(part, batch, torch.zeros(1, part.shape[1] * part.shape[3]))
        return torch_ops.rope_store(qkv, early, batch._replace(positions=batch.positions - 1), cache)

    replace_op(engine, "rope_store", rope_store)


def cache_length_off_by_one(engine):
    def attend(rotated, batch, *rest):
        short = batch if batch.sequences else batch._replace(positions=batch.positions - 1)
        return torch_ops.attend(rotated, short, *rest)

    replace_op(engine, "attend", attend)


def gate_and_up_swapped(engine):
    piece = matrix(engine, "gate_up")
    piece.values = piece.values.roll(len(piece.values) // 2, dims=0)


def keys_and_values_swapped(engine):
    piece, queries = matrix(engine, "qkv"), engine.spec.heads * engine.spec.attention[0].head_dim
    piece.values[queries:] = piece.values[queries:].roll((len(piece.values) - queries) // 2, dims=0)


def block_scales_transposed(engine):
    piece = matrix(engine, "down")
    quantized = BlockFp8.quantize(piece.values)
    piece.values = BlockFp8(quantized.codes, quantized.scales.T.reshape(quantized.scales.shape)).dequantize()


def row_scales_off_by_one(engine):
    piece = matrix(engine, "attn_out")
    scales = piece.values.abs().amax(1, keepdim=True)
    piece.values = piece.values / scales * scales.roll(1, dims=0)


def weights_of_another_layer(engine):
    matrix(engine, "down").values = engine.decoder.layers[0].down.pieces[0].values


def stray_bias(engine):
    piece = matrix(engine, "qkv")
    piece.bias = torch.linspace(-0.5, 0.5, len(piece.values))


def scaled_head(engine):
    engine.decoder.head.pieces[0].values *= 1.25


def nan(engine):
    matrix(engine, "gate_up").values[7, 3] = torch.nan


def overflow(engine):
    after(engine, "down", lambda product: (product * 1e5).half().float() / 1e5)


def last_element(engine):
    def change(product):
        product[-1, -1] += 5
        return product

    after(engine, "attn_out", change)


def last_weight(engine):
    matrix(engine, "down").values[-1, -1] += 2


# fault, op, layer, step, cause, words of its sentence
FAULTS = [
    (norm_epsilon, "mlp_norm", LAYER, 0, "norm_epsilon", "larger by about 0.5"),
    (epsilon_of_every_norm, "attn_norm", 0, 0, "norm_epsilon", "larger by about 0.009"),
    (norm_weight_left_out, "attn_norm", LAYER, 0, "norm_weight", "weight differs"),
    (attention_scale, "attention", LAYER, 0, "attention_scale", "scaled by 2"),
    (attention_window, "attention", LAYER, 0, "attention_window", "the last 5 positions"),
    (rope_base, "rope", LAYER, 0, "rope_base", "its base"),
    (rope_pairing, "rope", LAYER, 0, "rope_pairing", "head of 32"),
    (rope_position_in_decode, "rope", LAYER, 1, "rope_position", "+1.00 rad"),
    (cache_slot_off_by_one, "attention", LAYER, 1, "cache", "cache slot"),
    (cache_length_off_by_one, "attention", LAYER, 1, "cache", "newest is left out"),
    (gate_and_up_swapped, "gate_up", LAYER, 0, "swapped_parts", "gate and up are swapped"),
    (keys_and_values_swapped, "qkv", LAYER, 0, "swapped_parts", "k and v are swapped"),
    (block_scales_transposed, "down", LAYER, 0, "weight_scales", "transposed"),
    (row_scales_off_by_one, "attn_out", LAYER, 0, "weight_scales", "weight's rows"),
    (weights_of_another_layer, "down", LAYER, 0, "weights", "more than bf16 explains"),
    (stray_bias, "qkv", LAYER, 0, "bias", "bias"),
    (scaled_head, "logits", None, 0, "scale", "a scaling error in the head"),
    (nan, "gate_up", LAYER, 0, "not_finite", "position 0, column 7"),
    (overflow, "down", LAYER, 0, "overflow", "inf"),
    (last_element, "attn_out", LAYER, 0, "few_elements", "column 191 of 192"),
    (last_weight, "down", LAYER, 0, "few_elements", "column 191 of 192"),
]


@pytest.fixture(scope="module", params=["gates", "transformers"])
def reference(request, model):
    """Against transformers, every op has rounding noise on top of the fault."""
    return gates.engine_side(model, engine=request.param, device="cpu")


def faulty_side(model, fault, policy=None):
    engine = open_engine(model, "cpu", policy)
    fault(engine)
    return side_of_engine(engine, "faulty", open_checkpoint(ModelSettings(path=str(model))))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "op", "layer", "step", "kind", "words"), FAULTS, ids=[row[0].__name__ for row in FAULTS]
)
def test_a_fault_is_placed_and_named(model, reference, fault, op, layer, step, kind, words):
    trace = gates.align(reference, faulty_side(model, fault), TOKENS, position=PREFILLED)

    assert not trace["aligned"]
    failure, (cause,) = trace["first_failure"], trace["causes"]
    assert (failure["op"], failure["layer"], failure["step"]) == (op, layer, step)
    assert (cause["op"], cause["layer"], cause["kind"]) == (op, layer, kind)
    assert words in cause["sentence"]
    json.dumps(trace, allow_nan=False)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["qwen3", "mistral"])
@pytest.mark.parametrize(
    ("fault", "kind"),
    [(attention_scale, "attention_scale"), (cache_slot_off_by_one, "cache"), (rope_base, "rope_base")],
)
def test_other_head_sizes_and_windows_are_inferred(tmp_path, variant, fault, kind):
    model = write_variant(tmp_path, variant, num_hidden_layers=2)
    reference = gates.engine_side(model, device="cpu")
    trace = gates.align(reference, faulty_side(model, fault), TOKENS, position=PREFILLED)
    assert [(cause["kind"], cause["layer"]) for cause in trace["causes"]] == [(kind, LAYER)]


def test_a_fault_within_the_limit_is_named_where_it_starts(model):
    def slight_rope_base(engine):
        rotated_by(engine, lambda positions, frequencies: positions * frequencies**1.015)

    reference = gates.engine_side(model, device="cpu")
    trace = gates.align(reference, faulty_side(model, slight_rope_base), TOKENS, position=PREFILLED)
    assert all(each["passed"] for each in trace["by_layer"] if each["op"] == "rope")
    assert [(cause["kind"], cause["op"], cause["layer"]) for cause in trace["causes"]] == [
        ("rope_base", "rope", LAYER)
    ]


def test_one_bit_in_a_last_element_is_the_first_difference_but_no_failure(model):
    def change(product):
        product[-1, -1] = product[-1, -1].nextafter(torch.tensor(torch.inf))
        return product

    reference = gates.engine_side(model, device="cpu")
    candidate = faulty_side(model, lambda engine: after(engine, "down", change))
    trace = gates.align(reference, candidate, TOKENS, position=PREFILLED)

    found = trace["first_difference"]
    assert trace["aligned"]
    assert (found["op"], found["layer"], found["position"], found["column"]) == (
        "down",
        LAYER,
        PREFILLED - 1,
        191,
    )
    assert found["differing_elements"] == 1
    assert 0 < found["candidate_value"] - found["reference_value"] < 1e-6
    exact = gates.align(reference, candidate, TOKENS, position=PREFILLED, limits="exact")["first_failure"]
    assert (exact["op"], exact["layer"]) == ("down", LAYER)


def test_isolation_finds_a_fault_behind_quantization_noise(model):
    reference = gates.engine_side(model, device="cpu")
    policy = SideSettings(layers={0: dict.fromkeys(("qkv", "attn_out", "gate_up", "down"), "block_fp8")})
    candidate = faulty_side(model, attention_scale, policy)

    noisy = gates.align(reference, candidate, TOKENS, position=PREFILLED)
    assert (noisy["first_failure"]["layer"], noisy["causes"][0]["kind"]) == (0, "attention_scale")
    assert f"the likely fault is at attention in layer {LAYER}" in noisy["summary"]

    isolated = gates.align(reference, candidate, TOKENS, position=PREFILLED, isolate=True, keep_going=True)
    assert [(each["op"], each["layer"]) for each in isolated["by_layer"] if not each["passed"]] == [
        ("attention", LAYER)
    ]
    assert {each["relative_l2"] for each in isolated["by_layer"] if each["layer"] == 2} == {0}
    assert isolated["causes"][0]["kind"] == "attention_scale"


FP8 = SideSettings(
    weights=RoleFormats(**dict.fromkeys(ROLES, "row_fp8")), activations="fp8_token", kv_cache="fp8"
)
LONGER = random_tokens(24)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"isolate": True}, {"isolate": True, "keep_going": True}])
def test_a_healthy_fp8_candidate_is_aligned_unless_the_user_chose_the_limit(model, options):
    sides = gates.engine_side(model, device="cpu"), faulty_side(model, lambda _: None, FP8)
    assert not gates.align(*sides, LONGER, position=20, max_relative_l2=0.05, **options)["aligned"]
    trace = gates.align(*sides, LONGER, position=20, **options)
    assert (trace["aligned"], trace["first_failure"]) == (True, None)
    assert [cause["kind"] for cause in trace["causes"]] == ["noise"]
    assert trace["compared"] == 5 * len(trace["by_layer"])


def slightly_scaled(engine):
    after(engine, "down", lambda product: 1.06 * product)


BEHIND_FP8 = [
    *(row[:2] for row in FAULTS if row[0].__name__.startswith(("norm", "attention", "rope", "cache"))),
    *((fault, op) for fault, op, *_ in FAULTS if fault in (scaled_head, nan, last_element)),
    (slightly_scaled, "down"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "op"), BEHIND_FP8, ids=[fault.__name__ for fault, _ in BEHIND_FP8])
def test_fp8_noise_excuses_no_fault(model, fault, op):
    candidate = faulty_side(model, fault, dataclasses.replace(FP8, activations="bf16"))
    trace = gates.align(gates.engine_side(model, device="cpu"), candidate, LONGER, position=20)
    assert not trace["aligned"]
    assert next(cause["op"] for cause in trace["causes"] if cause["kind"] != "noise") == op


def test_a_format_that_both_sides_have_excuses_nothing(model):
    def noisy(product):
        return product * (1 + 0.065 * torch.randn(product.shape, generator=torch.Generator().manual_seed(0)))

    policy = SideSettings(weights=RoleFormats(down="row_fp8"))
    healthy = faulty_side(model, lambda _: None, policy)
    trace = gates.align(
        healthy, faulty_side(model, lambda engine: after(engine, "down", noisy), policy), TOKENS
    )
    assert (trace["aligned"], trace["causes"][0]["op"], trace["causes"][0]["kind"]) == (
        False,
        "down",
        "unknown",
    )


def test_a_fault_that_does_not_repeat_is_called_so(model):
    factors = itertools.chain([2.0], itertools.repeat(1.0))
    candidate = faulty_side(
        model, lambda engine: after(engine, "down", lambda product: product * next(factors))
    )
    trace = gates.align(gates.engine_side(model, device="cpu"), candidate, TOKENS)
    assert not trace["aligned"]
    assert [cause["kind"] for cause in trace["causes"]] == ["nondeterminism"]


@pytest.mark.parametrize(("fault", "kind"), [(lambda _: None, "noise"), (attention_scale, "attention_scale")])
def test_an_fp8_cache_is_noise_and_hides_no_fault(model, fault, kind):
    reference = gates.engine_side(model, device="cpu")
    candidate = faulty_side(model, fault, SideSettings(kv_cache="fp8"))
    trace = gates.align(reference, candidate, TOKENS, position=PREFILLED, isolate=True, keep_going=True)
    assert [(cause["op"], cause["kind"]) for cause in trace["causes"]] == [("attention", kind)]


def test_rounded_inputs_are_named_as_the_source_of_noise(model):
    weights = {"weights": {"gate_up": "row_fp8"}, "device": "cpu"}
    sides = gates.engine_side(model, **weights), gates.engine_side(model, activations="nvfp4", **weights)
    (cause,) = gates.align(*sides, TOKENS, position=PREFILLED)["causes"]
    assert (cause["op"], cause["layer"], cause["kind"]) == ("gate_up", 0, "noise")
    assert "nvfp4 inputs" in cause["sentence"]
