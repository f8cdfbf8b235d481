"""Every kernel compiles for every supported GPU and fits its shared memory, with no GPU at hand."""

import pytest
import torch
from support.driving import batch_of

from gates.formats.registry import BUILT_IN, find_format
from gates.kernels.contract import PAGE, Groups, LayerCache, Rotation
from gates.kernels.tiling import (
    fp8_experts_tiling_for,
    fp8_tiling_for,
    grouped_tiling_for,
    row_tiling_for,
    single_tiling_for,
    tiling_for,
    wide_grouped_tiling_for,
    wide_tiling_for,
)

triton = pytest.importorskip("triton", reason="Triton exists for Linux only")
pytest.importorskip("cuda.core", reason="cuda-core is installed on Linux only")

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource  # noqa: E402
from triton.runtime.jit import mangle_type  # noqa: E402

from gates.kernels import attention, e4m3, fp8, fp8_rows, linear, nvrtc, ops, overlap, routing, rows, stacks  # noqa: E402

# Bytes for one block, from the CUDA programming guide's table of compute capabilities.
SHARED_LIMITS = {80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448, 100: 232_448, 120: 101_376}


def reader(format, columns):
    return find_format(format).quantize(torch.zeros(1, columns)).reader


def cubin(kernel, format, out, columns, *, rows=1, gated=None, x_scaled=False, arch=90):
    tiling = tiling_for(format, out, columns, rows)
    constants = linear.constants(reader(format, columns), out, columns, gated, tiling, x_scaled)
    return bytes(nvrtc.compile_files(linear.SOURCES[kernel], constants, arch).code)


@pytest.mark.slow
@pytest.mark.parametrize("format", BUILT_IN)
def test_each_format_compiles(format):
    assert b"linear" in cubin("linear", format, 28672, 4096, gated="silu")
    assert b"linear" in cubin("linear", format, 301, 150, rows=33, arch=80)
    assert b"unpack" in cubin("unpack", format, 960, 576)


@pytest.mark.slow
@pytest.mark.parametrize("format", BUILT_IN)
def test_the_wide_kernel_compiles_and_fits(format):
    """Two blocks of 8 tiles by 128 rows leave the least room for its ring, which the source checks."""
    tiling = wide_tiling_for(4096, 14336, 256, multiprocessors=132)
    assert (tiling.rows, tiling.tiles, tiling.splits) == (128, 8, 2)
    assert tiling.shared_bytes <= SHARED_LIMITS[nvrtc.HOPPER]
    constants = linear.constants(reader(format, 14336), 4096, 14336, None, tiling, format == "row_fp8")
    assert b"arrange" in bytes(nvrtc.compile_files(linear.SOURCES["wide"], constants, nvrtc.HOPPER).code)


@pytest.mark.slow
@pytest.mark.parametrize(("format", "unit_bytes"), [("nvfp4", 576), ("tile_fp8", 1024)])
@pytest.mark.parametrize(("out", "columns"), [(28672, 4096), (4096, 14336), (6148, 5000)])
def test_the_kernel_of_one_row_compiles(format, unit_bytes, out, columns):
    tiling = row_tiling_for(unit_bytes, 0, out, columns)
    constants = linear.constants(reader(format, columns), out, columns, None, tiling, False)
    assert b"one_row" in bytes(nvrtc.compile_files(linear.SOURCES["one_row"], constants, nvrtc.HOPPER).code)


@pytest.mark.slow
@pytest.mark.parametrize("reader", ["Bf16", "Lossless12"])
def test_the_kernels_with_bf16_products_compile(reader):
    tilings = {"linear": tiling_for("bf16", 6144, 4096, 1), "wide": wide_tiling_for(6144, 4096, 128, 132)}
    for kernel, tiling in tilings.items():
        constants = linear.constants(reader, 6144, 4096, None, tiling, False, all_bf16=True)
        assert kernel.encode() in bytes(nvrtc.compile_files(linear.SOURCES[kernel], constants, 90).code)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reader", "grouped", "tiling"),
    [
        ("RowFp8", False, fp8_tiling_for(4096, 14336, 128, False)),
        ("TileFp8", True, fp8_tiling_for(4096, 14336, 2048, True)),
        ("BlockFp8", False, fp8_experts_tiling_for(16)),
    ],
)
def test_the_fp8_kernel_compiles_and_fits(reader, grouped, tiling):
    assert tiling.resident_blocks * tiling.shared_bytes <= SHARED_LIMITS[nvrtc.HOPPER]
    constants = linear.constants(reader, 4096, 14336, "silu", tiling, grouped)
    assert b"fp8" in bytes(nvrtc.compile_files(fp8.SOURCES, constants, nvrtc.HOPPER).code)


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "group", "dim"), [(89, 18, 256), (90, 4, 128), (120, 3, 64)])
def test_the_attention_over_an_fp8_cache_compiles(arch, group, dim):
    constants = attention.fp8_split_constants(0.1, 4096, 2, group, dim)
    assert b"fp8_split" in bytes(nvrtc.compile_files(attention.FP8_SPLIT_SOURCES, constants, arch).code)


