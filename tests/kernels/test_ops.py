"""The Triton kernels against the CPU path, on odd shapes."""

import pytest
import torch
from support.driving import batch_of, relative_error, same_bits
from support.weights import normal

from gates.engines.native import torch_ops
from gates.engines.native.ops import ops_for
from gates.kernels.contract import PAGE, LayerCache, Rotation

BF16 = 2**-7  # both sides round their results, and attention also its weights


def to_gpu(value):
    if hasattr(value, "_fields"):
        return type(value)(*map(to_gpu, value))
    return value.cuda() if isinstance(value, torch.Tensor) else value


def on_gpu(op, *arguments):
    return getattr(ops_for(torch.device("cuda")), op)(*map(to_gpu, arguments))


@pytest.fixture(params=["instructions", "bit operations"])
def e4m3_by(request, monkeypatch):
    if request.param == "bit operations":
        monkeypatch.setattr("gates.kernels.e4m3.architecture", lambda device: 80)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [150, 576, 4096])
def test_row_kernels(width):
    x, update, gain = normal(7, width), normal(7, width, seed=1), normal(width, seed=2)
    for name in ("silu", "gelu_tanh"):
        assert relative_error(on_gpu("activate", 5 * x, name), torch_ops.activate(5 * x, name)) < BF16
    assert relative_error(on_gpu("norm", x, gain, 0.5), torch_ops.norm(x, gain, 0.5)) < 1e-6
    total, normed = on_gpu("add_norm", x, update, gain, 0.5)
    assert same_bits(total, x + update)
    assert relative_error(normed, torch_ops.add_norm(x, update, gain, 0.5)[1]) < BF16
    assert same_bits(on_gpu("add_norm", x + update, None, gain, 0.5)[1], normed)


def test_a_soft_cap_does_not_hide_what_is_not_finite(device):
    capped = ops_for(device).soft_cap(torch.tensor([[0, 30, -1e9, torch.inf]], device=device), 30.0)
    assert capped[0].tolist() == pytest.approx([0, 22.847825, -30, torch.inf])


@pytest.mark.parametrize("vocab", [301, 128256])
def test_argmax_takes_the_lowest_id_and_flags_what_is_not_finite(vocab, device):
    logits = normal(7, vocab) - 10
    logits[0, [vocab - 1, 17, 200]] = 3
    logits[1, -1] = 3
    logits[2, 5], logits[2, -2] = -0.0, 0.0
    logits[3, -1], logits[4, 0], logits[5, 100] = torch.nan, torch.inf, -torch.inf
    logits[6] = -7
    assert ops_for(device).argmax(logits.to(device)).tolist() == [17, vocab - 1, 5, -1, -1, -1, 0]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window", "normed"),
    [
        (9, 3, 64, None, False),
        (5, 5, 30, 70, False),
        (18, 1, 80, None, True),
        (8, 2, 128, 3, True),
        (4, 2, 256, 100, True),
        (8, 1, 512, None, True),
    ],
)
def test_rope_and_attention_over_scattered_pages(heads, kv_heads, dim, window, normed):
    pages = 80
    angles = torch.arange(pages * PAGE)[:, None] * 100.0 ** -torch.linspace(
        0, 1, dim // (4 if dim == 80 else 2)
    )
    norms = [1 + 0.3 * normal(dim, seed=seed) if normed else None for seed in (1, 2)]
    rotation = Rotation(angles.cos(), angles.sin(), *norms, 1e-2, value_norm=dim > 128)
    cache = LayerCache(*torch.full((2, pages, kv_heads, PAGE, dim), torch.nan, dtype=torch.bfloat16))
    gpu_cache = to_gpu(cache)
    table = torch.randperm(pages, generator=torch.Generator().manual_seed(0)).int()[None]

    # Two chunks of prefill, then rows at the edges of pages and splits, each over that one sequence.
    decoded = torch.tensor([0, 15, 16, 63, 64, 128, 1200, 1201])
    for positions in (torch.arange(131), torch.arange(131, 1201), decoded):
        prefill = positions is not decoded
        batch = batch_of(positions, table if prefill else table.repeat(len(positions), 1), prefill)
        qkv = normal(len(positions), (heads + 2 * kv_heads) * dim, seed=len(positions))
        rotated = torch_ops.rope_store(qkv, rotation, batch, cache)
        gpu_rotated = on_gpu("rope_store", qkv, rotation, batch, gpu_cache)
        assert relative_error(gpu_rotated, rotated) < BF16
        values = gpu_cache.values.nan_to_num().cpu(), cache.values.nan_to_num()
        assert torch.allclose(*values, rtol=BF16) if rotation.value_norm else same_bits(*values)
        mixed = on_gpu("attend", gpu_rotated, batch, gpu_cache, window, dim**-0.5)
        assert relative_error(mixed, torch_ops.attend(rotated, batch, cache, window, dim**-0.5)) < BF16


