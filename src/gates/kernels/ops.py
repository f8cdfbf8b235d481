"""`gates.engines.native.ops.Ops` on a GPU."""

from gates.kernels.argmax import argmax
from gates.kernels.attention import attend
from gates.kernels.rope import rope_store
from gates.kernels.rows import add_norm, swiglu

__all__ = ["add_norm", "argmax", "attend", "rope_store", "swiglu"]
