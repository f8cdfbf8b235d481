import math
import shutil

import numpy as np
import pytest
import torch
from support.gguf_writer import write_gguf
from support.tiny import open_path, write_checkpoint, write_variant

from gates.checkpoint import require_same_model
from gates.checkpoint.architecture import matrix_shapes, vector_sizes
from gates.common.errors import InputError

gguf = pytest.importorskip("gguf")


CPU = torch.device("cpu")
UP, STORED_UP = "model.layers.1.mlp.up_proj", "blk.1.ffn_up.weight"


@pytest.mark.slow
@pytest.mark.parametrize(
    "variant",
    ["llama", "llama_tied", "llama_biases", "llama_llama3_rope", "llama_linear_rope", "qwen2", "qwen3"],
)
def test_a_bf16_file_equals_its_source(variant, tmp_path):
    source = open_path(write_variant(tmp_path, variant))
    converted = open_path(write_gguf(tmp_path, tmp_path / "any-name.bin"))
    require_same_model(source, converted)
    for module in [*matrix_shapes(source.spec), "lm_head"]:
        assert torch.equal(converted.matrix(module, CPU).values, source.matrix(module, CPU).values)
    for name in vector_sizes(source.spec):
        assert torch.equal(converted.vector(name, CPU), source.vector(name, CPU))
    assert converted.spec.tied_head == source.spec.tied_head
    assert (converted.context, converted.end_tokens, converted.notes) == (4096, {2}, ())


@pytest.mark.parametrize(
    ("kind", "label", "note"),
    [
        ("F32", "bf16", "rounded to bf16 (23 in fp32)"),
        ("F16", "bf16", "rounded to bf16 (23 in fp16)"),
        ("Q4_1", "gguf_q4_1", "run dequantized to bf16 (23 in Q4_1)"),
        ("Q5_0", "gguf_q5_0", "run dequantized to bf16 (23 in Q5_0)"),
    ],
)
def test_weights_equal_the_gguf_packages(kind, label, note, original, tmp_path, device):
    checkpoint = open_path(write_gguf(original, tmp_path / "a.gguf", kind))
    stored = gguf.GGMLQuantizationType[kind]
    for module in (UP, "model.layers.0.self_attn.q_proj", "model.layers.2.self_attn.k_proj", "lm_head"):
        source = open_path(original).matrix(module, CPU).dequantize().numpy()
        expected = torch.from_numpy(gguf.dequantize(gguf.quantize(source, stored), stored)).bfloat16()
        weight = checkpoint.matrix(module, device)
        assert torch.equal(weight.values, expected.to(device))
        assert weight.label == label
    assert note in " ".join(checkpoint.notes)


@pytest.mark.parametrize("kind", ["Q4_K", "Q5_K", "Q6_K"])
def test_k_quants_equal_the_gguf_packages(kind, tmp_path):
    stored = gguf.GGMLQuantizationType[kind]
    # The package cannot make these. Bytes below 64 are valid blocks with finite scales.
    blocks = np.random.default_rng(0).integers(0, 64, (224, gguf.GGML_QUANT_SIZES[stored][1]), np.uint8)
    write_checkpoint(tmp_path, hidden_size=256, num_attention_heads=4)
    checkpoint = open_path(write_gguf(tmp_path, tmp_path / "a.gguf", tensors={STORED_UP: (blocks, kind)}))
    weight = checkpoint.matrix(UP, CPU)
    assert torch.equal(weight.values, torch.from_numpy(gguf.dequantize(blocks, stored)).bfloat16())
    assert (weight.label, weight.stored_bytes) == (f"gguf_{kind.lower()}", blocks.nbytes)


def test_the_fingerprint_follows_content_and_not_name(original, tmp_path):
    path = write_gguf(original, tmp_path / "a.gguf")
    assert open_path(path).fingerprint() == open_path(shutil.copy(path, tmp_path / "b")).fingerprint()
    assert (
        open_path(path).fingerprint() != open_path(write_gguf(original, tmp_path / "c", "F16")).fingerprint()
    )


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "gemma2"}, {}, "architecture gemma2"),
        ({"llama.expert_count": 8}, {}, "llama.expert_used_count"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "rope.scaling.type=longrope"),
        ({"llama.rope.dimension_count": 16}, {}, "rope.dimension_count=16"),
        ({"llama.block_count": None}, {}, "llama.block_count"),
        ({"llama.block_count": 2}, {}, "holds the tensor blk.2"),
        ({"llama.block_count": 1 << 31}, {}, "num_hidden_layers=.* more than its tensors hold"),
        (
            {"llama.attention.key_length": 1 << 31, "llama.attention.value_length": None},
            {},
            "head_dim=.* more",
        ),
        ({}, {STORED_UP: None}, f"lacks the tensor {STORED_UP}"),
        ({}, {"token_embd.weight": None}, "lacks the tensor token_embd"),
        ({}, {STORED_UP: torch.ones(192, 224)}, f"{STORED_UP} .* shape"),
        ({}, {STORED_UP: (np.zeros((224, 192), np.int8), "I8")}, f"{STORED_UP} .* type I8"),
        ({}, {STORED_UP: torch.full((224, 192), math.inf)}, f"{STORED_UP} .* infinity"),
        ({}, {STORED_UP: (np.full((224, 6 * 34), 255, np.uint8), "Q8_0")}, f"{STORED_UP} .* NaN"),
        ({}, {"rope_freqs.weight": torch.zeros(16)}, "rope_freqs.weight .* positive"),
    ],
)
def test_an_unknown_or_damaged_file_is_refused_by_name(metadata, tensors, message, original, tmp_path):
    path = write_gguf(original, tmp_path / "a.gguf", metadata=metadata, tensors=tensors)
    with pytest.raises(InputError, match=message):
        open_path(path).matrix(UP, CPU)


def test_a_file_cut_anywhere_is_refused(original, tmp_path):
    data = write_gguf(original, tmp_path / "a.gguf", "Q8_0").read_bytes()
    for size in (4, 7, 24, 100, 3000, 5000, 7000, len(data) // 2, len(data) - 1):
        (tmp_path / "cut").write_bytes(data[:size])
        with pytest.raises(InputError, match="truncated or damaged"):
            open_path(tmp_path / "cut")


def test_a_damaged_count_ends_at_the_files_end(original, tmp_path):
    path = write_gguf(original, tmp_path / "a.gguf")
    data = bytearray(path.read_bytes()[:20_000])
    key = b"tokenizer.ggml.token_type"
    data[data.index(key) + len(key) + 8 + 6] = 1  # After two type codes, a high byte of the array's length.
    path.write_bytes(data)
    with pytest.raises(InputError, match="truncated or damaged"):
        open_path(path)


def test_a_folder_of_gguf_files_points_to_one(original, tmp_path):
    write_gguf(original, tmp_path / "a.gguf")
    with pytest.raises(InputError, match=r"name it, such as .*a\.gguf"):
        open_path(tmp_path)
