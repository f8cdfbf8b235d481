"""The transformers engine on the own engine's newer families, and on experts as checkpoints store them."""

import functools
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from support.driving import breakpoint_outputs, open_engine, random_tokens, relative_error
from support.planted import run_gate
from support.tiny import edit_json, load_reference, open_path, write_checkpoint, write_variant
from support.tiny_quantized import LAYOUTS, edit_tensors, write_gemma4_nvfp4
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from gates.checkpoint import require_same_model
from gates.common.errors import InputError
from gates.engines.transformers.engine import TransformersEngine
from gates.engines.transformers.from_checkpoint import CheckpointModel
from gates.engines.transformers.model import open_transformers
from gates.settings.model import ModelSettings
from gates.settings.policy import Policy

CPU = torch.device("cpu")
TOKENS = random_tokens(40)
SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda name: write_variant(tmp_path_factory.mktemp(name), name))


def opened(folder):
    return open_transformers(ModelSettings(path=str(folder)))


outputs = functools.partial(breakpoint_outputs, TOKENS)


def error_of(model, reference):
    with torch.no_grad():
        expected = reference(torch.tensor([TOKENS])).logits[:, -1]
    engine = TransformersEngine(model, Policy(activations="bf16"), CPU)
    return relative_error(outputs(engine)["decode", "logits", None], expected)


def assert_same_operations(own, engine):
    expected = outputs(own)
    actual = outputs(engine, expected)
    assert list(actual) == list(expected)
    errors = {key: (torch.dist(actual[key], each) / each.norm()).item() for key, each in expected.items()}
    assert max(errors.values()) < 0.02, max(errors, key=errors.get)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "qwen3_yarn",
        "qwen3_moe_sparse",
        "mixtral",
        "granite",
        "granitemoe",
        "gemma3",
        "gemma4_moe_wrapped",
        "phi3_longrope",
    ],
)
def test_a_rebuilt_model_is_the_folders_and_has_the_own_engines_breakpoints(folder_of, name):
    model = CheckpointModel(open_path(folder_of(name)))
    assert error_of(model, load_reference(folder_of(name))) < 1e-4
    assert_same_operations(open_engine(folder_of(name), "cpu"), TransformersEngine(model, Policy(), CPU))


def test_a_short_row_keeps_its_rope_beside_a_long_one(folder_of):
    engine = TransformersEngine(opened(folder_of("phi3_longrope")), Policy(), CPU)
    logits = []
    for prompts in ([TOKENS[:5]], [TOKENS[:5], TOKENS]):
        session, slots = engine.open([len(each) + 1 for each in prompts]), range(len(prompts))
        session.prefill_many(slots, prompts, 1)
        logits.append(session.decode(slots, torch.tensor([7] * len(slots))).logits[:1])
    assert relative_error(*logits) < 1e-5


def test_random_experts_have_a_noise_floor(folder_of):
    keys = json.loads((folder_of("qwen3_moe") / "config.json").read_text())
    keys |= SMALL | {"layer_types": None}
    result = run_gate(
        folder_of("qwen3_moe"),
        model__path=None,
        model__random=keys,
        generation__max_new_tokens=3,
        gate__noise_floor=True,
    )
    assert 0 < result["noise_floor"]["baseline"]["mean_kl"] < 0.05


def test_gemma_4_runs_in_modelopts_nvfp4(folder_of, tmp_path):
    folder = write_gemma4_nvfp4(folder_of("gemma4_moe_wrapped"), tmp_path / "nvfp4")
    model, own = opened(folder), open_engine(folder, "cpu")
    require_same_model(opened(folder_of("gemma4_moe_wrapped")), model)
    engine = TransformersEngine(model, Policy(), CPU)

    def said(placements):
        return {(e.role, e.layer, e.phase, e.format, e.activations, e.kv_cache) for e in placements}

    assert said(engine.placements) == said(own.placements)
    weights_alone = Policy(activations="bf16", kv_cache="bf16")
    assert_same_operations(
        open_engine(folder, "cpu", weights_alone), TransformersEngine(model, weights_alone, CPU)
    )

    parts = [name for name in load_file(folder / "model.safetensors") if ".1.experts.2.up_proj" in name]
    with pytest.raises(InputError, match=r"experts .* is missing"):
        TransformersEngine(opened(edit_tensors(folder, dict.fromkeys(parts))), Policy(), CPU)


