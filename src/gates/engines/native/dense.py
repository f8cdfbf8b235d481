"""Matrix products in plain torch, from an fp32 copy of whatever a format decodes to."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gates.formats.base import Weight, join_rows, pad, spread
from gates.kernels.contract import guard_factor

# Torch's matmul picks its method by the number of rows, so decode always gives it this many.
# On two AVX2 cores, 4 rows take the time of one and 8 nearly twice that.
ROW_TILE = 4


class DenseMatrix:
    kernel = "torch_tiled"
    vendor_kernel = "torch_matmul"

    def __init__(self, parts: Sequence[Weight], bias: Tensor | None = None) -> None:
        self.values = join_rows([part.dequantize() for part in parts])  # [out, in]
        self.bias, self.device = bias, self.values.device
        self.nbytes = sum(part.nbytes for part in parts)

    def to_bf16(self) -> Tensor:
        return self.values.bfloat16()

    def rows(self, ids: Tensor) -> Tensor:
        return self.values[ids.clamp(min=0)]

    def vendor(self, x: Tensor, sizes: Sequence[int] = ()) -> Tensor:
        runs = (rows.to(torch.float32, copy=True) for rows in x.split(list(sizes or [len(x)])))
        products = [(self.values @ rows.T).T for rows in runs]  # a third faster than x @ values.T
        return self._add_bias(join_rows(products))

    def multiply(self, x: Tensor, x_scales: Tensor | None = None) -> Tensor:
        scaled = x.float() if x_scales is None else x.float() * spread(x_scales, x.shape[1])
        # cuBLAS also picks by the operand's alignment, so each tile gets memory of its own.
        products = [(self.values @ tile.clone().T).T for tile in pad(scaled, ROW_TILE).split(ROW_TILE)]
        return self._add_bias(join_rows(products)[: len(x)])

    def multiply_gated(self, x: Tensor, keep_halves: bool) -> None:
        return None

    def score(self, x: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        norms = guard_factor(torch.stack([row.double().norm() for row in x]).float())
        return self.multiply(x).gather(1, ids.clamp(min=0)[:, None]).flatten(), norms

    def rescore(
        self, x: Tensor, scores: Tensor, floors: Tensor, reach: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        best_case = scores if reach is None else scores + reach[0][:, None] * reach[1]
        # All rows are multiplied, since a product over fewer rows would have other bits.
        return torch.where(best_case < floors[:, None], scores, self.multiply(x))

    def _add_bias(self, product: Tensor) -> Tensor:
        return product if self.bias is None else product + self.bias
