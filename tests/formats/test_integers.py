"""`int8`, `int4` and `mxfp4` against compressed-tensors, and a checkpoint's variants against their makers."""

import gguf
import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import dequantize, fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams
from support.weights import normal, rough_weight

from gates.formats.integers import BY_WIDTH, Int4, Int8
from gates.formats.registry import expected_error, find_format


def library_parameters(weight, arguments):
    groups = weight.unflatten(1, (-1, arguments.group_size or weight.shape[1]))
    return calculate_qparams(groups.amin(2), groups.amax(2), arguments)


@pytest.mark.parametrize(
    ("format", "preset", "columns", "group"),
    [
        ("int8", "W8A8", 200, None),
        ("int4", "W4A16", 384, 128),
        ("int4", "W4A16", 576, 64),
        ("int4", "W4A16", 160, 32),
        ("mxfp4", "MXFP4A16", 160, 32),
    ],
)
def test_a_format_gives_the_weights_of_the_librarys_preset(format, preset, columns, group):
    arguments = preset_name_to_scheme(preset, ["Linear"]).weights.model_copy(update={"group_size": group})
    weight = rough_weight(133, columns)
    expected = fake_quantize(weight, *library_parameters(weight, arguments), arguments)
    for given in (weight, weight.float()):
        quantized = find_format(format).quantize(given)
        assert quantized.label == format
        assert torch.equal(quantized.dequantize().bfloat16(), expected)


@pytest.mark.parametrize("group", [None, 32, 64, 128])
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("width", BY_WIDTH)
def test_a_variant_has_the_librarys_values_and_a_tolerance_that_fits(width, symmetric, group):
    strategy = "group" if group else "channel"
    arguments = QuantizationArgs(num_bits=width, symmetric=symmetric, group_size=group, strategy=strategy)
    weight, middle = normal(16, 512).float(), 1 << width - 1
    scales, zeros = library_parameters(weight, arguments)
    span = group or 512
    codes = (weight / scales.repeat_interleave(span, 1) + zeros.repeat_interleave(span, 1)).round()
    codes = codes.clamp(-middle, middle - 1)
    stored = BY_WIDTH[width].of(codes + middle, scales, group, None if symmetric else zeros.int() + middle)
    assert torch.equal(stored.dequantize(), dequantize(codes, scales, zeros, arguments))
    assert torch.equal(stored.unsigned(), codes + middle)
    error = (stored.dequantize() - weight).norm() / weight.norm()
    assert 2 * error < expected_error(stored.label) < 8 * error


def test_negative_fp16_scales_give_ggufs_values():
    kind = gguf.GGMLQuantizationType.Q4_0
    data = gguf.quantize(normal(5, 96).float().numpy(), kind)
    blocks = torch.tensor(data).view(5, 3, 18)
    scales = blocks[..., :2].flatten(1).view(torch.float16)
    codes = torch.cat((blocks[..., 2:] & 15, blocks[..., 2:] >> 4), dim=2).flatten(1)
    assert (scales < 0).any()
    assert torch.equal(Int4.of(codes, scales, 32).dequantize(), torch.tensor(gguf.dequantize(data, kind)))


@pytest.mark.parametrize(
    ("format", "group", "columns", "zeros", "label"),
    [
        (Int4, 64, 576, False, "int4"),
        (Int4, 64, 512, False, "int4_g64"),
        (Int4, 128, 512, True, "int4_g128_zp"),
        (Int4, None, 512, False, "int4_row"),
        (Int4, None, 128, False, "int4"),
        (Int8, 512, 512, False, "int8"),
        (Int8, None, 512, True, "int8_row_zp"),
    ],
)
def test_only_the_policys_own_variant_has_its_name(format, group, columns, zeros, label):
    one = torch.ones(1, 1)
    stored = format.of(torch.ones(2, columns), one, group, one if zeros else None)
    assert stored.label == format.label_of(group, columns, zeros) == label


@pytest.mark.parametrize(("group", "dtype"), [(16, torch.float32), (96, torch.float32), (32, torch.float64)])
def test_a_variant_without_a_kernel_is_refused(group, dtype):
    with pytest.raises(ValueError, match="Dequantize them"):
        Int4.of(torch.ones(2, 192), torch.ones(1, 1, dtype=dtype), group)