@pytest.mark.slow
@pytest.mark.parametrize("arch", SHARED_LIMITS)
def test_each_cuda_kernel_compiles(arch):
    """Their shared memory is static, and the assembler refuses more than the 48 KB that every GPU has."""
    assert b"gather" in cubin("gather", "lossless12", 49152, 576, arch=arch)
    assert b"rescore" in cubin("rescore", "bf16", 128256, 4096, arch=arch)
    most_shared = cubin("linear", "row_fp8", 2048, 2048, rows=32, x_scaled=True, arch=arch)
    assert b"linear" in most_shared
    assert b"linear" in cubin("linear", "bf16", 4224, 2816, gated="gelu_tanh", arch=arch)
    assert b"bell" in bytes(nvrtc.compile_files(("noise.cu",), (), arch).code)
    assert b"read_all" in bytes(nvrtc.compile_files(("bandwidth.cu",), (("LOADS", 8),), arch).code)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "reader", "bits"),
    [
        (80, "Lossless12", 12),
        (86, "Fp32", 32),
        (89, "RowFp8", 8),
        (90, "Bf16", 16),
        (100, "Nvfp4", 4),
        (120, "Mxfp4", 4),
    ],
)
def test_the_kernels_of_experts_compile(arch, reader, bits):
    def compiled(name, out, columns, gated, tiling):
        defined = linear.constants(
            reader, out, columns, gated, tiling, reader == "RowFp8" and name == "grouped"
        )
        return bytes(nvrtc.compile_files(stacks.SOURCES[name], choice + defined, arch).code)

    choice = routing.constants(128, 8, normalized=arch > 89)
    assert b"combine" in bytes(nvrtc.compile_files(routing.SOURCES, choice, arch).code)
    assert b"grouped" in compiled("grouped", 1408, 2816, "gelu_tanh", grouped_tiling_for(bits, 2816, 4))
    if arch == nvrtc.HOPPER:
        assert b"wide_grouped" in compiled(
            "wide_grouped", 1408, 2816, "silu", wide_grouped_tiling_for(2816, 128)
        )
    assert b"single_gate_up" in compiled("single", 1536, 2048, "silu", single_tiling_for(bits, 2048, True, 8))
    assert b"single_down" in compiled("single", 2816, 704, None, single_tiling_for(bits, 704, False, 8))


@pytest.mark.parametrize(
    ("arch", "dim", "window", "fp8"),
    [
        *((arch, dim, None, False) for arch in SHARED_LIMITS for dim in (256, 512)),
        (80, 30, 8, False),
        (86, 64, None, True),
        (89, 80, 8, True),
    ],
)
def test_each_triton_launch_compiles_and_fits(arch, dim, window, fp8, monkeypatch):
    compiled = {}

    def compile_instead(kernel, *values, grid, warmup, **keywords):
        given = dict(zip(kernel.arg_names, values, strict=False)) | keywords
        fixed = {p.name: given[p.name] for p in kernel.params if p.is_constexpr or given[p.name] is None}
        types = {
            name: "constexpr" if name in fixed else mangle_type(given[name]) for name in kernel.arg_names
        }
        options = {name: value for name, value in keywords.items() if name not in kernel.arg_names}
        # As at a real launch: only aligned loads are staged in shared memory.
        aligned = {
            (p.num,): [["tt.divisibility", 16]] for p in kernel.params if torch.is_tensor(given[p.name])
        }
        binary = triton.compile(
            ASTSource(kernel, types, fixed, aligned), GPUTarget("cuda", arch, 32), options
        )
        assert binary.metadata.shared <= SHARED_LIMITS[arch], kernel.__name__
        assert options["enable_fp_fusion"] is True
        if kernel.__name__ == "_attend_prefill" and arch in (80, 90) and dim <= 256:
            assert given["KEYS"] == 64  # another number would change the bits of stored tokens
        compiled[kernel.__name__] = binary.asm["ptx"]

    monkeypatch.setattr(triton.JITFunction, "run", compile_instead)
    monkeypatch.setattr(overlap, "can_overlap", lambda device: arch >= 90)
    monkeypatch.setattr(e4m3, "architecture", lambda device: arch)
    monkeypatch.setattr(attention, "shared_limit", lambda device: SHARED_LIMITS[arch])
    x, pages = torch.zeros(2, 10 * dim), torch.zeros(1, 2, PAGE, dim).bfloat16()
    tokens, norm = torch.zeros(2, dtype=torch.int64), torch.ones(dim) if window else None
    ops.add_norm(x, x, x[0], 1e-5)
    ops.norm(x, x[0], 1e-5)
    ops.activate(x, "gelu_tanh" if window else "silu")
    ops.argmax(x)
    codes = pages.to(torch.float8_e4m3fn)
    cache = LayerCache(codes, codes, torch.ones(3, 2)) if fp8 else LayerCache(pages, pages)
    for prefill in (False, True):
        batch = batch_of(tokens, tokens.int()[:, None], prefill)
        angles = x[:, : dim // (4 if window else 2)]
        rotated = ops.rope_store(x, Rotation(angles, angles, norm, norm, 1e-6, bool(window)), batch, cache)
        ops.attend(rotated, batch, cache, window, dim**-0.5)

    overlapping = {"_add_norm", "_activate", "_best", "_rope_store", "_attend_split", "_merge_splits"}
    if (arch, dim) == (nvrtc.HOPPER, 256):
        rows.add_norm_rounded(x, x, x[0], 1e-5, fp8_rows.Scaling(grouped=True))
        fp8_rows.round_rows(x.bfloat16(), fp8_rows.Scaling())
        fp8_rows.round_rows(
            x.bfloat16(), fp8_rows.Scaling(stored=x[0]), Groups(tokens.int(), tokens.int(), 8)
        )
        overlapping.add("_round_rows")
    assert compiled.keys() == overlapping | {"_attend_prefill"}
    waiting = {name for name, ptx in compiled.items() if "griddepcontrol.wait" in ptx}
    assert waiting == (overlapping if arch >= 90 else set())
