"""Batch-invariant GPU kernels, each beside its launcher. Only `layout` and `packing` import on any machine."""
