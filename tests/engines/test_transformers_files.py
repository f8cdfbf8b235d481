"""What the transformers engine refuses in a folder, and the healthy twins that it runs."""

import functools
import json
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support.driving import everywhere, open_engine, random_tokens, relative_error
from support.planted import run_gate
from support.tiny import DEFAULTS, edit_json, load_reference, make_tokenizer, write_checkpoint
from support.tiny_quantized import edit_tensors, write_quantized

from gates.checkpoint import require_same_model
from gates.common.errors import InputError
from gates.engines.transformers.engine import TransformersEngine
from gates.engines.transformers.model import open_transformers
from gates.settings.model import ModelSettings
from gates.settings.policy import Policy

SMALL = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "pad_token_id": 0}
PLAIN_ROPE = {"rope_type": "default", "rope_theta": 1e4}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 1024}
MODELS = {
    "llama": {"tie_word_embeddings": True},
    "yarn": {"family": "llama", "rope_parameters": YARN},
    "dynamic": {"family": "llama", "rope_parameters": PLAIN_ROPE | {"rope_type": "dynamic", "factor": 4.0}},
    "mistral": {"sliding_window": 64},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "gemma2": {"head_dim": 16, "sliding_window": 64},
    "gemma3_text": {"head_dim": 16, "layer_types": ["sliding_attention", "full_attention"]},
    "gpt2": {},
}
TOKENS = random_tokens(12)
WEIGHTS_ONLY = Policy(activations="bf16")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return functools.cache(
        lambda name: write_checkpoint(
            tmp_path_factory.mktemp(name), **{"family": name} | SMALL | MODELS[name]
        )
    )


@pytest.fixture
def copy_of(original, tmp_path):
    return lambda name: shutil.copytree(original(name), tmp_path / "copy")


def opened(folder):
    return open_transformers(ModelSettings(path=str(folder)))


def engine_of(folder, policy=WEIGHTS_ONLY, device="cpu"):
    return TransformersEngine(opened(folder), policy, torch.device(device))


def logits_of(folder, policy=WEIGHTS_ONLY, device="cpu"):
    return engine_of(folder, policy, device).open([12]).prefill(0, TOKENS, 0).logits


@torch.no_grad()
def expected_logits(reference):
    return reference(torch.tensor([TOKENS])).logits[:, -1]


def multiplied_out(source, quantized, folder):
    """A plain copy that holds the FP8 codes times their rows' scales."""
    stored, changes = load_file(quantized / "model.safetensors"), {}
    for name in (name for name in stored if f"{name}_scale" in stored):
        changes[name] = stored[name].float() * stored[f"{name}_scale"].float()
    return edit_tensors(shutil.copytree(source, folder), changes)


def rename_declaration(folder, key):
    keys = json.loads((folder / "config.json").read_text())
    declared = keys.pop("quantization_config")
    (folder / "config.json").write_text(json.dumps(keys | ({key: declared} if key else {})))


@pytest.mark.slow
@pytest.mark.parametrize("key", ["quantization_config", "compression_config"])
@pytest.mark.parametrize("name", ["llama", "yarn", "qwen3_moe"])
def test_codes_run_with_their_scales(original, tmp_path, name, key, device):
    folder = write_quantized(original(name), tmp_path / "fp8", "ct_fp8_row")
    rename_declaration(folder, key)
    reference = load_reference(multiplied_out(original(name), folder, tmp_path / "plain"))
    assert relative_error(logits_of(folder, device=device), expected_logits(reference)) < 1e-4
    assert {each.format for each in engine_of(folder).placements if "down" in each.role} == {"row_fp8"}


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ct_fp8_row", "modelopt_nvfp4", "ct_nvfp4"])
@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_codes_without_a_declaration_are_refused(original, tmp_path, name, layout):
    folder = write_quantized(original(name), tmp_path, layout)
    assert relative_error(logits_of(folder), logits_of(original(name))) < 0.8
    edit_json(folder / "config.json", quantization_config=None)
    (folder / "hf_quant_config.json").unlink(missing_ok=True)
    with pytest.raises(InputError, match=r"F8_E4M3|U8|lacks the tensor .*\.weight\b"):
        opened(folder)


