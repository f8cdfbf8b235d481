"""Programmatic dependent launch for the Triton kernels: each starts under the one before it.

Before `wait`, a kernel may read only what no kernel of the same pass writes. A pass begins with `gather`,
which is launched without overlap, so that positions, page tables and weights are all settled by then.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from gates.kernels.nvrtc import can_overlap

FUSED = {"enable_fp_fusion": True}
"""For every launch. Whether a product and a sum round once decides bits, so it is not left to a default."""


@triton.jit
def let_next_start(OVERLAP: tl.constexpr) -> None:
    if OVERLAP:
        gdc_launch_dependents()


@triton.jit
def wait(OVERLAP: tl.constexpr) -> None:
    if OVERLAP:
        gdc_wait()


def overlapped(tensor: Tensor) -> dict[str, bool]:
    """Keyword arguments for a launch on this tensor's device."""
    return FUSED | dict.fromkeys(("OVERLAP", "launch_pdl"), can_overlap(tensor.device))
