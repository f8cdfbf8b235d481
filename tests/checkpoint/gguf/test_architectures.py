"""Each architecture against the folder that it was converted from, and against llama.cpp's logits."""

import shutil
import subprocess
from functools import cache

import gguf
import numpy as np
import pytest
import torch
from support.driving import forced_logits, open_engine
from support.gguf_writer import write_gguf
from support.planted import run_gate
from support.tiny import open_path, write_variant

from gates.checkpoint import require_same_model
from gates.checkpoint.architecture import matrix_shapes, vector_sizes
from gates.common.errors import InputError

CPU = torch.device("cpu")
VARIANTS = [
    *("mixtral", "qwen3_moe", "granite", "granitemoe", "gemma3", "gemma4", "gemma4_moe"),
    *("phi3", "phi3_longrope", "qwen3_yarn"),
]
# What GGUF cannot say, or llama.cpp ignores.
PORTABLE = {"mixtral": {"sliding_window": None}, "phi3": {"sliding_window": None}}
PORTABLE["phi3_longrope"] = {"max_position_embeddings": 128}
PORTABLE["gemma3"] = {"query_pre_attn_scalar": 48, "num_hidden_layers": 6}
PORTABLE["gemma3"]["layer_types"] = 2 * ["sliding_attention", "sliding_attention", "full_attention"]
EXPERT = "model.layers.1.mlp.experts.4"
# llama-results aborts unless the number of tokens is a multiple of 4.
TEXT = "The river froze early that year, and the ferry stayed in port until the thaw!!!"
NOISE = 0.025


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return cache(lambda name: write_variant(tmp_path_factory.mktemp(name), name, **PORTABLE.get(name, {})))


def stored(path):
    return {each.name: each for each in gguf.GGUFReader(path).tensors}


def assert_same(original, converted):
    require_same_model(original, converted)
    for module in matrix_shapes(original.spec):
        assert torch.equal(converted.matrix(module, CPU).values, original.matrix(module, CPU).values)
    offset = original.spec.norm_offset
    for name in vector_sizes(original.spec):
        assert torch.equal(converted.vector(name, CPU) + offset, original.vector(name, CPU) + offset)


def error_from_llama_cpp(path, ours=None):
    """The median over positions, since rounding may tip a few of them over to another expert."""
    exact = ("-t", "1", "-c", "256", "-ctk", "f32", "-ctv", "f32", "-fa", "off")
    command = ["llama-results", "-m", path, "-p", TEXT, "-o", path.with_suffix(".logits"), *exact]
    subprocess.run(command, capture_output=True, check=True)
    written = stored(path.with_suffix(".logits"))
    tokens = written["tokens"].data.tolist()
    expected = torch.tensor(written["logits"].data).reshape(len(tokens), -1)[-21:]
    found = forced_logits(open_engine(ours or path, CPU), [tokens], 20)[0]
    return ((found - expected).norm(dim=1) / expected.norm(dim=1)).median()


needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-results"), reason="needs llama.cpp on the PATH")


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_bf16_file_equals_its_source(variant, source, tmp_path):
    original, converted = open_path(source(variant)), open_path(write_gguf(source(variant), tmp_path / "a"))
    assert_same(original, converted)
    assert converted.spec.family == original.spec.family
    assert converted.spec.attention[-1].rope.frequencies == original.spec.attention[-1].rope.frequencies
    assert len(converted.serving_issues) == (variant == "phi3_longrope")


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_equal_llama_cpps(variant, source, tmp_path):
    assert error_from_llama_cpp(write_gguf(source(variant), tmp_path / "a", "F32")) < NOISE


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize(
    ("variant", "missing"),
    [
        ("granite", "granite.attention.scale granite.embedding_scale granite.residual_scale"),
        ("gemma3", "gemma3.attention.sliding_window_pattern gemma3.rope.freq_base_swa"),
        ("gemma3", "gemma3.attention.sliding_window"),
        ("gemma4", "gemma4.final_logit_softcapping gemma4.rope.freq_base_swa"),
        ("qwen3_yarn", "qwen3.rope.scaling.original_context_length"),
    ],
)
def test_a_missing_key_gets_llama_cpps_default(variant, missing, source, tmp_path):
    path = write_gguf(source(variant), tmp_path / "a", "F32", metadata=dict.fromkeys(missing.split()))
    assert error_from_llama_cpp(path) < NOISE < 2 * NOISE < error_from_llama_cpp(path, source(variant))


