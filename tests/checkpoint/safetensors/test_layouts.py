import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support.tiny_quantized import LAYOUTS

from gates.checkpoint.safetensors.layouts import Fp4, Fp8, Plain
from gates.formats.bf16 import Dequantized
from gates.formats.row_fp8 import RowFp8

SHAPE = (200, 176)  # The last tiles are short.
VALUES = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0)).bfloat16()
WRITABLE = {
    "plain": Plain(),
    "hf_fp8": Fp8("weight_scale_inv", 128, 128),
    "hf_fp8_1x128": Fp8("weight_scale_inv", 1, 128),
    "ct_fp8_row": Fp8("weight_scale", 1),
    "modelopt_fp8": Fp8("weight_scale"),
    "ct_nvfp4": Fp4("weight_packed", "weight_global_scale", divides=True),
    "modelopt_nvfp4": Fp4("weight", "weight_scale_2", divides=False),
}


@pytest.mark.parametrize("name", WRITABLE)
def test_what_was_read_is_written_as_its_maker_stored_it(name, tmp_path):
    layout, path = WRITABLE[name], tmp_path / "a.safetensors"
    stored = {"weight": VALUES} if name == "plain" else LAYOUTS[name][0](VALUES)
    weight = layout.read(stored, SHAPE)
    save_file(layout.write(weight), path)
    written = load_file(path)
    assert written.keys() == stored.keys() == layout.tensors(SHAPE).keys()
    with safe_open(path, "pt") as file:
        for part, expected in layout.tensors(SHAPE).items():
            assert file.get_slice(part).get_dtype() in expected.dtypes
            assert written[part].shape in expected.shapes
            # A divisor goes through two reciprocals.
            tolerance = 2**-23 if part == "weight_global_scale" else 0
            torch.testing.assert_close(written[part].float(), stored[part].float(), rtol=tolerance, atol=0)
    assert torch.equal(layout.read(written, SHAPE).dequantize(), weight.dequantize())


@pytest.mark.parametrize(
    ("layout", "weight"),
    [
        *((layout, RowFp8.quantize(VALUES)) for name, layout in WRITABLE.items() if name != "ct_fp8_row"),
        (Plain(), Dequantized(VALUES, "gguf_q8_0")),
        (Fp8("weight_scale_inv", 32, 16), Dequantized(VALUES, "fp8_32x16")),
    ],
)
def test_a_layout_refuses_codes_that_it_cannot_hold(layout, weight):
    with pytest.raises(ValueError, match=r"cannot hold|has one scale"):
        layout.write(weight)
