"""Where a model's layers lie when one GPU cannot hold them. accelerate shares them out and connects them.

Weights in the host's memory are offloaded: each matrix goes to the run's GPU when it is multiplied.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from gates.common.text import GIB
from gates.engines.devices import HOST
from gates.engines.transformers.roles import Roles


@dataclass(frozen=True)
class Spread:
    device: torch.device
    """The run's. It takes the tokens, and runs all that is in no layer."""
    homes: Mapping[int | None, torch.device] = field(default_factory=dict)
    """By layer, with None for the other weights. Empty where all are on `device`."""

    @property
    def is_spread(self) -> bool:
        return any(home != self.device for home in self.homes.values())

    def home(self, layer: int | None) -> torch.device:
        return self.homes.get(layer, self.device)

    def runs_on(self, layer: int | None) -> torch.device:
        return self.device if layer is None or self.home(layer) == HOST else self.home(layer)

    def connect(self, model: Any, roles: Roles) -> None:
        """A layer on another GPU gets its inputs there, and hands its outputs back."""
        for layer in self.homes:
            if (device := self.runs_on(layer)) != self.device:
                from accelerate.hooks import AlignDevicesHook, add_hook_to_module

                hook = AlignDevicesHook(
                    device, io_same_device=True, skip_keys=model._skip_keys_device_placement
                )
                add_hook_to_module(model.get_submodule(f"{roles.layers}.{layer}"), hook)

    def note(self) -> str:
        shares: dict[torch.device, list[int | None]] = defaultdict(list)
        for layer, home in self.homes.items():
            shares[home].append(layer)
        places = (
            f"{_named(layers)} on {'the host' if home == HOST else home}" for home, layers in shares.items()
        )
        offloaded = f" A matrix on the host goes to {self.device} for each product." if HOST in shares else ""
        return f"The weights are spread: {'; '.join(places)}.{offloaded}"


def share_out(sizes: Counter[int | None], device: torch.device, rooms: Counter[torch.device]) -> Spread:
    """`rooms` has the bytes for weights on `device`, other GPUs and the host, and keeps what is left."""
    from accelerate import infer_auto_device_map

    gpus = [device, *(each for each in rooms if each not in (device, HOST))]
    devices: dict[int | str, torch.device] = {**dict(enumerate(gpus)), "cpu": HOST}
    layers = sorted(sizes, key=lambda layer: -1 if layer is None else layer)
    # accelerate sizes a weight by its type, which says nothing of codes and scales. So it gets their bytes.
    blocks = nn.ModuleList(_block(sizes[layer]) for layer in layers)
    limits = {key: max(rooms[each], 0) for key, each in devices.items()}
    found = infer_auto_device_map(blocks, limits, clean_result=False)  # type: ignore[arg-type]
    if "disk" in found.values():
        free = ", ".join(f"{limits[key] / GIB:.1f} GiB on {each}" for key, each in devices.items())
        raise MemoryError(
            f"This run needs about {sizes.total() / GIB:.1f} GiB for weights, and has room for {free}. "
            "Use a smaller model, or a machine with more memory."
        )
    homes = {layer: devices[found[str(index)]] for index, layer in enumerate(layers)}
    for layer, home in homes.items():
        rooms[home] -= sizes[layer]
    return Spread(device, homes)


def _block(nbytes: int) -> nn.Module:
    block = nn.Module()
    block.weight = nn.Parameter(torch.empty(nbytes, dtype=torch.uint8, device="meta"), requires_grad=False)
    return block


def _named(layers: list[int | None]) -> str:
    """Each device's are neighbours."""
    numbers = [layer for layer in layers if layer is not None]
    names = ["those outside the layers"] if None in layers else []
    if numbers:
        names.append(f"layers {numbers[0]} to {numbers[-1]}" if len(numbers) > 1 else f"layer {numbers[0]}")
    return " and ".join(names)
