"""A quantized matrix's input is rounded as ggml rounds it."""

import ctypes
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from support.driving import breakpoint_outputs, forced_logits, random_tokens, relative_error, same_bits
from support.gguf_writer import write_gguf
from support.planted import run_gate
from support.tiny import open_path, write_variant

from gates.common.errors import InputError
from gates.engines.registry import make_backend
from gates.formats.inputs import Q8_0, Q8_K
from gates.settings.model import ModelSettings
from gates.settings.side import SideSettings

CPU = torch.device("cpu")
ENGINES = ["gates", "transformers"]
TYPES = gguf.GGMLQuantizationType
SIZES = {"hidden_size": 256, "num_attention_heads": 4, "num_hidden_layers": 1}


def through_ggml(kind, x):
    """ggml's own reference code, from the library beside llama.cpp's programs."""
    program = shutil.which("llama-quantize") or pytest.skip("needs llama.cpp on the PATH")
    found = sorted(Path(program).resolve().parents[1].glob("*/libggml-base.*"))
    library = ctypes.CDLL(str(found[0])) if found else pytest.skip("needs ggml as a shared library")
    values, blocks, rounded = x.numpy(), np.zeros(x.nbytes, np.uint8), np.zeros(x.shape, np.float32)
    count = ctypes.c_int64(x.numel())
    getattr(library, f"quantize_row_{kind}_ref")(values.ctypes, blocks.ctypes, count)
    getattr(library, f"dequantize_row_{kind}")(blocks.ctypes, rounded.ctypes, count)
    return torch.from_numpy(rounded)


def through_package(kind, x):
    return torch.from_numpy(gguf.dequantize(gguf.quantize(x.numpy(), TYPES.Q8_0), TYPES.Q8_0))


@pytest.mark.parametrize(
    ("scheme", "kind", "reference"),
    [(Q8_0, "q8_0", through_package), (Q8_0, "q8_0", through_ggml), (Q8_K, "q8_K", through_ggml)],
)
def test_the_values_are_ggmls_but_for_ties(scheme, kind, reference, device):
    generator = torch.Generator().manual_seed(0)
    x = (torch.randn(64, 512, generator=generator) * torch.logspace(-3, 3, 64)[:, None]).bfloat16().float()
    x[3] = 0
    found, expected = scheme.round(x.to(device)).cpu(), reference(kind, x)
    blocks = x.double().unflatten(1, (-1, scheme.group))
    exact = (127 * blocks / blocks.abs().amax(2, keepdim=True)).flatten(1)
    tie = (exact % 1 - 0.5).abs() < 1e-4  # ggml's backends break these differently
    assert tie.float().mean() < 0.02
    torch.testing.assert_close(found[~tie], expected[~tie], rtol=1e-6, atol=0)
    assert scheme.round(torch.full((1, 512), torch.nan, device=device)).isnan().all()


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """q is in Q4_K, k in Q5_1, v in BF16, and all else in Q8_0, the tied head included."""
    folder = write_variant(tmp_path_factory.mktemp("mixed"), "llama_tied", **SIZES)
    rng = np.random.default_rng(0)
    k, v = (rng.normal(0, 0.1, (128, 256)).astype(np.float32) for _ in "kv")
    tensors = {
        "blk.0.attn_q.weight": (rng.integers(0, 16, (256, 144), np.uint8), "Q4_K"),
        "blk.0.attn_k.weight": (gguf.quantize(k, TYPES.Q5_1), "Q5_1"),
        "blk.0.attn_v.weight": (gguf.quantize(v, TYPES.BF16), "BF16"),
    }
    return write_gguf(folder, folder / "a.gguf", "Q8_0", tensors=tensors)


@pytest.fixture(scope="module")
def routed(tmp_path_factory):
    folder = write_variant(tmp_path_factory.mktemp("routed"), "qwen3_moe", num_hidden_layers=1)
    return write_gguf(folder, folder / "a.gguf", "Q8_0")


def engine_of(path, name, device, **policy):
    backend = make_backend(name)
    return backend.build(backend.open(ModelSettings(path=str(path))), SideSettings(**policy), device)


def in_blocks(x, size):
    blocks = x.bfloat16().double().unflatten(1, (-1, size))
    step = blocks.abs().amax(2, keepdim=True).float() / 127
    return ((blocks.float() / step).round() * (step.half().float() if size == 32 else step)).flatten(1)


@pytest.mark.parametrize("activations", ["stored", "bf16"])
@pytest.mark.parametrize("engine", ENGINES)
def test_each_matrix_rounds_its_input_by_its_own_type(engine, activations, mixed, device):
    seen = breakpoint_outputs(random_tokens(12), engine_of(mixed, engine, device, activations=activations))
    model = open_path(mixed)

    def product(module, op, layer, size):
        x = seen["decode", op, layer].cpu().flatten(0, -2)
        if size and activations == "stored":
            x = in_blocks(x, size)
            if device.type == "cuda" and engine == "gates":  # the kernels take their inputs in bf16
                x = x.bfloat16().float()
        return x @ model.matrix(module, CPU).dequantize().T

    sizes = {"q": 256, "k": 32, "v": None}
    expected = [product(f"model.layers.0.self_attn.{p}_proj", "attn_norm", 0, n) for p, n in sizes.items()]
    expected.append(product("lm_head", "final_norm", None, 32))
    found = [*seen["decode", "qkv", 0].split([256, 128, 128], -1), seen["decode", "logits", None]]
    assert max(map(relative_error, found, expected)) < 1e-5  # the rounding itself comes to 5e-3 or more


def test_both_engines_round_the_inputs_of_experts_and_not_of_the_router(routed, device):
    own, other = (engine_of(routed, name, device) for name in ENGINES)
    for engine in (own, other):
        schemes = {each.role: each.activations for each in engine.placements}
        assert (schemes["expert_gate_up"], schemes["expert_down"], schemes["router"]) == (
            "q8_0",
            "q8_0",
            "bf16",
        )
    tokens = random_tokens(12)
    given = breakpoint_outputs(tokens, own)
    unrounded = engine_of(routed, "gates", device, activations="bf16")
    near, far = (
        relative_error(breakpoint_outputs(tokens, each, given)[key], given[key])
        for each in (other, unrounded)
        for key in [("prefill", "experts", 0)]
    )
    assert far > 5e-3
    assert near < (1e-5 if device.type == "cpu" else 2e-2)


@pytest.mark.parametrize("file", ["mixed", "routed"])
def test_logits_have_the_same_bits_in_any_batch(file, device, request):
    engine = engine_of(request.getfixturevalue(file), "gates", device)
    sequences = [random_tokens(5 + 9 * index, seed=index) for index in range(7)]
    together = forced_logits(engine, sequences, 4)
    assert together.isfinite().all()
    for chosen in ([6], [3, 0], [5, 2, 1, 4, 6]):
        assert same_bits(forced_logits(engine, [sequences[i] for i in chosen], 4), together[chosen])


def test_tokens_that_were_saved_with_unrounded_inputs_must_be_saved_again(mixed, tmp_path):
    file, given = str(tmp_path / "tokens.json"), {"model__path": str(mixed)}
    unrounded = {"baseline__activations": "bf16", "policy__activations": "bf16"}
    run_gate(tmp_path, **given, **unrounded, gate__save_baseline_tokens=file)
    assert run_gate(tmp_path, **given, **unrounded, gate__baseline_tokens=file)["verdict"] == "promote"
    with pytest.raises(InputError, match=r"rounding of its activations.*gate.save_baseline_tokens"):
        run_gate(tmp_path, **given, gate__baseline_tokens=file)
