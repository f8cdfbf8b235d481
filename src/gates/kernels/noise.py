"""Fills a tensor with random weights in one launch."""

import struct

import torch
from torch import Tensor

from gates.kernels.nvrtc import architecture, launch, load_kernel

THREADS = 256
VALUES_PER_THREAD = 8


def fill_words(words: Tensor, seed: int) -> None:
    _fill("words", words, seed)


def fill_bell(values: Tensor, seed: int, unit: float) -> None:
    _fill("bell", values, seed, int.from_bytes(struct.pack("<f", unit), "little"))


def _fill(name: str, out: Tensor, *arguments: int) -> None:
    with torch.cuda.device(out.device):
        kernel = load_kernel(name, ("noise.cu",), (), architecture(out.device))
        launch(
            kernel, -(-out.numel() // (THREADS * VALUES_PER_THREAD)), THREADS, out, out.numel(), *arguments
        )