@pytest.mark.slow
@needs_llama_cpp
def test_each_expert_has_a_scale_of_its_own(source, tmp_path):
    scales = torch.linspace(0.5, 2, 6)
    tensors = {f"blk.{layer}.ffn_gate_exps.scale": scales for layer in range(3)}
    tensors |= {f"blk.{layer}.ffn_down_exps.scale": scales.flip(0) for layer in range(3)}
    path = write_gguf(source("mixtral"), tmp_path / "a", "F32", tensors=tensors)
    assert error_from_llama_cpp(path) < NOISE < 2 * NOISE < error_from_llama_cpp(path, source("mixtral"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "MXFP4"])
@pytest.mark.parametrize(
    ("variant", "module"),
    [
        ("granitemoe", f"{EXPERT}.down_proj"),
        ("gemma4_moe", f"{EXPERT}.up_proj"),
        ("phi3", "model.layers.1.self_attn.k_proj"),
    ],
)
def test_a_quantized_matrix_is_cut_from_its_tensor(variant, module, kind, source, tmp_path):
    weight = open_path(write_gguf(source(variant), tmp_path / "a", kind)).matrix(module, CPU)
    number = gguf.GGMLQuantizationType[kind]
    blocks = gguf.quantize(open_path(source(variant)).matrix(module, CPU).dequantize().numpy(), number)
    expected, packed = torch.from_numpy(gguf.dequantize(blocks, number)), kind in ("Q8_0", "Q4_0")
    assert torch.equal(weight.dequantize(), expected if packed else expected.bfloat16().float())
    assert weight.label == f"gguf_{kind.lower()}"
    assert (weight.nbytes if packed else weight.stored_bytes) == blocks.nbytes


def test_nvfp4_experts_take_up_the_scale_that_gemma_4s_router_had(source, tmp_path):
    blocks = np.random.default_rng(0).integers(0, 64, (6, 192, 36), np.uint8)
    write_variant(tmp_path, "gemma4_moe", moe_intermediate_size=64)
    tensors = {
        "blk.1.ffn_down_exps.weight": (blocks, "NVFP4"),
        "blk.1.ffn_down_exps.scale": 2.0 ** torch.arange(6),
    }
    checkpoint = open_path(write_gguf(tmp_path, tmp_path / "a", tensors=tensors))
    values = torch.from_numpy(gguf.dequantize(blocks[4], gguf.GGMLQuantizationType.NVFP4))
    assert torch.equal(checkpoint.matrix(f"{EXPERT}.down_proj", CPU).dequantize(), 16 * values)
    assert checkpoint.vector("model.layers.1.mlp.router.per_expert_scale", CPU).tolist() == [1] * 6


def test_early_mixtral_files_have_a_tensor_for_each_expert(source, tmp_path):
    tensors = {}
    for name, stack in stored(write_gguf(source("mixtral"), tmp_path / "stacked", "F32")).items():
        if "_exps" in name:
            single = {name.replace("_exps", f".{i}"): torch.tensor(each) for i, each in enumerate(stack.data)}
            tensors |= single | {name: None}
    converted = open_path(write_gguf(source("mixtral"), tmp_path / "a", tensors=tensors))
    assert_same(open_path(source("mixtral")), converted)
    assert ["no longer loads" in each["summary"] for each in converted.serving_issues] == [True]