def test_a_declaration_must_fit_the_tensors(original, tmp_path):
    expert = "model.layers.1.mlp.experts.3.up_proj"
    folder = write_quantized(original("qwen3_moe"), tmp_path / "skipped", "ct_fp8_row", skip=[expert])
    with pytest.raises(InputError, match=f"{expert}.weight .* BF16"):
        opened(folder)
    folder = write_quantized(original("qwen3_moe"), tmp_path / "unscaled", "ct_fp8_row")
    with pytest.raises(InputError, match=f"lacks the tensor {expert}.weight_scale"):
        opened(edit_tensors(folder, {f"{expert}.weight_scale": None}))


@pytest.mark.parametrize("scale", [None, torch.tensor(torch.nan), torch.tensor(0.0)])
def test_an_experts_input_scale_is_checked(original, tmp_path, scale):
    folder = write_quantized(original("qwen3_moe"), tmp_path, "modelopt_nvfp4")
    assert logits_of(folder, Policy()).isfinite().all()
    name = "model.layers.1.mlp.experts.3.down_proj.input_scale"
    with pytest.raises(InputError, match=name):
        engine_of(edit_tensors(folder, {name: scale}), Policy())


@pytest.mark.parametrize(
    "tensor",
    [
        "model.layers.0.self_attn.q_proj.lora_A.weight",
        "model.layers.0.self_attn.q_proj.weight_scale",
        "model.layers.0.self_attn.o_proj.bias",
        "model.layers.2.mlp.gate.weight",
    ],
)
def test_a_stray_tensor_is_refused(copy_of, tensor):
    with pytest.raises(InputError, match=f"{tensor}, for which its config has no place"):
        engine_of(edit_tensors(copy_of("mixtral"), {tensor: torch.ones(8, 48)}))


def test_a_missing_expert_matrix_is_bad_input(copy_of):
    folder = edit_tensors(copy_of("qwen3_moe"), {"model.layers.0.mlp.experts.2.up_proj.weight": None})
    with pytest.raises(InputError, match="expert"):
        engine_of(folder)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("llama", "lm_head.weight"),
        ("llama", "model.layers.0.self_attn.rotary_emb.inv_freq"),
        ("gpt2", "transformer.h.0.attn.masked_bias"),
        ("qwen3_moe", "model.layers.2.eh_proj.weight"),
        ("qwen3_moe", "mtp.fc.weight"),
    ],
)
def test_tensors_that_change_nothing_are_accepted(original, copy_of, name, tensor):
    folder = copy_of(name)
    edit_tensors(
        folder,
        {tensor: load_file(folder / "model.safetensors").get("model.embed_tokens.weight", torch.ones(()))},
    )
    edit_json(folder / "config.json", num_nextn_predict_layers=1)
    assert torch.equal(logits_of(folder), logits_of(original(name)))


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("dynamic", {"rope_parameters": PLAIN_ROPE}, "rope"),
        ("yarn", {"rope_parameters": YARN | {"beta_fast": 16.0}}, "rope"),
        ("yarn", {"rope_parameters": YARN | {"attention_factor": 1.0}}, "rope"),
        ("mistral", {"sliding_window": None}, "window"),
        ("mixtral", {"llama_4_scaling": {"beta": 0.1}}, "llama_4_scaling"),
        ("mixtral", {"sliding_window": 64}, "window"),
        ("mixtral", {"rope_parameters": PLAIN_ROPE}, "rope"),
        ("mixtral", {"num_experts_per_tok": 1}, "num_experts_per_tok is 2 against 1"),
        ("gemma2", {"final_logit_softcapping": None}, "final_logit_softcapping"),
        ("gemma2", {"layer_types": ["full_attention"] * 2}, "layer 0"),
        ("gemma3_text", {"rope_parameters": None, "rope_local_base_freq": 5e4}, "rope"),
    ],
)
def test_a_config_that_computes_otherwise_is_refused(original, copy_of, name, change, words):
    edit_json((folder := copy_of(name)) / "config.json", **change)
    with pytest.raises(InputError, match=f"different models.*{words}"):
        require_same_model(opened(original(name)), opened(folder))


