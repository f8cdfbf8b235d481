import pytest
import torch
from support import tiny
from support.driving import everywhere, forced_logits, open_engine, open_store, random_tokens, same_bits

from gates.engines.native.engine import NativeEngine
from gates.settings.policy import Policy, RoleFormats

STEPS = 5
POLICIES = {
    "bf16": Policy(),
    "mixed": Policy(weights=RoleFormats("row_fp8", "nvfp4", "fp8_int4", "tile_fp8"), head="w8a8_fp8"),
    "integers": Policy(weights=RoleFormats("int8", "int4", "mxfp4", "int4"), head="int8"),
    "refined": everywhere("block_fp8", head="refined_fp8"),
    "certified": everywhere("lossless12", head="certified_fp8"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write_variant(tmp_path_factory.mktemp("model"), "llama_odd_sizes")


@pytest.mark.slow
@pytest.mark.parametrize("policy", POLICIES)
def test_logits_have_the_same_bits_in_any_batch_and_slot(policy, folder, device):
    engine = open_engine(folder, device, POLICIES[policy])
    sequences = [random_tokens(STEPS + 1 + 2 * index, seed=index) for index in range(33)]
    together = forced_logits(engine, sequences, STEPS)
    assert together.isfinite().all()
    for rows in (1, 2, 7, 16):
        order = torch.randperm(33, generator=torch.Generator().manual_seed(rows)).tolist()
        chosen, slots = order[:rows], order[-rows:]
        assert same_bits(
            forced_logits(engine, [sequences[i] for i in chosen], STEPS, slots), together[chosen]
        )


def test_lossless_logits_equal_the_baselines_in_prefill_and_decode(folder, device):
    store, sequences = open_store(folder, device), [random_tokens(40), random_tokens(9)]
    lossless = NativeEngine(store, everywhere("lossless12"))
    assert {placement.format for placement in lossless.placements} == {"lossless12"}
    expected = forced_logits(NativeEngine(store, Policy()), sequences, STEPS)
    assert same_bits(forced_logits(lossless, sequences, STEPS), expected)


def test_a_traced_step_has_the_bits_of_a_replayed_one(folder, device):
    engine, tokens = open_engine(folder, device, POLICIES["mixed"]), random_tokens(20)
    seen = []

    def tap(op, layer, output):
        seen.append((op, layer))
        return output

    session = engine.open([20])
    logits = [session.prefill(0, tokens[:-STEPS], STEPS, tap).logits]
    logits += [
        session.decode([0], torch.tensor([token], device=device), tap).logits for token in tokens[-STEPS:]
    ]
    assert same_bits(torch.cat(logits), forced_logits(engine, [tokens], STEPS)[0])
    ops = "attn_norm qkv rope attention attn_out mlp_norm gate_up down layer_output"
    layers = [(op, layer) for layer in range(3) for op in ops.split()]
    assert seen == [("embedding", None), *layers, ("final_norm", None), ("logits", None)] * (STEPS + 1)
