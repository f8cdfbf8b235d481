"""`gates.engines.native.ops.Ops` on a GPU."""

import threading

from triton.runtime.cache import triton_key

from gates.kernels.argmax import argmax
from gates.kernels.attention import attend
from gates.kernels.rope import rope_store
from gates.kernels.routing import combine, route
from gates.kernels.rows import activate, add_norm, norm, soft_cap

__all__ = ["activate", "add_norm", "argmax", "attend", "combine", "norm", "rope_store", "route", "soft_cap"]

# Before its first launch, Triton hashes its own library for half a second. Weights can load meanwhile.
threading.Thread(target=triton_key).start()