def test_a_quantized_copys_config_is_compared_too(original, tmp_path):
    folder = write_quantized(original("dynamic"), tmp_path, "ct_fp8_row")
    require_same_model(opened(original("dynamic")), opened(folder))
    edit_json(folder / "config.json", rope_parameters=PLAIN_ROPE)
    with pytest.raises(InputError, match="rope"):
        require_same_model(opened(original("dynamic")), opened(folder))


OLD_YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 1024, "beta_fast": 32}


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("yarn", {"rope_parameters": None, "rope_theta": 10000, "rope_scaling": OLD_YARN}),
        ("mixtral", {"rope_parameters": None, "rope_theta": 1e6, "head_dim": 8, "hidden_act": "swish"}),
        ("mixtral", {"sliding_window": 4096, "router_aux_loss_coef": 0.5, "attention_dropout": 0.1}),
        ("qwen3_moe", {"sliding_window": 8, "max_window_layers": 1, "mlp_only_layers": None}),
        ("gemma2", {"layer_types": None, "cache_implementation": "hybrid", "hidden_act": "gelu"}),
        ("gemma3_text", {"layer_types": None, "sliding_window_pattern": 2, "rope_parameters": None}),
    ],
)
def test_a_config_that_is_spelled_otherwise_is_accepted(original, copy_of, name, change):
    others = {"transformers_version": "4.44.0", "use_cache": False, "pad_token_id": 3, "unsloth_fixed": True}
    edit_json((folder := copy_of(name)) / "config.json", **change | others)
    require_same_model(opened(original(name)), opened(folder))
    assert torch.equal(logits_of(folder), logits_of(original(name)))