@pytest.mark.parametrize(
    ("variant", "change", "message"),
    [
        ("phi3", {"metadata": {"phi3.attention.sliding_window": 8}}, "window of 8 tokens"),
        (
            "granitemoe",
            {"tensors": {"blk.0.ffn_up_exps.scale": torch.ones(6)}},
            "ignores them for granitemoe",
        ),
    ],
)
def test_what_llama_cpp_ignores_is_a_difference(variant, change, message, source, tmp_path):
    (issue,) = open_path(write_gguf(source(variant), tmp_path / "a", **change)).serving_issues
    assert (issue["name"], message in issue["summary"]) == (
        "ignored_window" if variant == "phi3" else "ignored_scales",
        True,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "metadata", "tensors", "message"),
    [
        ("mixtral", {"llama.expert_count": 5}, {}, "ffn_gate_inp.weight .* shape"),
        ("mixtral", {"llama.expert_count": 1 << 31}, {}, "more than its tensors hold"),
        ("mixtral", {"llama.expert_used_count": 7}, {}, "not valid"),
        ("mixtral", {"llama.expert_gating_func": 2}, {}, "expert_gating_func=2"),
        ("mixtral", {}, {"blk.1.ffn_up_exps.weight": None}, "lacks the tensor blk.1.ffn_up_exps"),
        ("mixtral", {}, {"blk.1.ffn_up_exps.scale": torch.ones(1)}, "ffn_up_exps.scale .* shape"),
        ("mixtral", {}, {"blk.1.ffn_up_exps.scale": torch.arange(6.0)}, "must be positive"),
        ("qwen3_moe", {"qwen3moe.expert_count": None}, {}, "qwen3moe.expert_count"),
        ("qwen3_yarn", {"qwen3.expert_count": 4}, {}, "qwen3.expert_count=4"),
        ("qwen3_yarn", {"qwen3.rope.scaling.yarn_beta_fast": 8.0}, {}, "yarn_beta_fast=8"),
        ("granite", {"granite.rope.scaling.finetuned": False}, {}, "finetuned=False"),
        ("granite", {"granite.logit_scale": None}, {}, "granite.logit_scale"),
        ("granitemoe", {"granitemoe.expert_shared_feed_forward_length": 64}, {}, "expert_shared"),
        ("gemma3", {"gemma3.attention.sliding_window_pattern": [True] * 3}, {}, "pattern"),
        ("gemma4", {"gemma4.attention.shared_kv_layers": 1}, {}, "shared_kv_layers=1"),
        ("gemma4", {"gemma4.embedding_length_per_layer_input": 8}, {}, "per_layer_input=8"),
        ("gemma4", {"gemma4.attention.head_count_kv": [2, 1, 2]}, {}, "head_count_kv"),
        ("gemma4", {}, {"rope_freqs.weight": torch.full((32,), 2.0)}, "proportional"),
        ("phi3_longrope", {}, {"rope_factors_long.weight": None}, "lacks the tensor rope_factors_long"),
    ],
)
def test_what_is_not_run_is_refused_by_name(variant, metadata, tensors, message, source, tmp_path):
    with pytest.raises(InputError, match=message):
        open_path(write_gguf(source(variant), tmp_path / "a", metadata=metadata, tensors=tensors))


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["gates", "transformers"])
def test_a_mixture_is_promoted_and_one_with_two_experts_swapped_is_not(engine, source, tmp_path):
    folder, name = source("granitemoe"), "blk.1.ffn_down_exps.weight"
    healthy = write_gguf(folder, tmp_path / "a", "F32")
    swapped = torch.tensor(stored(healthy)[name].data)[[1, 0, 2, 3, 4, 5]]
    damaged = write_gguf(folder, tmp_path / "b", tensors={name: swapped})
    given = {"gate__name": "quality", "model__engine": engine, "prompts__limit": 1}
    given["generation__max_new_tokens"] = 3
    good, bad = (run_gate(folder, policy__checkpoint=str(path), **given) for path in (healthy, damaged))
    assert (good["verdict"], good["gates"]["artifact"]["differences"], bad["verdict"]) == (
        "promote",
        [],
        "reject",
    )
