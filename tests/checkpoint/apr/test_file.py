import math
import struct

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.apr_writer import NUMBERS, apr_bytes, encoded, sealed, write_apr
from support.tiny import open_path, write_variant

from gates.checkpoint import require_same_model
from gates.checkpoint.architecture import matrix_shapes, vector_sizes
from gates.common.errors import InputError

CPU = torch.device("cpu")
UP, QUERIES = "model.layers.1.mlp.up_proj", "model.layers.0.self_attn.q_proj"


def assert_same(source, converted):
    require_same_model(source, converted)
    for module in [*matrix_shapes(source.spec), "lm_head"]:
        assert torch.equal(converted.matrix(module, CPU).values, source.matrix(module, CPU).values)
    for name in vector_sizes(source.spec):
        assert torch.equal(converted.vector(name, CPU), source.vector(name, CPU))
    assert (converted.spec.tied_head, converted.end_tokens) == (source.spec.tied_head, {2})


def test_the_writer_gives_the_size_that_aprenders_tests_pin():
    tensors = {"bias": encoded(torch.ones(1), "F32")[0], "weights": encoded(torch.ones(8), "F32")[0]}
    assert len(apr_bytes({"name": "x" * 178}, tensors)) == 516


@pytest.mark.slow
@pytest.mark.parametrize("via_gguf", [False, True])
@pytest.mark.parametrize("variant", ["llama_tied", "llama_biases", "qwen2", "qwen3"])
def test_a_file_equals_its_source(variant, via_gguf, tmp_path):
    source = open_path(write_variant(tmp_path, variant))
    assert_same(source, open_path(write_apr(tmp_path, tmp_path / "any-name", via_gguf=via_gguf)))


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["single", "stacked", "gguf"])
@pytest.mark.parametrize("variant", ["mixtral", "qwen3_moe"])
def test_a_mixture_equals_its_source(variant, storage, tmp_path):
    source = open_path(write_variant(tmp_path, variant, sliding_window=None, old_names=storage != "stacked"))
    keys = {}
    if storage == "gguf":
        with pytest.raises(InputError, match=r"num_experts.*from its safetensors"):
            open_path(write_apr(tmp_path, tmp_path / "as-imported", via_gguf=True))
        keys = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
        keys["architecture"] = {"mixtral": "llama", "qwen3_moe": "qwen3moe"}[variant]
    assert_same(source, open_path(write_apr(tmp_path, tmp_path / "a", metadata=keys, via_gguf=bool(keys))))