def test_gemma_4s_configs_are_compared_layer_by_layer(folder_of, tmp_path):
    keys = json.loads((folder_of("gemma4") / "config.json").read_text())
    folder, ropes = shutil.copytree(folder_of("gemma4"), tmp_path / "copy"), keys["rope_parameters"]
    ropes["full_attention"]["partial_rotary_factor"] = 0.5
    edit_json(folder / "config.json", rope_parameters=ropes)
    with pytest.raises(InputError, match="rope"):
        require_same_model(opened(folder_of("gemma4")), opened(folder))


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("olmoe", {"num_experts": 4, "num_experts_per_tok": 2, "old_names": False}),
        ("granitemoe", {"num_local_experts": 4}),
        ("llama4_text", {"num_local_experts": 4, "head_dim": 16, "intermediate_size_mlp": 64}),
    ],
)
def test_stacked_codes_run_with_each_experts_scales(tmp_path, family, config):
    plain = write_checkpoint(tmp_path / "plain", family, **SMALL, **config)
    folder = shutil.copytree(plain, tmp_path / "fp8")
    quantize, declared = LAYOUTS["hf_fp8"]
    codes, values = {}, {}
    for name, stack in load_file(plain / "model.safetensors").items():
        if stack.ndim == 3:
            experts = [quantize(each * 2**index) for index, each in enumerate(stack)]
            codes[name], scales = (torch.stack([each[part] for each in experts]) for part in experts[0])
            codes[f"{name}_scale_inv"] = scales = torch.exp2(scales.log2().round())
            for axis in (1, 2):
                scales = scales.repeat_interleave(128, axis).narrow(axis, 0, stack.shape[axis])
            values[name] = codes[name].float() * scales
    edit_json(edit_tensors(folder, codes) / "config.json", quantization_config=declared)
    assert len(values) == 4
    assert error_of(opened(folder), load_reference(edit_tensors(plain, values))) < 1e-4


def test_gpt_oss_runs_in_its_mxfp4(tmp_path):
    plain = write_checkpoint(tmp_path / "plain", "gpt_oss", **SMALL, num_local_experts=4, head_dim=16)
    folder, generator = shutil.copytree(plain, tmp_path / "mxfp4"), torch.Generator().manual_seed(0)
    codes, values = {}, {}
    for name, stack in load_file(plain / "model.safetensors").items():
        if stack.ndim == 3:
            shape = (len(stack), stack.shape[2], stack.shape[1] // 32)
            blocks = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
            scales = torch.randint(120, 124, shape, generator=generator, dtype=torch.uint8)
            codes |= {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales}
            values[name] = convert_moe_packed_tensors(blocks, scales).cpu()
    edit_json(edit_tensors(folder, codes) / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert error_of(opened(folder), load_reference(edit_tensors(plain, values))) < 1e-4


@pytest.mark.parametrize("policy", [Policy(), Policy(kv_cache="fp8")], ids=["batched", "row by row"])
def test_routes_are_the_routers_best_scores(folder_of, policy):
    engine = TransformersEngine(opened(folder_of("qwen3_moe_sparse")), policy, CPU)
    prompts, sequences = [TOKENS[:5], TOKENS[5:7], TOKENS[7:9]], [TOKENS[10:12], TOKENS[12:17], []]
    routes = engine.routes(prompts, sequences, 2)
    assert len(routes[2]) == 0
    for prompt, sequence, actual in zip(prompts[:2], sequences, routes, strict=False):
        scores = []

        def tap(op, layer, output, scores=scores):
            scores += [output] * (op == "router")
            return output

        engine.open([9]).prefill(0, prompt + sequence[:-1], 0, tap)
        assert actual.tolist() == torch.stack(scores, 1).topk(2).indices.tolist()


def test_a_step_reads_the_experts_that_its_rows_took(folder_of):
    engine = TransformersEngine(opened(folder_of("qwen3_moe")), Policy(), CPU)
    session = engine.open([4] * 3)
    session.prefill_many([0, 1, 2], [[5], [6], [7]], 2)

    def choose(op, layer, output):
        """Experts 0 and 1, 1 and 2, 2 and 3."""
        return torch.eye(6)[: len(output)] + torch.eye(6)[1 : len(output) + 1] if op == "router" else output

    session.decode([0], torch.tensor([8]), choose)
    assert engine.weight_bytes_read(session) == engine.bytes_read
    session.decode([0, 1, 2], torch.tensor([8, 9, 10]), choose)
    expert = 3 * 96 * 192 * 2
    assert engine.weight_bytes_read(session) == engine.bytes_read + 3 * 2 * expert
    assert engine.bytes_read == pytest.approx(open_engine(folder_of("qwen3_moe"), "cpu").bytes_read, rel=0.01)
