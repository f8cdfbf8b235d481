"""Programmatic dependent launch for the Triton kernels: each starts under the one before it.

Before `wait`, a kernel may read only what no kernel of the same pass writes. A pass begins with `gather`,
which is launched without overlap, so that positions, page tables and weights are all settled by then.
single.cu explains its own exception.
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


@triton.jit
def prefetch(places: tl.tensor, OVERLAP: tl.constexpr) -> None:
    """Into L2, before `wait`. Afterwards a load from memory would queue behind the next matrix's weights."""
    if OVERLAP:
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [places], tl.int32, False, 1
        )


def overlapped(tensor: Tensor) -> dict[str, bool]:
    """Keyword arguments for a launch on this tensor's device."""
    return FUSED | dict.fromkeys(("OVERLAP", "launch_pdl"), can_overlap(tensor.device))
