"""Seeded matrices for the tests of formats and kernels."""

import torch


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def rough_weight(out, columns, seed=0):
    """Rows and columns of uneven size, a row and a block of zeros, and an outlier."""
    weight = 0.02 * normal(out, columns, seed=seed) * normal(out, 1, seed=seed + 1).exp()
    weight *= (0.5 * normal(1, columns, seed=seed + 2)).exp()
    if out > 3:
        weight[1] = 0
        weight[2, :128] = 0
        weight[3, -1] = 30
    return weight.bfloat16()


def every_bf16(seed=None):
    """[256, 256]: all bit patterns, in order or shuffled."""
    order = (
        torch.arange(65536)
        if seed is None
        else torch.randperm(65536, generator=torch.Generator().manual_seed(seed))
    )
    return order.to(torch.int16).view(torch.bfloat16).view(256, 256)
