"""Reads packed matrices back one lane at a time, by the addresses and bit tricks of `operands.cuh`."""

import numpy as np
import pytest
import torch
from support.weights import INTEGER_VARIANTS, every_bf16, rough_weight, stored_integers

from gates.formats.lossless12 import Lossless12
from gates.formats.packing import can_fuse, pack
from gates.formats.registry import BUILT_IN, find_format
from gates.formats.tile_fp8 import TileFp8


def as_float(bf16_bits):
    return (np.asarray(bf16_bits, np.uint32) << 16).view(np.float32)


def e4m3(codes):
    return as_float(codes.view(np.int8).astype(np.int32) << 4 & 0x87F0) * np.float32(2.0**120)


def nibbles(word):
    return np.array([word >> (4 * (column // 2) + 16 * (column % 2)) & 15 for column in range(8)])


def operand(format, packed, tile, unit, lane, lower, half, group):
    data, g = packed.data[tile, unit].numpy(), lane // 4
    row_value = None if packed.row_values is None else packed.row_values[tile, 0, g, lower].numpy()
    codes = data[512 * lower + 16 * lane + 8 * half :][:8]

    def word(chunk):
        return int(chunk[:16].view(np.uint32)[2 * lower + half])

    if format == "row_fp8":
        return e4m3(codes) * row_value
    if format == "block_fp8":
        return e4m3(codes) * packed.block_values[tile, unit // 2, g, lower].numpy()
    if format == "tile_fp8":
        return e4m3(codes) * packed.block_values[tile, unit // 2, lower].numpy()
    if format == "fp8_int4":
        residual = as_float(nibbles(word(data[1024 + 16 * lane :])) | 0x4300) - 136
        return e4m3(codes) * row_value + residual * packed.block_values[tile, unit // 2, g, lower].numpy()
    if format in ("nvfp4", "mxfp4"):
        bits = word(data[16 * lane :])
        pairs = [*((bits << 32 | bits) >> turn for turn in (0, 3, 6)), (bits & 0x001B001B) * 0x4108]
        values = as_float([pair >> shift & 0x81C0 for pair in pairs for shift in (0, 16)]) * np.float32(
            2.0**126
        )
        if format == "mxfp4":
            scale = as_float(int(data[512 + 4 * g + 2 * half + lower]) << 7) * np.float32(2.0**-126)
            return values * scale * row_value
        return values * (e4m3(data[512 + lane // 2 * 4 + 2 * lower + half :][:1]) * row_value)
    if format in ("int4", "int8"):
        if format == "int4":
            values, addend = as_float(nibbles(word(data[16 * lane :])) | 0x4300), -136
        else:
            codes = codes[[0, 2, 1, 3, 4, 6, 5, 7]].astype(np.uint32)
            values, addend = as_float(codes & 0x7F | 0x4300) - as_float(codes & 0x80 | 0x4300), 0
        place = (tile, (64 * unit + 32 * half) // group if group else 0, g, lower)
        if packed.side is not None:
            addend = packed.side[place].item()
        return (values + addend) * (packed.block_values[place].item() if group else row_value)
    start, listed = divmod(packed.block_values[tile, unit].item(), 1 << 32)
    drops = word(packed.side[start + (listed % (1 << lane)).bit_count()].numpy()) if listed >> lane & 1 else 0
    signs, bases = word(data[1024 + 16 * lane :]), int(row_value) * 0x01010101
    first = (signs & 0x87878787) + bases - (drops << 3 & 0x78787878)
    second = ((signs << 4 | signs >> 28) & 0x87878787) + bases - (drops >> 1 & 0x78787878)
    return as_float(np.array([first, second], np.uint32).view(np.uint8).astype(np.uint32) << 8 | codes)


def read_back(format, packed, group=None):
    """[tiles, 2, 8, columns]."""
    tiles, units = packed.data.shape[:2]
    values = np.empty((tiles, 2, 8, units, 2, 4, 8), np.float32)
    for tile, lower, g, unit, half, t in np.ndindex(values.shape[:-1]):
        values[tile, lower, g, unit, half, t] = operand(
            format, packed, tile, unit, 4 * g + t, lower, half, group
        )
    return torch.from_numpy(values).flatten(3)


def assert_lanes_find(parts, gated):
    rows, group = parts[0].shape[0], getattr(parts[0], "group", None)
    values = read_back(parts[0].name, pack([[part] for part in parts], gated), group)
    halves = values.transpose(0, 1).flatten(1, 2) if gated else values.flatten(0, 2).unflatten(0, (2, rows))
    assert torch.equal(halves[:, :rows, :150], torch.stack([part.dequantize() for part in parts]))
    assert values.isfinite().all()  # padding meets zeros in x


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("format", [name for name in BUILT_IN if name != "bf16"])
def test_each_lane_finds_its_weights(format, gated):
    weights = [rough_weight(21 if gated else 24, 150, seed) * (1 + seed) for seed in (0, 4)]
    assert_lanes_find([find_format(format).quantize(weight) for weight in weights], gated)


@pytest.mark.parametrize("variant", INTEGER_VARIANTS, ids=str)
def test_each_lane_finds_a_checkpoints_integers(variant):
    assert_lanes_find([stored_integers(11, 150, *variant, seed=seed) for seed in (0, 1)], gated=True)


def test_lossless_packs_every_bit_pattern():
    weight = every_bf16(seed=3)
    values = read_back("lossless12", pack([[Lossless12.quantize(weight)]], False))
    assert torch.equal(values.flatten(0, 2).view(torch.int32) >> 16, weight.view(torch.int16).int())


def test_parts_that_one_launch_cannot_read_are_kept_apart():
    def parts(*formats, rows):
        return [[find_format(format).quantize(rough_weight(rows, 20))] for format in formats]

    assert can_fuse(parts("row_fp8", "row_fp8", rows=5))
    assert not can_fuse(parts("row_fp8", "bf16", rows=16))
    assert can_fuse(parts(TileFp8.name, TileFp8.name, rows=8))
    assert not can_fuse(parts(TileFp8.name, TileFp8.name, rows=12))


def test_integers_are_fused_only_with_their_own_variant():
    def parts(*variants):
        return [[stored_integers(8, 256, *variant)] for variant in variants]

    plain = (4, 128, torch.bfloat16, False)
    assert can_fuse(parts(plain, plain))
    for place, other in enumerate((8, 64, torch.float16, True)):
        assert not can_fuse(parts(plain, (*plain[:place], other, *plain[place + 1 :])))
