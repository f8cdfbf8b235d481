"""Batch-invariant GPU kernels, each beside its launcher.

`layout`, `packing` and `plan` import on any machine. The others need Triton and cuda-core.
"""
