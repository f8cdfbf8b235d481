"""Prompts that share a pass through the layers keep the bits that they have alone."""

import pytest
import torch
from support import tiny
from support.driving import everywhere, open_engine, random_tokens, same_bits

from gates.checkpoint.random_weights import RandomCheckpoint
from gates.engines.native.engine import NativeEngine
from gates.engines.native.weights import WeightStore
from gates.settings.policy import Policy, RoleFormats

LENGTHS = (1, 30, 5, 70, 16, 3, 140, 47, 9, 2, 65)
MIXED = Policy(weights=RoleFormats("row_fp8", "nvfp4", "fp8_int4", "tile_fp8"), head="w8a8_fp8")
ROUNDED = everywhere("row_fp8", "bf16", activations="fp8_token", kv_cache="fp8")


def prompts_of(lengths, seed=0):
    return [random_tokens(length, seed + index) for index, length in enumerate(lengths)]


def alone(engine, prompts):
    """[2, prompts, vocab]: after each prompt, and after one more token, which reads what it cached."""
    session, rows = engine.open([max(map(len, prompts)) + 1]), []
    for prompt in prompts:
        first = session.prefill(0, prompt, 1).copy()
        rows.append(torch.cat((first.logits, session.decode([0], first.tokens).logits)))
    return torch.stack(rows, dim=1)


def together(session, prompts, replay=False):
    session.cache.pool.fill_(torch.nan)
    slots = list(range(len(prompts)))[::-1]
    first = session.prefill_many(slots, prompts, 1, replay).copy()
    return torch.stack((first.logits, session.decode(slots, first.tokens).logits))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "policy"),
    [
        ("llama_odd_sizes", MIXED),
        ("llama_odd_sizes", ROUNDED),
        ("qwen2_window_on", Policy()),
        ("phi3_longrope", Policy()),
        ("gemma4_moe", Policy()),
        ("qwen3_moe", everywhere("lossless12")),
    ],
)
def test_a_prompt_has_the_same_bits_alone_and_with_others(variant, policy, device, tmp_path):
    engine = open_engine(tiny.write_variant(tmp_path, variant), device, policy, chunk=128)
    session = engine.open([length + 1 for length in LENGTHS])
    for seed, replay in enumerate((False, True, True) if engine.graphs else (False,)):
        prompts = prompts_of(LENGTHS, seed)
        found = together(session, prompts, replay)
        assert found.isfinite().all()
        assert same_bits(found, alone(engine, prompts))


def test_prefill_keeps_its_bits_with_vendor_kernels_too(model, device):
    engine, prompts = open_engine(model, device, Policy(kernels="vendor")), prompts_of(LENGTHS)
    found = together(engine.open([length + 1 for length in LENGTHS]), prompts)
    assert same_bits(found[0], alone(engine, prompts)[0])


def test_short_prompts_pass_through_a_matrix_together(model):
    engine = open_engine(model, "cpu", chunk=64)
    lengths = (30, 20, 14, 100, 5, 5)  # one pass, two for the long prompt, and one more
    engine.open(lengths).prefill_many(range(6), prompts_of(lengths), 0)
    calls = {each.role: each.calls for each in engine.placements if each.phase == "prefill"}
    assert calls == {"qkv": 4, "attn_out": 4, "gate_up": 4, "down": 4, "head": 1}


@pytest.mark.gpu
@pytest.mark.parametrize("hidden", [576, 4096])
@pytest.mark.parametrize("format", ["bf16", "lossless12", "tile_fp8", "nvfp4", "int4", "rounded"])
def test_at_sizes_where_cublas_has_many_methods(format, hidden):
    """Rows of 576 leave every other prompt off the alignment that it has alone."""
    config = {"model_type": "llama", "vocab_size": 4096, "num_hidden_layers": 2, "hidden_size": hidden}
    config |= {"intermediate_size": 14336, "num_attention_heads": hidden // 64}
    store = WeightStore(RandomCheckpoint("wide", config), torch.device("cuda", 0))
    engine = NativeEngine(store, ROUNDED if format == "rounded" else everywhere(format))
    prompts = prompts_of([*LENGTHS, 256, 1025] * 3 + [2100])
    expected, session = alone(engine, prompts), engine.open([len(prompt) + 1 for prompt in prompts])
    for replay in (False, True):
        assert same_bits(together(session, prompts, replay), expected)


@pytest.mark.gpu
def test_a_step_that_is_padded_keeps_its_rows_bits(model):
    engine, prompts = open_engine(model, "cuda"), prompts_of(range(1, 41))
    found = []
    for slots in (40, 64):
        session = engine.open([50] * slots)
        step = session.prefill_many(range(40), prompts, 4)
        found.append(
            torch.stack([(step := session.decode(range(40), step.tokens)).copy().logits for _ in range(4)])
        )
    assert same_bits(*found)
