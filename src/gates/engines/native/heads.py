"""Output heads that do more than one matrix product. Each maps [rows, hidden] bf16 to [rows, vocab] fp32."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from gates.engines.native.linear import Matrix
from gates.engines.native.ops import Ops
from gates.formats.base import BLOCK, slabs
from gates.formats.block_fp8 import BlockFp8
from gates.formats.registry import REFINED_ROWS
from gates.kernels.contract import guard_factor

Head = Callable[[Tensor], Tensor]

# For each term of an fp32 sum, on matrix units that may truncate. `_certified` has the proof.
ROUNDING_PER_TERM = 2.0**-22


def _quantized_input(matrix: Matrix, x: Tensor) -> Tensor:
    """E4M3 codes are exact in bf16, so the products are those of an fp8 matrix unit."""
    quantized = BlockFp8.quantize(x)
    return matrix.multiply(quantized.codes.bfloat16(), quantized.scales)


def _refined(approximate: Matrix, exact: Matrix, x: Tensor) -> Tensor:
    """Rows that tie with the last of the top ones are scored again too."""
    scores = approximate.multiply(x)
    floors = scores.topk(min(REFINED_ROWS, scores.shape[1]), sorted=False).values.amin(1)
    return exact.rescore(x, scores, floors)


def _certified(approximate: Matrix, exact: Matrix, slack: Tensor, ops: Ops, x: Tensor) -> Tensor:
    """Its argmax is that of `exact.multiply`, for every finite input.

    For a row w of n weights with the quantized form q, let e be the bf16 kernel's score and a the FP8 one's.

    1. By Cauchy–Schwarz, |x·w − x·q| ≤ ‖x‖ ‖w − q‖.
    2. A product of two bf16 values is exact in fp32, and an addition is off by at most 2⁻²³ of the sum of all
       terms' sizes, even where it truncates. So with γ = (n + 128) · 2⁻²², |e − x·w| ≤ γ ‖x‖ ‖w‖ and
       |a − x·q| ≤ γ ‖x‖ ‖q‖. That is over twice what the additions need. The rest covers the block scales and
       the rounding of the bound itself.
    3. Therefore e ≤ a + ‖x‖ s, where s = ‖w − q‖ + γ (‖w‖ + ‖q‖) is the row's slack.
    4. The row with the highest a is scored from bf16. That gives a floor f for the best bf16 score.
    5. Every row with a + ‖x‖ s ≥ f is scored from bf16 too, in the bf16 head's own order of summation.
    6. Any other row has e < f and a < f, so it wins in neither head. Every row that wins or ties carries its
       exact score, so the argmax is the same, and so is the lowest id among ties.

    `guard_factor` covers underflow and overflow in ‖x‖ and s. The proof says nothing of the other logits, or
    of a baseline with `kernels=vendor`, which sums in another order.
    """
    scores = approximate.multiply(x)
    floors, norms = exact.score(x, ops.argmax(scores))
    return exact.rescore(x, scores, floors, (norms, slack))


def score_slack(weight: Tensor) -> Tensor:
    """For each row, a bound on |exact score − `block_fp8` score| / ‖x‖, as the kernels compute the two."""
    rounding = (weight.shape[1] + BLOCK) * ROUNDING_PER_TERM
    bounds = []
    for slab in slabs(weight):
        exact, approximate = slab.double(), BlockFp8.quantize(slab).dequantize().double()
        sizes = exact.norm(dim=1) + approximate.norm(dim=1)
        bounds.append((exact - approximate).norm(dim=1) + rounding * sizes)
    return guard_factor(torch.cat(bounds).float())


def make_head(format: str, matrices: Sequence[Matrix], slack: Callable[[], Tensor], ops: Ops) -> Head:
    """`matrices` are those of `HEAD_ONLY[format].matrices`."""
    if format == "w8a8_fp8":
        return partial(_quantized_input, matrices[0])
    if format == "refined_fp8":
        return partial(_refined, matrices[0], matrices[1])
    return partial(_certified, matrices[0], matrices[1], slack(), ops)
