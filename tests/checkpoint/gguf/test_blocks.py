"""ggml's blocks in torch, against the `gguf` package."""

import gguf
import pytest
import torch

from gates.checkpoint.gguf.blocks import DECODERS


@pytest.mark.parametrize("kind", DECODERS)
@pytest.mark.parametrize("count", [1, 200])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_any_bytes_decode_to_the_same_bits(kind, count, device):
    size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][1]
    blocks = torch.randint(256, (count, size), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    expected = torch.from_numpy(gguf.dequantize(blocks.numpy(), gguf.GGMLQuantizationType[kind]))
    actual = DECODERS[kind](blocks.to(device)).flatten(1).cpu()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
