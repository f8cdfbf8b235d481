"""A folder's tensors, of any family: the weight that each belongs to, and the values of quantized ones."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gates.checkpoint.declared import Declared, Refusal
from gates.checkpoint.safetensors.layouts import Layout, Plain, Shape, read_matrix
from gates.checkpoint.safetensors.makers.base import Quantization
from gates.checkpoint.safetensors.scales import ScaleReader, is_scale, zero_biases
from gates.checkpoint.safetensors.shards import Entry, Shards
from gates.checkpoint.spec import Site
from gates.checkpoint.tensors import FLOATS, Expected, require_finite, require_tensors
from gates.common.errors import InputError
from gates.common.hashing import digest
from gates.engines.transformers.roles import Roles
from gates.formats.inputs import InputScheme
from gates.results.artifact import ArtifactDifference

NO_ROLE: Site = ("none", None)
EXPERT = re.compile(r"\.experts\.(\d+)\.")

_CPU = torch.device("cpu")
_VALUES = (*FLOATS, "F64")
_CODES = ("weight", "weight_packed", "qweight")
# Tables and masks that transformers once saved, and now computes.
_OLD_BUFFER = re.compile(r"\.(inv_freq|position_ids|causal_mask|(attn|attention)\.(masked_)?bias)$")
# What drafts further tokens, which the model itself then verifies.
_DRAFT = re.compile(r"(^|\.)mtp(_\w+)?\.")
_DRAFT_LAYERS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
_NOT_TEXT = re.compile(r"(^|\.)(vision\w*|visual|audio\w*|embed_(vision|audio)|\w*projector|connector)\.")


class StoredWeight(NamedTuple):
    format: str
    nbytes: int


class StoredTensors:
    """Opening checks each tensor's type against the config, and each scale. No weight is read."""

    def __init__(
        self, source: str, shards: Shards, quantization: Quantization, skeleton: Any, roles: Roles
    ) -> None:
        self._source, self._shards, self._text = source, shards, skeleton.config.get_text_config(decoder=True)
        self._shapes = {
            name.rpartition(".")[0]: (entry.shape[0], entry.shape[1])
            for name, entry in shards.entries.items()
            if name.rpartition(".")[2] in _CODES and len(entry.shape) == 2
        }
        # A header may give an empty tensor any other size, at no cost in bytes.
        if empty := [m for m, shape in self._shapes.items() if 0 in shape and not self._is_plain(m)]:
            raise InputError(
                f"{empty[0]} in {source} holds no codes. Download or export the checkpoint again."
            )
        targets = _targets(skeleton, [*shards.entries, *(f"{module}.weight" for module in self._shapes)])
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
        # GPTQ and AWQ store GPT-2's [in, out] matrices as they store any other.
        self._transposed = {
            module
            for module, name in self.weights.items()
            if f"{module}.qweight" in self._parts
            and type(skeleton.get_submodule(name.rpartition(".")[0])).__name__ == "Conv1D"
        }
        others = (m for m in self._layouts if self.weights.get(m, "").startswith(f"{roles.layers}."))
        self.declared, self.hazards = self._read_scales(self._sites)
        self.declared_without_role, hazards = self._read_scales(
            {module: NO_ROLE for module in others if module not in self._sites}
        )
        self.hazards += hazards

    def read(self, declared: Declared) -> tuple[dict[str, Tensor], dict[str, StoredWeight]]:
        """All by their names on disk, a quantized matrix as one fp32 `weight`; and those by their weights."""
        tensors = {name: self._shards.read(name, _CPU) for name in self._shards.entries.keys() - self._parts}
        quantized: dict[str, StoredWeight] = {}
        for module, (layout, shape) in self._layouts.items():
            stored = {
                part: require_finite(self._shards.read(name := f"{module}.{part}", _CPU), name, self._source)
                for part in layout.tensors(shape)
            }
            weight = declared.fused(module, read_matrix(layout, stored, shape, module, self._source))
            values = weight.dequantize()
            tensors[f"{module}.weight"] = values.T.contiguous() if module in self._transposed else values
            if target := self.weights.get(module):
                others = quantized[target].nbytes if target in quantized else 0
                quantized[target] = StoredWeight(weight.label, others + weight.nbytes)
        return tensors, quantized

    def require_placed(self, unplaced: Iterable[str]) -> None:
        """Of the tensors that transformers found no place for, none is meant to change the text's logits."""
        drafts = max(getattr(self._text, key, None) or 0 for key in _DRAFT_LAYERS)
        draft_layers = [f"layers.{self._text.num_hidden_layers + index}." for index in range(drafts)]
        unplaced = set(unplaced).difference(zero_biases(self._quantization, self._shards))
        stray = [
            name
            for name in unplaced
            if not (is_scale(name) or any(each.search(name) for each in (_OLD_BUFFER, _DRAFT, _NOT_TEXT)))
            and not any(layer in name for layer in draft_layers)
        ]
        require_tensors({}, dict.fromkeys(stray, Entry(Path(), "", ())), (), self._source)

    def rest_fingerprint(self) -> str | None:
        """Of their values in bf16 and not of their names, which differ by version."""
        hashes = []
        for name in filter(_NOT_TEXT.search, self._shards.entries):
            values = self._shards.read(name, _CPU).bfloat16().flatten()
            hashes.append(hashlib.sha256(values.view(torch.uint8).numpy().data).hexdigest())
        return digest(sorted(hashes)) if hashes else None

    def _by_either_name(self, quantization: Quantization) -> Quantization:
        """A config names a module as it is on disk, or as transformers has it. In wrappers they differ."""

        def named(module: str) -> str:
            names = module, self.weights.get(module, module).removesuffix(".weight")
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
            if plain and module not in self._sites:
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

    def _read_scales(self, sites: dict[str, Site]) -> tuple[Declared, tuple[ArtifactDifference, ...]]:
        shapes = self._shapes | {module: shape for module, (_, shape) in self._layouts.items()}
        reader = ScaleReader(self._quantization, self._shards, sites, shapes, self._source)
        heads = getattr(self._text, "num_attention_heads", 1)
        declared = reader.declared(heads, getattr(self._text, "num_key_value_heads", None) or heads)
        by_batch = Refusal(
            f"{self._source} declares dynamic activations for experts with one weight scale. A server scales "
            "those by its whole batch, which cannot be reproduced here."
        )
        refused = {
            module: replace(matrix, inputs=by_batch)
            for module, matrix in declared.matrices.items()
            if self._quantization.maker == "Hugging Face FP8"
            and EXPERT.search(module)
            and matrix.inputs == InputScheme("fp8_token")
        }
        return replace(declared, matrices={**declared.matrices, **refused}), reader.hazards()


def _targets(skeleton: Any, names: Iterable[str]) -> dict[str, str]:
    """A tensor's name on disk -> its name in the model, where it has a place."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    transforms, weights = get_model_conversion_mapping(skeleton), skeleton.state_dict()
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    targets = {}
    for name in names:
        renamed, _ = rename_source_key(name, renamings, converters, skeleton.base_model_prefix, weights)
        if found := next((each for each in (renamed, name) if each in weights), None):
            targets[name] = found
    return targets
