"""A folder's tensors, of any family: the weight that each belongs to, and the values of quantized ones."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gates.checkpoint.quant_config import QuantConfig
from gates.checkpoint.safetensors.layouts import CODES, Fp8, Layout, Plain, Shape, encoded_bits, read_encoded
from gates.checkpoint.safetensors.makers.base import Quantization
from gates.checkpoint.safetensors.makers.gpt_oss import with_usual_names
from gates.checkpoint.safetensors.matrices import plain_stack_hazards
from gates.checkpoint.safetensors.scales import ScaleReader, is_scale, zero_biases
from gates.checkpoint.safetensors.shards import Entry, Shards
from gates.checkpoint.safetensors.stacks import unstacked
from gates.checkpoint.safetensors.wrappers import NOT_TEXT
from gates.checkpoint.spec import Site
from gates.checkpoint.tensors import FLOATS, Expected, require_finite, require_tensors
from gates.common.errors import InputError
from gates.engines.transformers.configs import layer_configs
from gates.engines.transformers.names import EXPERT, find_targets, stack_names, stacked
from gates.engines.transformers.roles import Roles
from gates.engines.transformers.unread import Source, Unread
from gates.formats.base import Weight
from gates.results.artifact import ArtifactDifference

NO_ROLE: Site = ("none", None)

_CPU = torch.device("cpu")
_VALUES = (*FLOATS, "F64")
# Tables and masks that transformers once saved, and now computes.
_OLD_BUFFER = re.compile(r"\.(inv_freq|position_ids|causal_mask|(attn|attention)\.(masked_)?bias)$")
# What drafts further tokens, which the model itself then verifies.
_DRAFT = re.compile(r"(^|\.)mtp(_\w+)?\.")
_DRAFT_LAYERS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


class StoredTensors:
    """Opening checks each tensor's type against the config, and each scale. No weight is read."""

    def __init__(
        self, source: str, shards: Shards, quantization: Quantization, skeleton: Any, roles: Roles
    ) -> None:
        self._files = with_usual_names(shards)
        shards, self._stacks = self._unstacked()
        self._source, self._shards, self._text = source, shards, skeleton.config.get_text_config(decoder=True)
        self._shapes = {
            name.rpartition(".")[0]: (entry.shape[0], entry.shape[1])
            for name, entry in shards.entries.items()
            if name.rpartition(".")[2] in CODES and len(entry.shape) == 2
        }
        # A header may give an empty tensor any other size, at no cost in bytes.
        if empty := [m for m, shape in self._shapes.items() if 0 in shape and not self._is_plain(m)]:
            raise InputError(
                f"{empty[0]} in {source} holds no codes. Download or export the checkpoint again."
            )
        self._targets = targets = find_targets(
            skeleton, [*shards.entries, *(f"{m}.weight" for m in self._shapes)]
        )
        self._gathered = self._gather(skeleton)
        """A single expert's module -> the stack that transformers takes in its place."""
        targets |= find_targets(skeleton, set(self._gathered.values()))
        targets |= {f"{module}.weight": targets[stack] for module, stack in self._gathered.items()}
        parameters = skeleton.named_parameters(remove_duplicate=False)
        self._matrices = {name for name, each in parameters if each.ndim > 1 and each.is_floating_point()}
        self.weights = {m: targets[f"{m}.weight"] for m in self._shapes if f"{m}.weight" in targets}
        """A matrix's module on disk -> the weight that transformers loads it into. Experts share theirs."""
        self._quantization = self._by_either_name(quantization)
        sites = {matrix.name: (matrix.role, matrix.layer) for matrix in roles.matrices}
        if (
            head := skeleton.get_output_embeddings()
        ) and head.weight is skeleton.get_input_embeddings().weight:
            # A config need not name a tied head that is stored all the same.
            coded = {self.weights.get(module) for module in self._shapes if not self._is_plain(module)}
            sites = {name: site for name, site in sites.items() if site[0] != "head" or name in coded}
        self._sites: dict[str, Site] = {m: sites[name] for m, name in self.weights.items() if name in sites}
        self._layouts = self._quantized_layouts()
        self._parts = {
            f"{module}.{part}"
            for module, (layout, shape) in self._layouts.items()
            for part in layout.tensors(shape)
        }
        # transformers would take any codes for values.
        floats = {name for name, values in skeleton.state_dict().items() if values.is_floating_point()}
        plain = (name for name in shards.entries if name not in self._parts and targets.get(name) in floats)
        self._require({name: Expected(_VALUES, (shards.entries[name].shape,)) for name in plain})
        if quantization.maker and not self._layouts:
            raise InputError(
                f"{source} declares {quantization.maker} quantization, but none of its weights is "
                "quantized. Export it with compressed weights, or remove the declaration."
            )

        self.forms = [layout.form(columns) for layout, (_, columns) in self._layouts.values()]
        """That of each quantized matrix."""
        turned = {matrix.name for matrix in roles.matrices if matrix.transposed}
        self._turned = {m for m, name in self.weights.items() if self._is_out_by_in(m) and name in turned}
        """The modules that are stored as [out, in], and that transformers takes as [in, out]."""
        others = (m for m in self._layouts if self.weights.get(m, "").startswith(f"{roles.layers}."))
        self.quant_config, self.serving_issues = self._read_scales(self._sites)
        self.quantized_without_role, serving_issues = self._read_scales(
            {module: NO_ROLE for module in others if module not in self._sites}
        )
        self.serving_issues += serving_issues + plain_stack_hazards(self._passed_over(quantization))

    def tensors(self, quant_config: Callable[[], QuantConfig]) -> dict[str, Tensor]:
        """By their names on disk, a quantized matrix as one `weight`. Only vectors and buffers are read."""
        tensors: dict[str, Tensor] = {}
        for name in self._shards.entries.keys() - self._parts:
            read_now = name in self._targets and self._targets[name] not in self._matrices
            tensors[name] = self._shards.read(name, _CPU) if read_now else self._plain(name)
        for module, (layout, shape) in self._layouts.items():
            nbytes = round(math.prod(shape) * encoded_bits(layout, self._shards.entries, module, shape) / 8)
            weight = Unread(
                Source(partial(self._read_codes, module, quant_config), nbytes, coded=True), shape
            )
            tensors[f"{module}.weight"] = (
                weight.T if module in self._turned and module not in self._gathered else weight
            )
        stacks: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for module, stack in self._gathered.items():
            stacks[stack][module] = tensors.pop(f"{module}.weight")
        for stack, matrices in stacks.items():
            tensors[stack] = stacked(matrices, self._source)
            if not self._turned.isdisjoint(matrices):
                tensors[stack] = tensors[stack].transpose(1, 2)
        return tensors

    def _plain(self, name: str) -> Tensor:
        dtype, shape = self._shards.entries[name].dtype, self._shards.entries[name].shape
        width = 2 if dtype in ("BF16", "F16") else 4
        return Unread(Source(partial(self._read_values, name), width * math.prod(shape)), shape)

    def _read_values(self, name: str, device: torch.device) -> Tensor:
        values = self._shards.read(name, device)
        values = values.float() if values.dtype == torch.float64 else values
        return require_finite(values, name, self._source) if values.numel() else values

    def _read_codes(
        self, module: str, quant_config: Callable[[], QuantConfig], device: torch.device
    ) -> Weight:
        layout, shape = self._layouts[module]
        stored = {
            part: require_finite(self._shards.read(name := f"{module}.{part}", device), name, self._source)
            for part in layout.tensors(shape)
        }
        return quant_config().fused(module, read_encoded(layout, stored, shape, module, self._source))

    def require_placed(self, unplaced: Iterable[str]) -> None:
        """Of the tensors that transformers found no place for, none is meant to change the text's logits."""
        drafts = max(getattr(self._text, key, None) or 0 for key in _DRAFT_LAYERS)
        draft_layers = [f"layers.{self._text.num_hidden_layers + index}." for index in range(drafts)]
        unplaced = set(unplaced).difference(zero_biases(self._quantization, self._shards))
        stray = [
            name
            for name in unplaced
            if not (is_scale(name) or any(each.search(name) for each in (_OLD_BUFFER, _DRAFT, NOT_TEXT)))
            and not any(layer in name for layer in draft_layers)
        ]
        require_tensors({}, dict.fromkeys(stray, Entry(Path(), "", ())), (), self._source)

    def _unstacked(self) -> tuple[Shards, dict[str, str]]:
        """Codes expert by expert. transformers takes plain stacks and all biases as they are."""
        biases = {name: each for name, each in self._files.entries.items() if name.endswith("_bias")}
        others = self._files.showing({n: each for n, each in self._files.entries.items() if n not in biases})
        shards, stacks = unstacked(others, only=lambda stack: not self._is_plain_stack(stack))
        return shards.showing(shards.entries | biases), stacks

    def _gather(self, skeleton: Any) -> dict[str, str]:
        """transformers stacks single experts only for the families that were first published so."""
        loose = (m for m in self._shapes if EXPERT.search(m) and f"{m}.weight" not in self._targets)
        names = {module: stack_names(module, self._stacks) for module in loose}
        targets = find_targets(skeleton, {name for each in names.values() for name in each})
        gathered = {}
        for module, each in names.items():
            if stack := next((name for name in each if name in targets), None):
                experts = skeleton.get_submodule(targets[stack].rpartition(".")[0])
                # gpt-oss interleaves the rows of gate and up.
                fits = module in self._stacks or getattr(experts, "is_concatenated", True)
                if fits and stack not in self._shards.entries:
                    gathered[module] = stack
        return gathered

    def _is_out_by_in(self, module: str) -> bool:
        """Otherwise it lies as transformers has it. GPTQ and AWQ store GPT-2's matrices as they store any."""
        if module in self._stacks and module in self._layouts:
            return not isinstance(self._layouts[module][0], Fp8)
        return module in self._gathered or f"{module}.qweight" in self._parts

    def _is_plain_stack(self, stack: str) -> bool:
        entry = self._files.entries.get(stack) or self._files.entries.get(f"{stack}.weight")
        return entry is not None and entry.dtype in _VALUES

    def _passed_over(self, quantization: Quantization) -> list[str]:
        """The plain stacks of experts that the config does not exempt."""
        _, stacks = unstacked(self._files, only=self._is_plain_stack)
        names = ((module, stack, stack.rpartition(".")[0]) for module, stack in stacks.items())
        return [each[1] for each in names if quantization.demands_codes(each)]

    def _by_either_name(self, quantization: Quantization) -> Quantization:
        """A config names a module as it is on disk, or as transformers has it. In wrappers they differ."""

        def named(module: str) -> str:
            names = [module, self.weights.get(module, module).removesuffix(".weight")]
            if stack := self._stacks.get(module):
                names += [stack, stack.rpartition(".")[0]]
            return max(names, key=lambda name: self._best(module, quantization.layouts(name))[0])

        return replace(
            quantization,
            layouts=lambda module: quantization.layouts(named(module)),
            inputs=lambda module, layout: quantization.inputs(named(module), layout),
        )

    def _best(self, module: str, layouts: Iterable[Layout]) -> tuple[float, Layout, Shape]:
        """The layout and shape with the largest share of their tensors on disk, and that share."""
        options = []
        for layout in layouts:
            shape = layout.shape_of(self._shapes[module])
            fits = [
                (entry := self._shards.entries.get(f"{module}.{part}")) is not None
                and entry.dtype in expected.dtypes
                and entry.shape in expected.shapes
                for part, expected in layout.tensors(shape).items()
            ]
            options.append((sum(fits) / len(fits), layout, shape))
        return max(options, key=lambda option: option[0])

    def _quantized_layouts(self) -> dict[str, tuple[Layout, Shape]]:
        found = {}
        for module in self._shapes:
            plain = self._is_plain(module)
            # A config's "Linear" takes in a router or an embedding only in a model where it is one.
            if plain and self._sites.get(module, ("router",))[0] == "router":
                continue
            _, layout, shape = self._best(module, self._quantization.layouts(module))
            if not (plain and layout == Plain()):
                self._require({f"{module}.{part}": each for part, each in layout.tensors(shape).items()})
                found[module] = layout, shape
        return found

    def _is_plain(self, module: str) -> bool:
        entry = self._shards.entries.get(f"{module}.weight")
        return entry is not None and entry.dtype in _VALUES

    def _require(self, expected: dict[str, Expected]) -> None:
        require_tensors(expected, self._shards.entries, self._shards.entries, self._source)

    def _read_scales(self, sites: dict[str, Site]) -> tuple[QuantConfig, tuple[ArtifactDifference, ...]]:
        shapes = self._shapes | {module: shape for module, (_, shape) in self._layouts.items()}
        reader = ScaleReader(self._quantization, self._shards, sites, shapes, self._source)
        heads = getattr(self._text, "num_attention_heads", 1)
        kv_heads = [getattr(each, "num_key_value_heads", None) or heads for each in layer_configs(self._text)]
        return reader.quant_config(heads, kv_heads), reader.serving_issues()