@pytest.mark.gpu
def test_an_fp8_cache_holds_the_code_of_every_bf16_value(e4m3_by):
    every = torch.arange(1 << 16).to(torch.int16).view(torch.bfloat16).float().view(-1, 128)
    positions = torch.arange(len(every))
    batch = batch_of(positions, torch.arange(len(every) // PAGE).int()[None], True)
    rotation = Rotation(torch.ones(len(every), 32), torch.zeros(len(every), 32), None, None, 0.0)
    pool = torch.zeros(2, len(every) // PAGE, 2, PAGE, 64).to(torch.float8_e4m3fn)
    cache = LayerCache(*pool, torch.tensor([[1.0, 0.37]] * 3))
    gpu_cache = to_gpu(cache)
    qkv = torch.cat((normal(len(every), 256), every), dim=1)
    torch_ops.rope_store(qkv, rotation, batch, cache)
    on_gpu("rope_store", qkv, rotation, batch, gpu_cache)
    for found, expected in zip(gpu_cache[:2], cache[:2], strict=True):
        torch.testing.assert_close(found.cpu().float(), expected.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window"),
    [
        (9, 3, 64, None),
        (5, 5, 30, 70),
        (8, 1, 512, None),
        (8, 2, 128, 200),
        (22, 2, 128, None),
        (4, 2, 256, 5),
    ],
)
def test_attention_over_a_long_fp8_cache(heads, kv_heads, dim, window, e4m3_by):
    """The kernels round a softmax's weights block by block, so they differ by that rounding alone."""
    pool = (40 * normal(2 * 40 * kv_heads * PAGE, dim)).to(torch.float8_e4m3fn)
    scales = 0.01 + 0.02 * normal(3, kv_heads, seed=1).abs()
    cache = LayerCache(*pool.view(2, 40, kv_heads, PAGE, dim), scales)
    table = torch.randperm(40, generator=torch.Generator().manual_seed(0)).int()[None]
    for positions, prefill in ((torch.arange(300, 600), True), (torch.tensor([0, 127, 128, 639]), False)):
        batch = batch_of(positions, table if prefill else table.repeat(4, 1), prefill)
        rotated = normal(len(positions), (heads + kv_heads) * dim).bfloat16()
        expected = torch_ops.attend(rotated, batch, cache, window, dim**-0.5)
        assert relative_error(on_gpu("attend", rotated, batch, cache, window, dim**-0.5), expected) < 2**-4


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(9, 3, 64), (8, 2, 128), (22, 2, 128), (4, 2, 256)])
def test_decode_reads_only_its_window_of_an_fp8_cache(heads, kv_heads, dim, e4m3_by):
    """Within one split, the weights are rounded as on the CPU. Every token outside the window is NaN."""
    positions, window = torch.tensor([0, 7, 16, 41, 127, 250]), 40
    age = positions[:, None] - torch.arange(16 * PAGE)
    pool = 40 * normal(2 * 6 * 16 * PAGE * kv_heads, dim).view(2, 6, 16 * PAGE, kv_heads, dim)
    pool[:, (age < 0) | (age >= window)] = torch.nan
    pages = pool.view(2, 6 * 16, PAGE, kv_heads, dim).transpose(2, 3).contiguous().to(torch.float8_e4m3fn)
    cache = LayerCache(*pages, 0.01 + 0.02 * normal(3, kv_heads, seed=1).abs())
    batch = batch_of(positions, torch.arange(6 * 16).int().view(6, 16), False)
    inputs = normal(6, (heads + kv_heads) * dim).bfloat16(), batch, cache, window, dim**-0.5
    assert relative_error(on_gpu("attend", *inputs), torch_ops.attend(*inputs)) < BF16
