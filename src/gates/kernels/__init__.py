"""Batch-invariant GPU kernels, each beside its launcher.

`contract` and `tiling` import on any machine. The others need Triton and cuda-core.
"""
