import dataclasses

import pytest
import tiny
import torch
from driving import everywhere, forced_logits, open_engine, open_store, random_tokens, relative_error

from gates.checkpoint.spec import Rope
from gates.engines.native.engine import NativeEngine
from gates.formats.registry import BUILT_IN, find_format
from gates.settings.policy import Policy

# bf16 operands leave about 0.01 on these checkpoints. The wrong details below leave 0.1 or more.
NOISE = 0.025
STEPS = 20
TOKENS = random_tokens(70)


@torch.no_grad()
def reference_logits(model, tokens):
    return model(torch.tensor([tokens])).logits[0, -STEPS - 1 :]


@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_each_family_matches_through_prefill_and_decode(variant, device, tmp_path):
    tiny.write_variant(tmp_path, variant)
    engine = open_engine(tmp_path, device, chunk=23)
    expected = reference_logits(tiny.load_reference(tmp_path), TOKENS)
    assert relative_error(forced_logits(engine, [TOKENS], STEPS)[0], expected) < NOISE


@pytest.mark.parametrize(
    ("variant", "wrong"),
    [
        ("mistral", {"window": 9}),
        ("qwen2", {"biased_roles": frozenset()}),
        ("qwen3", {"qk_norm": False}),
        ("llama", {"norm_eps": 1e-2}),
        ("llama_llama3_rope", {"rope": Rope(tuple(500.0 ** (-i / 16) for i in range(16)))}),
    ],
)
def test_the_limit_notices_one_wrong_detail(variant, wrong, tmp_path):
    store = open_store(tiny.write_variant(tmp_path, variant), "cpu")
    if wrong.keys() <= vars(store.spec.attention[0]).keys():
        wrong = {"attention": tuple(dataclasses.replace(each, **wrong) for each in store.spec.attention)}
    store.spec = dataclasses.replace(store.spec, **wrong)
    expected = reference_logits(tiny.load_reference(tmp_path), TOKENS)
    assert (
        relative_error(forced_logits(NativeEngine(store, Policy()), [TOKENS], STEPS)[0], expected) > 2 * NOISE
    )


@pytest.mark.parametrize("kernels", ["invariant", "vendor"])
@pytest.mark.parametrize("format", BUILT_IN)
def test_each_format_matches_transformers_on_its_dequantized_weights(format, kernels, device, tmp_path):
    model = tiny.load_reference(tiny.write_variant(tmp_path, "llama_biases"))
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.data = find_format(format).quantize(module.weight.data).dequantize()
    engine = open_engine(tmp_path, device, everywhere(format, kernels=kernels))
    assert relative_error(forced_logits(engine, [TOKENS], STEPS)[0], reference_logits(model, TOKENS)) < NOISE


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
