"""A folder's matrices under the decoder's names, whether it stores them alone, fused or stacked."""

from dataclasses import replace

import torch

from gates.checkpoint.quant_config import QuantConfig
from gates.checkpoint.safetensors.fused import part_of, splits_tiles
from gates.checkpoint.safetensors.layouts import Form, Layout, Plain, encoded_bits, read_encoded, read_matrix
from gates.checkpoint.safetensors.makers.base import Quantization
from gates.checkpoint.safetensors.names import Names
from gates.checkpoint.safetensors.scales import ScaleReader
from gates.checkpoint.safetensors.shards import Shards
from gates.checkpoint.spec import ModelSpec
from gates.checkpoint.tensors import FLOATS, Expected, require_finite
from gates.formats.base import Weight
from gates.formats.block_fp8 import BlockFp8
from gates.results.artifact import UNCHECKED, ArtifactDifference


class Matrices:
    """`shards` and `stacks` are as `unstacked` gives them."""

    def __init__(
        self,
        source: str,
        spec: ModelSpec,
        names: Names,
        shards: Shards,
        stacks: dict[str, str],
        quantization: Quantization,
    ) -> None:
        self._source, self._spec, self._shards = source, spec, shards
        self.places, self._sites = names.places(spec), spec.module_sites()
        self._shapes = {place.module: place.shape for place in self.places.values()}
        aliases: dict[str, list[str]] = {}
        self._passed_over: list[str] = []
        for module, place in self.places.items():
            stack = stacks.get(place.module)
            own = [
                place.module,
                *([stack, stack.rpartition(".")[0]] if stack else []),
                *names.aliases(module),
            ]
            aliases.setdefault(place.module, list(dict.fromkeys(own)))
            # A config's "Linear" takes in a router or a stack only in a version of the model where it is one.
            if (stack or module.endswith(".router")) and self._is_plain(place.module):
                if stack and quantization.demands_codes(own):
                    self._passed_over.append(stack)
                aliases[place.module] = []
        self._quantization = quantization.by_names(aliases, shards.entries)
        self._layouts = {module: self._quantization.layouts(module)[0] for module in self._shapes}
        self._by_row = {
            each.module for each in self.places.values() if splits_tiles(self._layouts[each.module], each)
        }

    def layout(self, module: str) -> Layout:
        return self._layouts[self.places[module].module]

    def form(self, module: str) -> Form:
        if (place := self.places[module]).module in self._by_row:
            return Form(BlockFp8.name, BlockFp8.bits)
        return self.layout(module).form(place.shape[1])

    def encoded_bits(self, module: str) -> float:
        place = self.places[module]
        return encoded_bits(self.layout(module), self._shards.entries, place.module, place.shape)

    def tensors(self) -> dict[str, Expected]:
        return {
            f"{module}.{part}": tensor
            for module, layout in self._layouts.items()
            for part, tensor in layout.tensors(self._shapes[module]).items()
        }

    def read(self, module: str, device: torch.device, encoded: bool = False) -> Weight:
        """`encoded` is as `Checkpoint.encoded`, for a matrix that is not fused with others."""
        place, layout = self.places[module], self.layout(module)
        if isinstance(layout, Plain):
            name = f"{place.module}.weight"
            # Rounded first, because the largest fp32 values are infinite in bf16.
            values = self._shards.read(name, device, (place.start, place.stop)).bfloat16()
            return layout.read({"weight": require_finite(values, name, self._source)}, place.shape)
        stored = {
            part: require_finite(
                self._shards.read(name := f"{place.module}.{part}", device), name, self._source
            )
            for part in layout.tensors(place.shape)
        }
        read = read_encoded if encoded and place.stop - place.start == place.shape[0] else read_matrix
        whole = read(layout, stored, place.shape, place.module, self._source)
        return part_of(whole, place, place.module in self._by_row)

    def read_scales(self) -> tuple[QuantConfig, tuple[ArtifactDifference, ...]]:
        """And how a server would run the matrices otherwise."""
        stored = {module: self.places[module].module for module in self._sites if module in self.places}
        sites = {name: self._sites[module] for module, name in stored.items()}
        reader = ScaleReader(self._quantization, self._shards, sites, self._shapes, self._source)
        quant_config = reader.quant_config(self._spec.heads, [each.kv_heads for each in self._spec.attention])
        matrices = {module: quant_config.matrices[name] for module, name in stored.items()}
        matrices |= {
            module: replace(matrices[module], format=BlockFp8.name)
            for module in stored
            if stored[module] in self._by_row
        }
        return replace(quant_config, matrices=matrices), (
            *reader.serving_issues(),
            *plain_stack_hazards(self._passed_over),
        )

    def _is_plain(self, module: str) -> bool:
        entry = self._shards.entries.get(f"{module}.weight")
        return entry is not None and entry.dtype in FLOATS


def plain_stack_hazards(passed_over: list[str]) -> tuple[ArtifactDifference, ...]:
    if not passed_over:
        return ()
    summary = (
        f"{passed_over[0]} is not quantized, and the config does not exempt it, so a server "
        "may read it as codes. Add the experts to the modules that the config ignores."
    )
    return ({"name": UNCHECKED, "summary": summary},)
