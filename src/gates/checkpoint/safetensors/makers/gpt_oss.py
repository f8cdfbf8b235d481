"""The MXFP4 of gpt-oss: stacked experts in blocks of 32 weights, and all else plain."""

import re

from gates.checkpoint.safetensors.layouts import Mx
from gates.checkpoint.safetensors.makers.base import Config, ModuleScheme, Quantization
from gates.checkpoint.safetensors.shards import Shards

_STACK = re.compile(r"(.+\.experts\.\w+_proj)_(blocks|scales)")


def parse(keys: Config) -> Quantization:
    return Quantization("MXFP4", lambda module: (ModuleScheme(Mx()), ModuleScheme()))


def with_usual_names(shards: Shards) -> Shards:
    """The same bytes as compressed-tensors would name and shape them."""
    entries = dict(shards.entries)
    for name, entry in shards.entries.items():
        if found := _STACK.fullmatch(name):
            usual, shape = f"{found[1]}.weight_scale", entry.shape
            if found[2] == "blocks" and len(shape) == 4:
                usual, shape = f"{found[1]}.weight_packed", (*shape[:2], shape[2] * shape[3])
            if usual not in entries:
                entries[usual] = entries.pop(name)._replace(shape=shape)
    return shards.showing(entries)
