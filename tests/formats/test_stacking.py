"""A stack of experts against each expert packed by itself, whose layout `test_packing.py` checks."""

import pytest
import torch
from support.driving import same_bits
from support.weights import INTEGER_VARIANTS, rough_weight, stored_integers

from gates.formats import stacking
from gates.formats.bf16 import Bf16
from gates.formats.exportable import codes_digest
from gates.formats.packing import pack
from gates.formats.registry import BUILT_IN, find_format
from gates.formats.stacking import can_stack, pack_stack, quantize_each


def assert_stacked(experts):
    assert can_stack([part for parts in experts for part in parts])
    stacked, alone = pack_stack(experts), [pack(parts, gated=len(parts) == 2) for parts in experts]
    if experts[0][0][0].name == "lossless12":  # one table of drops, with one spare entry at its end
        before = 0
        for index, each in enumerate(alone):
            side = each.side if index == len(alone) - 1 else each.side[:-1]
            alone[index] = each._replace(block_values=each.block_values + (before << 32), side=side)
            before += len(side)
    for whole, *pieces in zip(stacked, *alone, strict=True):
        assert (whole is None) == (pieces[0] is None)
        assert whole is None or (whole.is_contiguous() and torch.equal(whole, torch.cat(pieces)))


@pytest.mark.parametrize(("parts", "rows"), [(1, 21), (2, 21), (2, 136)])
@pytest.mark.parametrize("format", BUILT_IN)
def test_a_stack_holds_each_expert_in_turn(format, parts, rows):
    weights = [rough_weight(rows, 150, seed) * (1 + seed) for seed in range(3 * parts)]
    slabs = [[find_format(format).quantize(slab) for slab in weight.split(128)] for weight in weights]
    assert_stacked([slabs[start : start + parts] for start in range(0, len(slabs), parts)])


@pytest.mark.parametrize("variant", INTEGER_VARIANTS, ids=str)
def test_a_stack_holds_a_checkpoints_integers(variant):
    assert_stacked([[[stored_integers(11, 150, *variant, seed=seed)]] for seed in range(3)])


def test_experts_with_different_readers_do_not_stack():
    assert not can_stack([[stored_integers(11, 150, *variant)] for variant in INTEGER_VARIANTS[:2]])


@pytest.mark.parametrize("format", BUILT_IN)
def test_experts_quantized_together_get_the_codes_that_each_gets_alone(format, device, monkeypatch):
    monkeypatch.setattr(stacking, "SLAB_WEIGHTS", 3 * 133 * 150)
    weights = [rough_weight(133, 150, seed).to(device) * (1 + seed) for seed in range(5)]
    together = list(quantize_each(find_format(format), list(map(Bf16, weights))))
    for (found,), weight in zip(together, weights, strict=True):
        alone = find_format(format).quantize(weight)
        assert codes_digest([found]) == codes_digest([alone])
        assert same_bits(found.dequantize(), alone.dequantize())
    assert_stacked([[part] for part in together])
