"""Seeded matrices for the tests of formats and kernels."""

import torch

from gates.formats.integers import BY_WIDTH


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


# A code's bits, the group, the scales' type, and whether there are zero points.
INTEGER_VARIANTS = [
    (4, None, torch.float32, True),
    (4, 32, torch.float16, False),
    (4, 32, torch.float32, True),
    (4, 64, torch.bfloat16, False),
    (4, 128, torch.float16, True),
    (8, None, torch.float16, True),
    (8, 32, torch.float16, False),
    (8, 32, torch.bfloat16, True),
    (8, 64, torch.float32, True),
    (8, 128, torch.bfloat16, False),
]


def stored_integers(rows, columns, width, group, dtype, zeros, seed=0, device="cpu"):
    """Any code with any zero point, and scales of both signs."""
    generator = torch.Generator().manual_seed(seed)
    groups = (rows, -(-columns // (group or columns)))
    codes, points = (
        torch.randint(1 << width, size, generator=generator).to(device) for size in ((rows, columns), groups)
    )
    scales = (torch.randn(groups, generator=generator) / 100).to(device, dtype)
    return BY_WIDTH[width].of(codes, scales, group, points if zeros else None)
