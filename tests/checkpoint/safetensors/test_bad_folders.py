import json
import math
import shutil

import pytest
import torch
from support.tiny import edit_json, open_path, write_checkpoint
from support.tiny_quantized import edit_tensors

from gates.checkpoint import open_checkpoint
from gates.common.errors import InputError
from gates.settings.model import ModelSettings

UP = "model.layers.1.mlp.up_proj"
INDEX = "model.safetensors.index.json"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"


@pytest.fixture
def sharded(tmp_path):
    return write_checkpoint(tmp_path / "sharded", shard_size="400KB")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "model_type=gpt2.*model.engine=transformers"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4.0}}, "rope_type=dynamic"),
        ({"rope_parameters": {"full_attention": {"rope_type": "default"}}}, "rope_parameters="),
        ({"hidden_act": "gelu"}, "hidden_act=gelu"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"rope_interleaved": True}, "rope_interleaved=True"),
        ({"is_causal": False}, "is_causal=False"),
        ({"model_type": "mistral", "layer_types": ["full_attention"] * 3}, "layer_types"),
        ({"num_key_value_heads": 4}, "no multiple of num_key_value_heads=4"),
        ({"hidden_size": "192"}, "hidden_size='192'"),
        ({"num_hidden_layers": 0}, "num_hidden_layers=0"),
        ({"rms_norm_eps": -1.0}, "rms_norm_eps"),
        ({"rope_parameters": {"rope_theta": 0.0}}, "rope_theta"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "config .* is not valid"),
        ({"eos_token_id": "end"}, "eos_token_id"),
        ({"num_hidden_layers": 4}, "lacks the tensor model.layers.3"),
        ({"num_hidden_layers": 2}, "holds the tensor model.layers.2.* and 8 more"),
        ({"intermediate_size": 256}, r"gate_proj.weight .* shape \[224, 192\].*\[256, 192\]"),
    ],
)
def test_a_config_is_refused_by_name(change, message, copy):
    edit_json(copy / "config.json", **change)
    with pytest.raises(InputError, match=message):
        open_path(copy)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lm_head.weight": None}, "lacks the tensor lm_head.weight"),
        ({"model.norm.weight": torch.ones(3)}, "model.norm.weight .* shape"),
        ({f"{UP}.bias": torch.ones(224)}, f"holds the tensor {UP}.bias"),
        ({f"{UP}.weight": lambda weight: weight.to(torch.int8)}, "stored as I8"),
        ({f"{UP}.weight": lambda weight: weight.to(torch.float8_e4m3fn)}, "stored as F8_E4M3"),
    ],
)
def test_a_tensor_is_refused_by_name(changes, message, copy):
    with pytest.raises(InputError, match=message):
        open_path(edit_tensors(copy, changes))


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, torch.finfo(torch.float32).max])
def test_a_matrix_that_is_not_finite_is_refused(value, copy, device):
    weight = torch.zeros(224, 192)
    weight[101, 77] = value
    with pytest.raises(InputError, match=f"{UP}.weight .* NaN or an infinity"):
        open_path(edit_tensors(copy, {f"{UP}.weight": weight})).matrix(UP, device)


def test_a_norm_that_is_not_finite_is_refused(copy, device):
    edit_tensors(copy, {"model.norm.weight": lambda norm: norm.index_fill(0, torch.tensor(191), math.nan)})
    with pytest.raises(InputError, match=r"model.norm.weight .* NaN"):
        open_path(copy).vector("model.norm.weight", device)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda shard: shard.unlink(), "is missing"),
        (lambda shard: shard.write_bytes(shard.read_bytes()[:-1]), "truncated"),
        (lambda shard: shard.write_bytes(shard.read_bytes()[:40]), "truncated"),
        (lambda shard: shard.write_bytes(b""), "truncated"),
        (lambda shard: shard.write_bytes(LFS_POINTER), "Git LFS pointer.*git lfs pull"),
        (lambda shard: torch.save({}, shard), "pickle"),
        (lambda shard: shutil.copy(min(shard.parent.glob("*.safetensors")), shard), "is in both"),
    ],
)
def test_a_bad_shard_is_named_on_opening(damage, message, sharded):
    shard = max(sharded.glob("*.safetensors"))
    damage(shard)
    with pytest.raises(InputError, match=message) as refusal:
        open_path(sharded)
    assert shard.name in str(refusal.value)


@pytest.mark.parametrize("absolute", [False, True])
def test_an_index_may_not_leave_its_folder(absolute, sharded, copy):
    outside = str(copy / "model.safetensors") if absolute else "../copy/model.safetensors"
    names = json.loads((sharded / INDEX).read_text())["weight_map"]
    edit_json(sharded / INDEX, weight_map=dict.fromkeys(names, outside))
    with pytest.raises(InputError, match="outside its folder"):
        open_path(sharded)


def test_pickles_are_not_loaded(copy):
    (copy / "model.safetensors").unlink()
    torch.save({}, copy / "pytorch_model.bin")
    with pytest.raises(InputError, match="never loaded"):
        open_path(copy)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", b'{"model_type": "lla', "not valid JSON"),
        ("config.json", b"[]", "JSON object"),
        ("adapter_config.json", b"{}", "PEFT adapter"),
        ("generation_config.json", b"", "not valid JSON"),
        ("tokenizer.json", LFS_POINTER, "Git LFS pointer"),
        ("tokenizer.json", b"{}", "Cannot load the tokenizer"),
    ],
)
def test_a_damaged_small_file_is_named(name, content, message, copy):
    (copy / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        open_path(copy).tokenizer()


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"APR\0" + bytes(60), "APR file"), (LFS_POINTER, "Git LFS pointer"), (b"", "not a GGUF file")],
)
def test_a_file_is_known_by_its_content(content, message, tmp_path):
    (tmp_path / "model.gguf").write_bytes(content)
    with pytest.raises(InputError, match=message):
        open_path(tmp_path / "model.gguf")


def test_paths_that_hold_no_model(original, tmp_path):
    for settings, message in [
        (ModelSettings(path=str(tmp_path / "absent")), "does not exist"),
        (ModelSettings(path="absent.gguf"), "does not exist"),
        (ModelSettings(path=str(tmp_path)), "has no config.json"),
        (ModelSettings(path=str(original / "model.safetensors")), "give the folder"),
        (ModelSettings(path=str(original), revision="v2"), "model.revision"),
        (ModelSettings(), "Set model.path"),
    ]:
        with pytest.raises(InputError, match=message):
            open_checkpoint(settings)
