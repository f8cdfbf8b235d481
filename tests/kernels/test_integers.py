"""The kernel on the integers and MXFP4 that a checkpoint may store, against float64 products."""

import pytest
import torch
from support.driving import relative_error, same_bits
from support.weights import INTEGER_VARIANTS, normal, stored_integers

from gates.formats.integers import BY_WIDTH
from gates.formats.mxfp4 import Mxfp4
from gates.kernels.tiling import tiling_for

pytest.importorskip("cuda.core", reason="cuda-core is installed on Linux only")

from gates.kernels import linear, nvrtc


@pytest.mark.slow
@pytest.mark.parametrize("variant", INTEGER_VARIANTS, ids=str)
def test_each_variant_compiles(variant):
    weight = stored_integers(1, 150, *variant)
    constants = linear.constants(weight.reader, 301, 150, None, tiling_for(weight.name, 301, 150, 1), False)
    assert b"linear" in bytes(nvrtc.compile_files(linear.SOURCES["linear"], constants, 80).code)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", INTEGER_VARIANTS, ids=str)
def test_products_are_right_and_have_the_same_bits_in_any_batch(variant):
    parts = [stored_integers(2052, 1110, *variant, seed=seed, device="cuda") for seed in (0, 1)]
    defined = torch.cat([part.dequantize() for part in parts])
    matrix = linear.PackedMatrix([[part] for part in parts], gated="silu" if variant[3] else None)
    x = normal(130, 1110, seed=5).bfloat16().cuda()
    together = matrix.multiply(x)
    assert relative_error(together, x.double() @ defined.double().T) < 2e-5
    for rows in (1, 17):
        assert same_bits(matrix.multiply(x[-rows:]), together[-rows:])
    assert torch.equal(matrix.to_bf16(), defined.bfloat16())


@pytest.mark.gpu
@pytest.mark.parametrize("variant", [(4, 32, torch.float16, False), (8, None, torch.float32, False)], ids=str)
def test_an_embeddings_rows_are_not_rounded(variant):
    weight, ids = stored_integers(301, 150, *variant, device="cuda"), torch.tensor([300, 0, 24]).cuda()
    assert torch.equal(linear.PackedMatrix([[weight]]).rows(ids), weight.dequantize()[ids])


def decoded(weight):
    return linear.PackedMatrix([[weight]]).multiply(torch.eye(weight.shape[1]).bfloat16().cuda()).T


@pytest.mark.gpu
@pytest.mark.parametrize("width", BY_WIDTH)
def test_the_kernel_decodes_every_code_with_every_zero_point(width):
    codes = torch.arange(1 << width).cuda()
    weight = BY_WIDTH[width].of(codes.repeat(len(codes), 1), torch.ones(1, 1).cuda(), None, codes[:, None])
    assert torch.equal(decoded(weight), (codes - codes[:, None]).float())


@pytest.mark.gpu
def test_the_kernel_decodes_every_mxfp4_code_with_every_finite_scale():
    exponents = torch.arange(253, dtype=torch.uint8).cuda()
    codes = torch.arange(256, dtype=torch.uint8).cuda()[::17].repeat(253, 2)
    weight = Mxfp4(codes, torch.stack((exponents, exponents.clamp(min=100) - 100), dim=1), 64)
    assert torch.equal(decoded(weight), weight.dequantize())
