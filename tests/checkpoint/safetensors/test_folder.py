import json
import shutil

import pytest
import torch
from support.tiny import PLAIN_VARIANTS, edit_json, load_reference, open_path, write_checkpoint, write_variant
from support.tiny_quantized import edit_tensors

from gates.checkpoint import files, require_same_model
from gates.checkpoint.architecture import matrix_shapes, vector_sizes
from gates.common.errors import InputError

CPU = torch.device("cpu")
UP = "model.layers.1.mlp.up_proj"


@pytest.mark.slow
@pytest.mark.parametrize("variant", PLAIN_VARIANTS)
def test_tensors_rope_and_windows_equal_transformers(variant, tmp_path):
    checkpoint = open_path(write_variant(tmp_path, variant, shard_size="400KB"))
    reference, spec = load_reference(tmp_path), checkpoint.spec
    read = {f"{m}.weight": checkpoint.matrix(m, CPU).dequantize() for m in [*matrix_shapes(spec), "lm_head"]}
    read |= {name: checkpoint.vector(name, CPU) for name in vector_sizes(spec)}
    torch.testing.assert_close(read, dict(reference.state_dict()), rtol=0, atol=0)
    assert spec.attention[0].rope.frequencies == tuple(reference.model.rotary_emb.inv_freq.tolist())
    windows = {"mistral": (8, 8, 8), "qwen2_window_on": (None, 8, 8)}
    assert tuple(each.window for each in spec.attention) == windows.get(variant, (None, None, None))
    assert spec.tied_head == (variant == "llama_tied")
    assert checkpoint.notes == ()


def test_end_tokens_join_both_configs(copy):
    edit_json(copy / "generation_config.json", eos_token_id=[3, 7])
    assert open_path(copy).end_tokens == {2, 3, 7}


def test_a_folder_without_a_vocabulary_has_no_tokenizer(copy):
    (copy / "tokenizer.json").unlink()
    assert open_path(copy).tokenizer() is None


@pytest.mark.parametrize(("dtype", "label"), [(torch.float16, "fp16"), (torch.float32, "fp32")])
def test_wider_matrices_are_rounded_with_a_note(dtype, label, tmp_path):
    checkpoint = open_path(write_checkpoint(tmp_path, dtype=dtype))
    stored = load_reference(tmp_path).state_dict()
    assert torch.equal(checkpoint.matrix(UP, CPU).values, stored[f"{UP}.weight"].bfloat16())
    assert torch.equal(checkpoint.vector("model.norm.weight", CPU), stored["model.norm.weight"])
    assert f"rounded to bf16 (23 in {label})" in checkpoint.notes[0]


def test_a_stored_head_unties_only_if_it_differs(copy):
    edit_json(copy / "config.json", tie_word_embeddings=True)
    checkpoint = open_path(copy)
    assert torch.equal(checkpoint.matrix("lm_head", CPU).dequantize(), load_reference(copy).lm_head.weight)
    assert not checkpoint.spec.tied_head
    assert "ties the head" in checkpoint.notes[0]
    edit_tensors(copy, {"lm_head.weight": checkpoint.matrix("model.embed_tokens", CPU).values})
    assert open_path(copy).spec.tied_head


def test_an_old_rope_table_is_ignored(copy):
    edit_tensors(copy, {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16)})
    assert open_path(copy).notes == ()


def test_a_checkpoints_own_code_never_runs(copy, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda *_: "y")
    marker = copy / "ran"
    (copy / "own.py").write_text(f"open({str(marker)!r}, 'w')")
    edit_json(copy / "config.json", auto_map={"AutoConfig": "own.Config"})
    edit_json(copy / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Slow", "own.Fast"]})
    assert open_path(copy).tokenizer()("a").input_ids[0] == 1
    assert not marker.exists()


def test_the_fingerprint_follows_content_and_not_place(original, copy, monkeypatch):
    monkeypatch.setattr(files, "PIECE", 1 << 20)  # The weights take two pieces.
    seen = [open_path(original).fingerprint()]
    assert open_path(copy).fingerprint() == seen[0]
    for place in (500_000, -1):
        data = bytearray((copy / "model.safetensors").read_bytes())
        data[place] ^= 1
        (copy / "model.safetensors").write_bytes(data)
        seen.append(open_path(copy).fingerprint())
    for name, change in [
        ("config.json", {"rms_norm_eps": 0.1}),
        ("generation_config.json", {"eos_token_id": 3}),
    ]:
        edit_json(copy / name, **change)
        seen.append(open_path(copy).fingerprint())
    assert len(set(seen)) == 5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 2}, "3 and 2 layers"),
        ({"vocab_size": 280}, "vocab_size is 301 against 280, so one has no row for"),
        ({"intermediate_size": 64}, "intermediate_size is 224 against 64"),
        ({"rms_norm_eps": 1e-5}, "norm_eps"),
        ({"rope_theta": 500.0}, "rope_theta"),
        ({"family": "qwen2"}, "biases in qkv"),
        ({"family": "mistral", "sliding_window": 8}, "window of layer 0 is None against 8"),
    ],
)
def test_different_models_are_refused(change, message, original, tmp_path):
    with pytest.raises(InputError, match=f"different models: .*{message}"):
        require_same_model(open_path(original), open_path(write_checkpoint(tmp_path, **change)))


def test_a_tied_copy_is_the_same_model_until_its_tokens_move(original, tmp_path):
    other = write_checkpoint(tmp_path / "tied", tie_word_embeddings=True)
    require_same_model(open_path(original), open_path(other))
    moved = shutil.copytree(other, tmp_path / "moved")
    model = json.loads((moved / "tokenizer.json").read_text())["model"]
    model["vocab"]["x"], model["vocab"]["y"] = model["vocab"]["y"], model["vocab"]["x"]
    edit_json(moved / "tokenizer.json", model=model)
    with pytest.raises(InputError, match="the token 'x' has id"):
        require_same_model(open_path(original), open_path(moved))
