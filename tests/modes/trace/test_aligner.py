"""The aligner and the Python API, on clean pairs, users' modules and sides of a few lines."""

import copy
import pickle
import threading

import numpy as np
import pytest
import torch
from support.driving import random_tokens
from support.tiny import load_reference, write_variant

import gates
from gates.engines.native import engine as native
from gates.results.trace import LAYER_OPS, OPS

TOKENS = random_tokens(20)
ROWS = torch.randn(32, 48, generator=torch.Generator().manual_seed(0))
PLACES = [("embedding", None), ("down", 0), ("down", 1), ("logits", None)]
LLAMA = {
    "embedding": "model.embed_tokens",
    "qkv": [f"model.layers.*.self_attn.{part}_proj" for part in "qkv"],
    "down": "model.layers.*.mlp.down_proj",
    "layer_output": "model.layers.*",
    "logits": "lm_head",
}


def scripted(places=PLACES, change=lambda op, layer, rows: rows):
    def forward(tokens, position, tap):
        for op, layer in places:
            tap(op, layer, change(op, layer, ROWS[position : position + len(tokens)].clone()))

    return gates.function_side(forward)


def at(place, change):
    return scripted(change=lambda op, layer, rows: change(rows) if (op, layer) == place else rows)


def place_of(found):
    return found["op"], found["layer"], found["step"]


@pytest.mark.parametrize("variant", ["llama_llama3_rope", "qwen2", "qwen3", "mistral"])
def test_each_family_aligns_with_transformers_at_every_breakpoint(tmp_path, variant, device):
    model = write_variant(tmp_path, variant, num_hidden_layers=2)
    reference = gates.engine_side(model, engine="transformers", device="cpu")
    trace = gates.align(reference, gates.engine_side(model, device=device), TOKENS, position=18)

    assert trace["aligned"]
    assert [cause["kind"] for cause in trace["causes"]] == ["noise"]
    assert [each["op"] for each in trace["by_layer"]] == ["embedding", *LAYER_OPS * 2, "final_norm", "logits"]
    assert trace["compared"] == 3 * len(trace["by_layer"])
    assert trace["notes"] == []
    for side in ("reference", "candidate"):
        timings = {each["op"]: each for each in trace[side]["timings"]}
        assert list(timings) == list(OPS)
        assert (timings["qkv"]["count"], timings["logits"]["count"]) == (6, 3)
        assert sum(each["share"] for each in timings.values()) == pytest.approx(1)


def test_a_lossless_policy_is_bit_identical(model, device):
    lossless = gates.engine_side(model, device=device, weights={"gate_up": "lossless12"})
    trace = gates.align(gates.engine_side(model, device=device), lossless, TOKENS)
    assert (trace["aligned"], trace["first_difference"], trace["causes"]) == (True, None, [])


def test_a_lossless_format_is_not_blamed_for_rounding(model):
    lossless = gates.engine_side(model, device="cpu", weights={"qkv": "lossless12"})
    (cause,) = gates.align(gates.engine_side(model, engine="transformers", device="cpu"), lossless, TOKENS)[
        "causes"
    ]
    assert ": rounding noise" in cause["sentence"]


@pytest.mark.parametrize("format", ["fp8_int4", "block_fp8", "nvfp4"])
def test_quantization_is_called_noise(model, format):
    candidate = gates.engine_side(model, device="cpu", weights={"gate_up": format})
    trace = gates.align(gates.engine_side(model, device="cpu"), candidate, TOKENS)
    (cause,) = trace["causes"]
    assert place_of(trace["first_difference"]) == place_of(cause) == ("gate_up", 0, 0)
    assert cause["kind"] == "noise"
    assert f"{format} against bf16" in cause["sentence"]


@pytest.mark.parametrize("engine", ["gates", "transformers"])
def test_isolation_leaves_only_the_changed_op(model, engine):
    reference = gates.engine_side(model, engine=engine, device="cpu")
    candidate = gates.engine_side(model, engine=engine, device="cpu", layers={1: {"qkv": "nvfp4"}})
    trace = gates.align(reference, candidate, TOKENS, position=17, isolate=True, keep_going=True)
    assert [(each["op"], each["layer"]) for each in trace["by_layer"] if each["relative_l2"]] == [("qkv", 1)]


def test_transformers_caches_the_keys_that_it_is_given(model):
    reference, candidate = (
        gates.engine_side(model, engine=each, device="cpu") for each in ("gates", "transformers")
    )
    trace = gates.align(reference, candidate, TOKENS, position=17, isolate=True)
    assert max(each["relative_l2"] for each in trace["by_layer"]) < 0.005  # One rounding to bf16, or two.


