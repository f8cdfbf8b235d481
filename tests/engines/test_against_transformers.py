import dataclasses
from functools import cache

import pytest
import torch
from support import tiny
from support.driving import everywhere, forced_logits, open_engine, open_store, random_tokens, relative_error
from support.routed_reference import routed_logits
from support.tiny_quantized import edit_tensors

from gates.checkpoint.spec import Rope
from gates.engines.native.engine import NativeEngine
from gates.formats.registry import BUILT_IN, find_format
from gates.settings.policy import Policy

# bf16 operands leave about 0.01 on these checkpoints. The wrong details below leave 0.1 or more.
NOISE = 0.025
# The gap between two experts' scores that this noise can close. The scores' deviation is about 1.
NEAR_TIE = 2 * NOISE
STEPS = 20
TOKENS = random_tokens(70)


@torch.no_grad()
def reference_logits(model, tokens):
    return model(torch.tensor([tokens])).logits[0, -STEPS - 1 :]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda variant: tiny.write_variant(tmp_path_factory.mktemp(variant), variant))


@pytest.fixture(scope="module")
def reference_of(folder_of):
    return cache(lambda variant: tiny.load_reference(folder_of(variant)))


def errors(engine, reference, steps=STEPS):
    """That of the logits along the engine's routes, and the regret of its worst choice of an expert."""
    expected, regrets = routed_logits(reference, engine, TOKENS, steps)
    return relative_error(forced_logits(engine, [TOKENS], steps)[0], expected), max(
        regrets.tolist(), default=0
    )


@pytest.mark.slow
@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_each_family_matches_through_prefill_and_decode(variant, device, folder_of, reference_of):
    error, regret = errors(open_engine(folder_of(variant), device, chunk=23), reference_of(variant))
    assert error < NOISE
    assert regret < NEAR_TIE


@torch.no_grad()
def test_longrope_turns_to_its_long_factors_during_decode(device, folder_of, reference_of):
    """Keys that were cached before keep their short ones, as in transformers' own cache."""
    model, tokens = reference_of("phi3_longrope"), TOKENS[:42]
    outputs = [model(torch.tensor([tokens[:-STEPS]]), use_cache=True)]
    for token in tokens[-STEPS:]:
        outputs.append(model(torch.tensor([[token]]), None, None, outputs[-1].past_key_values))
    ours = forced_logits(open_engine(folder_of("phi3_longrope"), device), [tokens], STEPS)[0]
    assert relative_error(ours, torch.stack([each.logits[0, -1] for each in outputs])) < NOISE
    assert relative_error(ours, reference_logits(model, tokens)) > 2 * NOISE


def with_changes(value, changes):
    """A spec with these fields changed, in whichever of its parts has them."""
    if isinstance(value, tuple):
        return tuple(with_changes(each, changes) for each in value)
    if not dataclasses.is_dataclass(value):
        return value
    fields = {name: changes.get(name, with_changes(each, changes)) for name, each in vars(value).items()}
    return dataclasses.replace(value, **fields)


def plain_rope(theta, pairs):
    return tuple(theta ** (-i / pairs) for i in range(pairs))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "wrong"),
    [
        ("mistral", {"window": 9}),
        ("qwen2", {"biased_roles": frozenset()}),
        ("qwen3", {"qk_norm": False}),
        ("llama", {"norm_eps": 1e-2}),
        ("llama_llama3_rope", {"frequencies": plain_rope(500.0, 16)}),
        ("qwen3_yarn", {"gain": 1.0}),
        ("qwen3_yarn", {"frequencies": plain_rope(500.0, 24)}),
        ("phi3_longrope", {"short_context": None}),
        ("phi3_longrope", {"gain": 1.0}),
        ("qwen3_moe", {"normalized": False}),
        ("qwen3_moe_sparse", {"normalized": True}),
        ("mixtral", {"window": None}),
        ("granite", {"scale": 32**-0.5}),
        ("granite", {"embedding_scale": 1.0}),
        ("granitemoe", {"update_scale": 1.0}),
        ("granitemoe", {"logit_scale": 1.0}),
        ("gemma3", {"norm_offset": 0.0}),
        ("gemma3", {"scale": 48**-0.5}),
        ("gemma3", {"activation": "silu"}),
        ("gemma3", {"rope": Rope(plain_rope(100.0, 24))}),
        ("gemma4", {"value_norm": False}),
        ("gemma4", {"layer_scales": False}),
        ("gemma4", {"logit_cap": None}),
    ],
)
def test_the_limit_notices_one_wrong_detail(variant, wrong, folder_of, reference_of):
    store = open_store(folder_of(variant), "cpu")
    store.spec = with_changes(store.spec, wrong)
    assert errors(NativeEngine(store, Policy()), reference_of(variant), steps=3)[0] > 2 * NOISE


@pytest.mark.parametrize(
    ("tensor", "measure", "limit"), [("per_expert_scale", 0, NOISE), ("scale", 1, NEAR_TIE)]
)
def test_the_limits_notice_a_router_without_its_scales(tensor, measure, limit, reference_of, tmp_path):
    """Following the engine's routes hides no wrong choice: it shows as a regret."""
    wrong = {f"model.layers.{layer}.router.{tensor}": torch.ones_like for layer in range(3)}
    engine = open_engine(edit_tensors(tiny.write_variant(tmp_path, "gemma4_moe"), wrong), "cpu")
    assert errors(engine, reference_of("gemma4_moe"), steps=3)[measure] > 2 * limit


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["invariant", "vendor"])
@pytest.mark.parametrize("format", BUILT_IN)
def test_each_format_matches_transformers_on_its_dequantized_weights(format, kernels, device, tmp_path):
    model = tiny.load_reference(tiny.write_variant(tmp_path, "llama_biases"))
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.data = find_format(format).quantize(module.weight.data).dequantize()
    engine = open_engine(tmp_path, device, everywhere(format, kernels=kernels))
    assert relative_error(forced_logits(engine, [TOKENS], STEPS)[0], reference_logits(model, TOKENS)) < NOISE


@pytest.mark.slow
@pytest.mark.smollm2
def test_smollm2_matches_and_lossless_keeps_its_every_bit(smollm2, device):
    store = open_store(smollm2, device)
    text = "The river froze early that year, and the ferry stayed in port. def add(a, b):\n    return a + b\n"
    tokens = store.checkpoint.tokenizer().encode(2 * text)
    baseline, lossless = NativeEngine(store, Policy()), NativeEngine(store, everywhere("lossless12"))
    ours = forced_logits(baseline, [tokens], STEPS)[0]
    expected = reference_logits(tiny.load_reference(smollm2), tokens).log_softmax(1)
    assert (expected.exp() * (expected - ours.log_softmax(1))).sum(1).mean() < 3e-4
    assert torch.equal(forced_logits(lossless, [tokens], STEPS)[0], ours)
    assert lossless.bytes_read <= 0.77 * baseline.bytes_read