@pytest.fixture(scope="module")
def wrapper(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wrapper")
    text = DEFAULTS | SMALL | {"model_type": "mistral", "head_dim": 8, "initializer_range": 0.15}
    vision = {"model_type": "pixtral", "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "head_dim": 16, "image_size": 28, "patch_size": 14}
    config = transformers.AutoConfig.for_model(
        "mistral3", text_config=text, vision_config=vision, tie_word_embeddings=False
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        transformers.AutoModelForImageTextToText.from_config(config).bfloat16().save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def test_a_wrapper_runs_its_text_decoder_and_says_so(wrapper, tmp_path):
    folder = write_quantized(wrapper, tmp_path / "fp8", "ct_fp8_row")
    for run, plain in ((wrapper, wrapper), (folder, multiplied_out(wrapper, folder, tmp_path / "plain"))):
        reference = transformers.AutoModelForImageTextToText.from_pretrained(plain, dtype=torch.float32)
        assert relative_error(logits_of(run), expected_logits(reference)) < 1e-4
    many = {"prompts__texts": [f"Count to {index}." for index in range(96)], "generation__batch_size": 96}
    result = run_gate(
        wrapper, model__engine="transformers", policy__weights__down="fp8_int4", gate__name="quality", **many
    )
    assert result["verdict"] == "promote", result["summary"]
    assert any("was not judged" in note for note in result["notes"])


def test_a_wrapper_that_differs_outside_its_decoder_is_stopped(wrapper, tmp_path):
    def differences(ending):
        name = next(name for name in load_file(wrapper / "model.safetensors") if re.search(ending, name))
        folder = edit_tensors(
            shutil.copytree(wrapper, tmp_path, dirs_exist_ok=True), {name: torch.zeros_like}
        )
        result = run_gate(wrapper, model__engine="transformers", policy__checkpoint=str(folder))
        return [each["name"] for each in result["gates"]["artifact"]["differences"]]

    assert differences("vision_tower.*q_proj") == ["towers"]
    assert differences("language_model.*q_proj") == []


@pytest.mark.parametrize("layout", [None, "ct_fp8_row"])
@pytest.mark.parametrize(
    "policy", [Policy(), everywhere("nvfp4", head="row_fp8"), Policy(head="refined_fp8")]
)
def test_the_formats_size_is_the_own_engines(tmp_path, layout, policy):
    folder = write_checkpoint(tmp_path / "plain", hidden_size=384, intermediate_size=256, num_hidden_layers=1)
    folder = write_quantized(folder, tmp_path / "copy", layout) if layout else folder
    own = open_engine(folder, "cpu", policy).bytes_held
    assert engine_of(folder, policy).format_bytes == pytest.approx(own, rel=0.01)


@pytest.mark.slow
def test_the_engine_is_chosen_unless_it_is_named(original):
    chosen, usual = run_gate(original("gpt2")), run_gate(original("llama"))
    assert [each["model"]["engine"] for each in (chosen, usual)] == ["transformers", "gates"]
    assert ["transformers ran it" in " ".join(each["notes"]) for each in (chosen, usual)] == [True, False]
    with pytest.raises(InputError, match="model_type=gpt2"):
        run_gate(original("gpt2"), model__engine="gates")
    with pytest.raises(InputError, match="for_export applies only"):
        run_gate(original("gpt2"), policy__for_export=True)


@pytest.mark.parametrize("name", ["llama", "gemma2"])
@pytest.mark.parametrize("prefix", ["mtp.layers.0", "model.layers.2"])
@pytest.mark.slow
def test_a_lost_drafting_head_stops_a_promotion(copy_of, tmp_path, name, prefix):
    head = {f"{prefix}.{each}.weight": torch.ones(4, 4) for each in ("eh_proj", "enorm", "embed_tokens")}
    edit_json(edit_tensors(baseline := copy_of(name), head) / "config.json", num_nextn_predict_layers=1)

    def differences(dropped):
        folder = shutil.copytree(baseline, tmp_path / dropped)
        edit_tensors(folder, {f"{prefix}.{dropped}.weight": None})
        result = run_gate(baseline, policy__checkpoint=str(folder), generation__max_new_tokens=2)
        return result["verdict"], [each["name"] for each in result["gates"]["artifact"]["differences"]]

    assert differences("eh_proj") == ("reject", ["mtp"])
    assert differences("embed_tokens") == ("promote", [])


def test_no_kernel_is_taken_from_the_hub(original, monkeypatch):
    asked = []
    monkeypatch.setattr(
        transformers.PreTrainedModel, "set_use_kernels", lambda _, use, *a, **k: asked.append(use)
    )
    engine_of(original("llama"))
    assert asked == [False]


@pytest.mark.slow
def test_a_tower_under_an_unknown_name_is_compared_too(wrapper, monkeypatch, tmp_path):
    monkeypatch.setattr("gates.checkpoint.safetensors.folder.NOT_TEXT", re.compile("^no such tensor"))
    names = load_file(wrapper / "model.safetensors")
    for part, same in (("vision_tower", False), ("language_model", True)):
        name = next(name for name in names if part in name and "q_proj" in name)
        folder = edit_tensors(shutil.copytree(wrapper, tmp_path / part), {name: torch.zeros_like})
        assert (opened(folder).rest_fingerprint() == opened(wrapper).rest_fingerprint()) == same


def test_a_plain_mixer_must_be_excluded_too(tmp_path):
    sizes = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "head_dim": 8}
    kinds = ["linear_attention", "full_attention"]
    source = write_checkpoint(tmp_path / "plain", "qwen3_5_text", **SMALL, **sizes, layer_types=kinds)
    mixer = ["model.layers.0.linear_attn.out_proj"]
    for ignore, found in (("re:.*in_proj", ["exclusions"]), ("re:.*linear_attn", [])):
        folder = write_quantized(source, tmp_path / "fp8", "ct_fp8_row", mixer, ignore=["lm_head", ignore])
        assert [each["name"] for each in opened(folder).serving_issues] == found