@pytest.mark.parametrize("engine", ["gates", "transformers"])
def test_a_prompt_of_several_chunks(model, monkeypatch, engine):
    monkeypatch.setitem(native.PREFILL_CHUNK, "cpu", 8)
    reference = gates.engine_side(model, engine=engine, device="cpu")
    trace = gates.align(reference, gates.engine_side(model, device="cpu"), TOKENS)
    embeddings = [each for each in trace["breakpoints"] if (each["op"], each["step"]) == ("embedding", 0)]
    assert trace["aligned"]
    assert [each["position"] for each in embeddings] == ([0, 8, 16] if engine == "gates" else [0])


def test_the_figures_agree_with_numpy():
    noise = 0.01 * torch.randn(ROWS.shape, generator=torch.Generator().manual_seed(1))
    candidate = scripted(change=lambda op, layer, rows: 1.01 * rows + 0.02 + noise[: len(rows)])
    trace = gates.align(scripted(), candidate, TOKENS, position=20)
    ours, theirs = (each[:20].double().numpy() for each in (ROWS, 1.01 * ROWS + 0.02 + noise))
    norm = np.linalg.norm

    point = trace["breakpoints"][1]
    errors = norm(theirs - ours, axis=1) / norm(ours, axis=1)
    cosines = (ours * theirs).sum(1) / norm(ours, axis=1) / norm(theirs, axis=1)
    assert point["relative_l2"] == pytest.approx(np.sqrt((errors**2).mean()))
    assert (point["position"], point["worst_row_relative_l2"]) == (
        errors.argmax(),
        pytest.approx(errors.max()),
    )
    assert point["cosine"] == pytest.approx(cosines.mean(), abs=1e-12)
    assert point["max_abs_error"] == pytest.approx(abs(theirs - ours).max())
    assert point["mean_abs_error"] == pytest.approx(abs(theirs - ours).mean())
    assert point["candidate"]["sum"] == pytest.approx(theirs.sum())
    assert point["reference"]["rms"] == pytest.approx(np.sqrt((ours**2).mean()))

    logits, (slope, intercept) = trace["logits"], np.polyfit(ours[-1], theirs[-1], 1)
    residuals = theirs[-1] - slope * ours[-1] - intercept
    assert (logits["slope"], logits["intercept"]) == pytest.approx((slope, intercept))
    assert logits["correlation"] == pytest.approx(np.corrcoef(ours[-1], theirs[-1])[0, 1], abs=1e-12)
    assert [each["token"] for each in logits["largest_residuals"]] == list(np.argsort(-abs(residuals))[:10])
    best = ours[-1].argmax()
    assert logits["reference_argmax"]["token"] == best
    assert logits["reference_argmax"]["residual"] == pytest.approx(residuals[best])


def test_a_huge_first_token_hides_no_error_in_the_others():
    sizes = torch.tensor([1e4] + [1.0] * 19)[:, None]
    wrong = torch.tensor([1.0] + [1.2] * 19)[:, None]
    sides = [at(("down", 1), lambda rows, by=by: rows * by) for by in (sizes, sizes * wrong)]
    assert place_of(gates.align(*sides, TOKENS, position=20)["first_failure"]) == ("down", 1, 0)


def test_one_wrong_row_in_a_long_prompt_fails():
    def side(factor):
        def forward(tokens, position, tap):
            rows = torch.ones(len(tokens), 8)
            rows[700] *= factor
            tap("embedding", None, rows)

        return gates.function_side(forward)

    failure = gates.align(side(1), side(0), [0] * 1000, position=1000)["first_failure"]
    assert (failure["kind"], failure["position"]) == ("limit", 700)


@pytest.mark.parametrize(
    ("options", "aligned"),
    [
        ({}, True),
        ({"limits": "absolute"}, False),
        ({"limits": "absolute", "max_mean_abs_error": 0.1}, True),
        ({"max_relative_l2": 0.01}, False),
        ({"min_cosine": 0.99999}, False),
        ({"max_abs_error": 0.01}, False),
    ],
)
def test_limits(options, aligned):
    trace = gates.align(scripted(), at(("down", 0), lambda rows: rows + 0.02), TOKENS, **options)
    assert trace["aligned"] == aligned


def test_it_stops_at_the_first_failure_or_goes_on():
    candidate = at(("down", 0), lambda rows: -rows)
    stopped, whole = (gates.align(scripted(), candidate, TOKENS, keep_going=each) for each in (False, True))
    assert (stopped["compared"], whole["compared"]) == (2, 8)
    assert stopped["first_failure"] == whole["first_failure"]
    assert [each["passed"] for each in whole["by_layer"]] == [True, False, True, True]