@pytest.mark.parametrize(("kind", "inner"), [("Q8", 96), ("Q4", 96), ("Q4", 45), ("Q4_K", 45), ("Q4_K", 250)])
def test_an_expert_is_cut_from_its_stack_also_inside_a_block(kind, inner, tmp_path):
    sizes = {"moe_intermediate_size": inner, "hidden_size": 30, "num_hidden_layers": 1}
    write_variant(tmp_path, "qwen3_moe", old_names=False, **sizes)
    name = "model.layers.0.mlp.experts.down_proj"
    stack = load_file(tmp_path / "model.safetensors")[name]
    if kind == "Q4_K":
        blocks = np.random.default_rng(0).integers(0, 64, (-(-stack.numel() // 256), 144), np.uint8)
        values = torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q4_K)).flatten()
        entry, values = (NUMBERS[kind], stack.shape, blocks.tobytes()), values[: stack.numel()].view_as(stack)
    else:
        entry, values = encoded(stack, kind)
    checkpoint = open_path(write_apr(tmp_path, tmp_path / "a", tensors={name: entry}))
    for expert, expected in enumerate(values if inner == 96 else values.bfloat16().float()):
        weight = checkpoint.matrix(f"model.layers.0.mlp.experts.{expert}.down_proj", CPU)
        assert torch.equal(weight.dequantize(), expected)


def test_padding_that_repeats_a_token_does_not_move_it(original, tmp_path):
    tokens = sorted(known := open_path(original).vocabulary(), key=known.get)
    path = write_apr(original, tmp_path / "a", metadata={"tokenizer.vocabulary": [*tokens, tokens[0]]})
    assert open_path(path).vocabulary() == known


def test_older_spellings(original, tmp_path):
    weights = load_file(original / "model.safetensors")
    tensors = dict.fromkeys(weights) | {name.removeprefix("model."): each for name, each in weights.items()}
    keys = {"num_layers": None, "num_hidden_layers": 3, "num_kv_heads": None, "num_key_value_heads": 2}
    keys |= {"architecture": None, "model_type": "Mistral", "head_dim": None}
    assert_same(open_path(original), open_path(write_apr(original, tmp_path / "a", "F32", keys, tensors)))


@pytest.mark.parametrize("via_gguf", [False, True])
@pytest.mark.parametrize(("kind", "label"), [("F16", "bf16"), ("Q4", "apr_q4"), ("Q8", "apr_q8")])
def test_weights_equal_the_formats_formula(kind, label, via_gguf, original, tmp_path, device):
    checkpoint = open_path(write_apr(original, tmp_path / "a.apr", kind, via_gguf=via_gguf))
    for module in (UP, QUERIES, "lm_head"):
        _, values = encoded(load_file(original / "model.safetensors")[f"{module}.weight"], kind)
        weight = checkpoint.matrix(module, device)
        assert torch.equal(weight.dequantize().cpu(), values.bfloat16().float() if kind == "F16" else values)
        assert weight.label == checkpoint.quant_config.matrices[module].format == label


@pytest.mark.parametrize(("kind", "number"), [("Q4", 8), ("Q8", 9)])
def test_older_type_numbers_and_quantized_vectors(kind, number, original, tmp_path):
    (_, *rest), values = encoded(torch.linspace(0.5, 2, 192), kind)
    path = write_apr(original, tmp_path / "a", tensors={"model.norm.weight": (number, *rest)})
    assert torch.equal(open_path(path).vector("model.norm.weight", CPU), values)


def test_blocks_that_cross_rows_run_dequantized(tmp_path):
    write_variant(tmp_path, "llama_odd_sizes")
    checkpoint = open_path(write_apr(tmp_path, tmp_path / "a", "Q4"))
    _, values = encoded(load_file(tmp_path / "model.safetensors")[f"{UP}.weight"], "Q4")
    assert torch.equal(checkpoint.matrix(UP, CPU).values, values.bfloat16())
    assert "dequantized to bf16 (23 in APR_Q4)" in " ".join(checkpoint.notes)


@pytest.mark.parametrize("kind", ["Q4_K", "Q6_K"])
@pytest.mark.parametrize("count", [224, 224 * 192 // 256], ids=["rows padded", "flattened"])
def test_k_quants_equal_the_gguf_packages(kind, count, original, tmp_path):
    stored = gguf.GGMLQuantizationType[kind]
    blocks = np.random.default_rng(0).integers(0, 64, (count, gguf.GGML_QUANT_SIZES[stored][1]), np.uint8)
    tensors = {f"{UP}.weight": (NUMBERS[kind], (224, 192), blocks.tobytes())}
    weight = open_path(write_apr(original, tmp_path / "a", tensors=tensors)).matrix(UP, CPU)
    expected = torch.from_numpy(gguf.dequantize(blocks, stored)).view(224, -1)[:, :192]
    assert torch.equal(weight.values, expected.bfloat16())


def test_a_tied_head_that_was_quantized_alone_runs_as_stored(tmp_path):
    table = load_file(write_variant(tmp_path, "llama_tied") / "model.safetensors")[
        "model.embed_tokens.weight"
    ]
    entry, values = encoded(table, "Q4")
    checkpoint = open_path(write_apr(tmp_path, tmp_path / "a", tensors={"lm_head.weight": entry}))
    assert torch.equal(checkpoint.matrix("lm_head", CPU).dequantize(), values)
    assert torch.equal(checkpoint.matrix("model.embed_tokens", CPU).values, table)


NAN_SCALE = (129, (224, 192), struct.pack("<f", math.nan) + bytes(224 * 192))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"metadata": {"architecture": "whisper"}}, "architecture whisper"),
        ({"metadata": {"num_experts": 8}}, "no positive number for num_experts_per_tok"),
        ({"metadata": {"architecture": "granite"}}, "architecture granite"),
        ({"metadata": {"architecture": "qwen2", "num_experts": 8}}, "qwen2 has none"),
        ({"metadata": {"rope_theta": None}}, "no positive number for rope_theta"),
        ({"metadata": {"num_heads": "6"}}, "no positive number for num_heads"),
        ({"metadata": {"num_layers": 1 << 40}}, "more than its tensors hold"),
        ({"metadata": {"head_dim": 1 << 40}}, "more than its tensors hold"),
        ({"metadata": {"vocab_size": 1 << 40}}, "embed_tokens.weight .* shape"),
        ({"metadata": {"num_layers": 2}}, "holds the tensor model.layers.2"),
        ({"tensors": {f"{UP}.weight": None}}, f"lacks the tensor {UP}"),
        ({"tensors": {"lm_head.weight": torch.ones(192, 301)}}, "lm_head.weight .* shape"),
        ({"tensors": {f"{UP}.weight": NAN_SCALE}}, "NaN"),
        ({"tensors": {f"{UP}.weight": (6, (224, 192), bytes(224 * 192))}}, "type 6"),
        ({"tensors": {f"{UP}.weight": (8, (224, 192), bytes(224 * 6 * 34))}}, "not .* in APR_Q4"),
        ({"tensors": {"x": (0, (1 << 32, 1 << 32), b"")}}, "x has 0 bytes"),
        ({"tensors": {"x": (0, (0, 1 << 60), b"")}}, "x has 0 bytes"),
        ({"tensors": {"x": (0, (1,) * 9, bytes(4))}}, "9 dimensions"),
        *[({"flags": 1 << bit}, what) for bit, what in enumerate(["LZ4", "Zstd", "encrypted"])],
        ({"flags": 1 << 4}, "shard"),
        ({"flags": 1 << 11}, "column-major"),
    ],
)
def test_an_unknown_or_damaged_file_is_refused_by_name(change, message, original, tmp_path):
    with pytest.raises(InputError, match=message):
        open_path(write_apr(original, tmp_path / "a", **change)).matrix(UP, CPU)


def test_a_damaged_header_is_refused(original, tmp_path):
    path = write_apr(original, tmp_path / "a")
    data = path.read_bytes()
    (index_at,) = struct.unpack_from("<Q", data, 24)
    first_offset = index_at + 2 + len("lm_head.weight") + 2 + 16

    def with_bytes(at, content):
        return data[:at] + content + data[at + len(content) :]

    huge = [sealed(with_bytes(at, b"\xff" * 4)) for at in (8, 12, 20, 24, 32, 64, index_at, first_offset)]
    cut = [data[:size] for size in (4, 63, 100, index_at + 5, len(data) // 2, len(data) - 1)]
    flipped = [with_bytes(at, bytes([data[at] ^ 1])) for at in (7, 50, len(data) // 2)]
    for content in (*huge, *cut, *flipped, apr_bytes([], {})):
        path.write_bytes(content)
        with pytest.raises(InputError, match="truncated or damaged"):
            open_path(path)
    for content, version in ((sealed(with_bytes(4, b"\3")), "3.0"), (with_bytes(3, b"N"), "1")):
        path.write_bytes(content)
        with pytest.raises(InputError, match=f"of version {version}"):
            open_path(path)