@pytest.mark.parametrize(
    ("candidate", "kind", "op", "layer"),
    [
        (scripted(PLACES[:2]), "ended_early", "down", 1),
        (scripted([*PLACES, ("down", 2)]), "ran_on", "down", 2),
        (scripted([PLACES[0], ("qkv", 0), *PLACES[1:]]), "order", "down", 0),
        (scripted([PLACES[0], *PLACES[2:]]), "order", "down", 0),
        (at(("down", 1), lambda rows: rows[:, 1:]), "shape", "down", 1),
        (at(("down", 1), lambda rows: rows[1:]), "shape", "down", 1),
    ],
)
def test_structural_mismatches_are_named(candidate, kind, op, layer):
    trace = gates.align(scripted(), candidate, TOKENS, keep_going=True, isolate=True)
    assert not trace["aligned"]
    assert (trace["first_failure"]["kind"], *place_of(trace["first_failure"])) == (kind, op, layer, 0)
    assert [cause["kind"] for cause in trace["causes"]] == ["structure"]


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_equal_values_that_are_not_finite_are_not_aligned(value):
    sides = [at(("down", 1), lambda rows: torch.full_like(rows, value)) for _ in range(2)]
    assert gates.align(*sides, TOKENS)["first_failure"]["kind"] == "not_finite"


def test_an_output_where_the_reference_has_zeros_fails():
    trace = gates.align(at(("down", 0), torch.zeros_like), scripted(), TOKENS)
    assert place_of(trace["first_failure"]) == ("down", 0, 0)


def test_a_trace_that_compares_nothing_is_an_error():
    def only_prefill(tokens, position, tap):
        if position == 0:
            tap("embedding", None, ROWS[: len(tokens)])

    def only(op):
        return gates.function_side(lambda tokens, position, tap: tap(op, None, ROWS[:1]), ops=[op])

    for sides in (
        [scripted([])] * 2,
        [gates.function_side(only_prefill)] * 2,
        [only("embedding"), only("logits")],
    ):
        with pytest.raises(gates.InputError, match="Nothing was compared"):
            gates.align(*sides, TOKENS)


def test_a_sides_exception_reaches_the_caller_and_leaves_no_thread():
    threads = set(threading.enumerate())
    with pytest.raises(ZeroDivisionError):
        gates.align(scripted(), at(("down", 1), lambda rows: 1 / 0), TOKENS)
    assert set(threading.enumerate()) <= threads  # one of an earlier test may end meanwhile


def test_a_users_module(model):
    module = load_reference(model)
    reference = gates.engine_side(model, device="cpu")
    clean = gates.align(reference, gates.module_side(module, LLAMA), TOKENS, position=18)
    assert clean["aligned"]
    assert {each["op"] for each in clean["by_layer"]} == set(LLAMA)
    assert "rope" in clean["notes"][0]

    module.model.layers[1].self_attn.scaling *= 2
    trace = gates.align(reference, gates.module_side(module, LLAMA), TOKENS)
    assert (trace["causes"][0]["kind"], trace["causes"][0]["layer"]) == ("rope_or_cache", 1)
    assert not any("forward" in vars(part) for part in module.modules())
    assert b"gates.modes" not in pickle.dumps(module)  # a hook that was left would be named, or fail it


def test_a_users_module_with_a_cache_of_its_own(model):
    whole, state = load_reference(model), {}
    cached = copy.deepcopy(whole)

    def forward(ids, position):
        state["cache"] = cached(ids, past_key_values=state["cache"] if position else None).past_key_values

    sides = gates.module_side(whole, LLAMA), gates.module_side(cached, LLAMA, forward=forward)
    assert gates.align(*sides, TOKENS, position=16, max_relative_l2=1e-4)["aligned"]
    with pytest.raises(gates.InputError, match="deepcopy"):
        gates.align(sides[0], gates.module_side(whole, LLAMA), TOKENS)


def test_bad_arguments_are_named(model):
    module, side = torch.nn.Sequential(torch.nn.Linear(2, 2)), gates.engine_side(model, device="cpu")
    for call, words in [
        (lambda: gates.module_side(module, {"mlp": "*"}), "attn_norm"),
        (lambda: gates.module_side(module, {"down": "0"}), "one \\*"),
        (lambda: gates.module_side(module, {"logits": "head"}), "matches no submodule"),
        (lambda: gates.engine_side(model, weights={"up": "nvfp4"}), "gate_up"),
        (lambda: gates.engine_side(model, layers={3: {"down": "nvfp4"}}), "layers 0 to 2"),
        (lambda: gates.align(side, side, []), "empty"),
        (lambda: gates.align(side, side, [301]), "0 to 300"),
        (lambda: gates.align(side, side, [1], position=2), "1 to 1"),
        (lambda: gates.align(side, side, [1], max_relative_l2=float("nan")), "no limit"),
        (lambda: gates.align(side, side, [1], isolated=True), "isolate"),
    ]:
        with pytest.raises(gates.InputError, match=words):
            call()
