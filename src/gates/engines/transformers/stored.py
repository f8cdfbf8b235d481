"""A folder's tensors, of any family: the weight that each belongs to, and the values of quantized ones."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gates.checkpoint.families import FAMILIES
from gates.checkpoint.safetensors.folder import NOT_TEXT
from gates.checkpoint.safetensors.layouts import Fp8, Plain
from gates.checkpoint.safetensors.makers.base import Quantization
from gates.checkpoint.safetensors.makers.gpt_oss import with_usual_names
from gates.checkpoint.safetensors.matrices import PLAIN_TYPES, MatrixReader, is_plain, matrix_codes
from gates.checkpoint.safetensors.scales import ScaleReader, is_scale, zero_biases
from gates.checkpoint.safetensors.shards import Shards, TensorInfo
from gates.checkpoint.safetensors.stacks import unstacked
from gates.checkpoint.safetensors.vllm import serving_issues
from gates.checkpoint.safetensors.vllm_layer import EXPERT
from gates.checkpoint.spec import Site
from gates.checkpoint.tensors import Expected, require_finite, require_tensors
from gates.common.errors import InputError
from gates.engines.transformers.configs import layer_configs
from gates.engines.transformers.lazy import LazyTensor, Source
from gates.engines.transformers.names import find_targets, stack_names, stacked
from gates.engines.transformers.roles import Roles
from gates.formats.base import Weight

NO_ROLE: Site = ("none", None)

_CPU = torch.device("cpu")
# Tables and masks that transformers once saved, and now computes.
_OLD_BUFFER = re.compile(r"\.(inv_freq|position_ids|causal_mask|(attn|attention)\.(masked_)?bias)$")
# The projections of a recurrent mixer, which have no role but are quantized like those that have.
_MIXER = re.compile(r"\.\d+\..*\.(in|out)_proj\w*$")


class StoredTensors:
    """Opening checks each tensor's type against the config, and each scale. No weight is read."""

    def __init__(
        self, source: str, shards: Shards, quantization: Quantization, skeleton: Any, roles: Roles
    ) -> None:
        self._source, self._text = source, skeleton.config.get_text_config(decoder=True)
        files = with_usual_names(shards)
        # Codes are read expert by expert. transformers takes a plain stack as it is.
        self._shards, self._stacks = unstacked(files, only=lambda stack: not _is_plain_stack(files, stack))
        modules = matrix_codes(self._shards)
        # A header may give an empty tensor any other size, at no cost in bytes.
        if empty := [m for m, shape in modules.items() if 0 in shape and not is_plain(self._shards, m)]:
            raise InputError(
                f"{empty[0]} in {source} holds no codes. Download or export the checkpoint again."
            )
        targets = find_targets(skeleton, [*self._shards.entries, *(f"{m}.weight" for m in modules)])
        self._gathered = self._gather(skeleton, (m for m in modules if f"{m}.weight" not in targets))
        """A single expert's module -> the stack that transformers takes in its place."""
        targets |= find_targets(skeleton, set(self._gathered.values()))
        targets |= {f"{module}.weight": targets[stack] for module, stack in self._gathered.items()}
        parameters = skeleton.named_parameters(remove_duplicate=False)
        lazy = {name for name, each in parameters if each.ndim > 1 and each.is_floating_point()}
        self._read_at_once = {name for name, target in targets.items() if target not in lazy}
        self.weights = {m: targets[f"{m}.weight"] for m in modules if f"{m}.weight" in targets}
        """A matrix's module on disk -> the weight that transformers loads it into. Experts share theirs."""

        sites = self._sites(skeleton, roles)
        single, stacks = unstacked(files)
        # A config names a module as it is on disk, or as transformers has it. In wrappers they differ.
        aliases = {m: [self.weights.get(m, m).removesuffix(".weight")] for m in matrix_codes(single)}
        optional = {module for module in modules if module not in sites or sites[module][0] == "router"}
        self.matrices = matrices = MatrixReader(source, single, stacks, quantization, aliases, optional)
        self._codes = matrices.tensors(matrices.quantized)
        # transformers would take any codes for values.
        floats = {name for name, values in skeleton.state_dict().items() if values.is_floating_point()}
        entries = self._shards.entries
        values = {n: Expected(PLAIN_TYPES, (entries[n].shape,)) for n in entries if targets.get(n) in floats}
        undeclared = (m for m in modules if matrices.layout(m) == Plain() and not is_plain(self._shards, m))
        require_tensors(values | matrices.tensors(list(undeclared)) | self._codes, entries, entries, source)
        matrices.require_some_quantized()

        transposed = {matrix.name for matrix in roles.matrices if matrix.transposed}
        self._transposed = {
            m for m, name in self.weights.items() if name in transposed and self._is_out_by_in(m)
        }
        """The modules that are stored as [out, in], and that transformers takes as [in, out]."""
        others = (m for m in matrices.quantized if self.weights.get(m, "").startswith(f"{roles.layers}."))
        sites |= {module: NO_ROLE for module in others if module not in sites}
        heads = getattr(self._text, "num_attention_heads", 1)
        kv_heads = [getattr(each, "num_key_value_heads", None) or heads for each in layer_configs(self._text)]
        self.quant_config = ScaleReader(matrices, sites).quant_config(heads, kv_heads)
        """It also lists the layers' quantized matrices that play no role, under `NO_ROLE`."""
        routers = [module for module, (role, _) in sites.items() if role == "router"]
        served = [
            *sites,
            *(m for m in aliases if self._is_quantizable(m, stacks, targets, roles) and m not in sites),
        ]
        self.serving_issues = serving_issues(matrices, served, routers, FAMILIES.get(self._text.model_type))
        self.targets = targets
        """A tensor's name on disk -> the parameter or buffer that transformers loads it into."""

    def tensors(self) -> dict[str, Tensor]:
        """By their names on disk, a quantized matrix as one `weight`. Only vectors and buffers are read."""
        tensors = {
            name: self._shards.read(name, _CPU) if name in self._read_at_once else self._plain(name)
            for name in self._shards.entries.keys() - self._codes
        }
        for module in self.matrices.quantized:
            shape = self.matrices.shapes[module]
            nbytes = round(math.prod(shape) * self.matrices.encoded_bits(module) / 8)
            weight = LazyTensor(Source(partial(self._read_codes, module), nbytes, coded=True), shape)
            alone = module in self._transposed and module not in self._gathered
            tensors[f"{module}.weight"] = weight.T if alone else weight
        stacks: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for module, stack in self._gathered.items():
            stacks[stack][module] = tensors.pop(f"{module}.weight")
        for stack, matrices in stacks.items():
            tensors[stack] = stacked(matrices, self._source)
            if not self._transposed.isdisjoint(matrices):
                tensors[stack] = tensors[stack].transpose(1, 2)
        return tensors

    def _plain(self, name: str) -> Tensor:
        dtype, shape = self._shards.entries[name].dtype, self._shards.entries[name].shape
        width = 2 if dtype in ("BF16", "F16") else 4
        return LazyTensor(Source(partial(self._read_values, name), width * math.prod(shape)), shape)

    def _read_values(self, name: str, device: torch.device) -> Tensor:
        values = self._shards.read(name, device)
        values = values.float() if values.dtype == torch.float64 else values
        return require_finite(values, name, self._source) if values.numel() else values

    def _read_codes(self, module: str, device: torch.device) -> Weight:
        return self.quant_config.fused(module, self.matrices.read(module, device, encoded=True))

    def require_placed(self, unplaced: Iterable[str]) -> None:
        """Refuses a tensor that transformers did not load, unless it cannot change the text's logits."""
        unplaced = set(unplaced).difference(zero_biases(self.matrices))
        stray = [
            name
            for name in unplaced
            if not (is_scale(name) or any(each.search(name) for each in (_OLD_BUFFER, NOT_TEXT)))
        ]
        require_tensors({}, dict.fromkeys(stray, TensorInfo(Path(), "", ())), (), self._source)

    def _sites(self, skeleton: Any, roles: Roles) -> dict[str, Site]:
        """The role and layer of each stored module that has one."""
        sites = {matrix.name: (matrix.role, matrix.layer) for matrix in roles.matrices}
        head = skeleton.get_output_embeddings()
        if head and head.weight is skeleton.get_input_embeddings().weight:
            # A config need not name a tied head that is stored all the same.
            coded = {name for module, name in self.weights.items() if not is_plain(self._shards, module)}
            sites = {name: site for name, site in sites.items() if site[0] != "head" or name in coded}
        return {module: sites[name] for module, name in self.weights.items() if name in sites}

    @staticmethod
    def _is_quantizable(module: str, stacks: dict[str, str], targets: dict[str, str], roles: Roles) -> bool:
        """Whether vLLM may quantize this module without a role: the embedding, a plain stack or a mixer."""
        name = stacks.get(module, module)
        target = targets.get(name) or targets.get(f"{name}.weight", "")
        in_layers = target.startswith(f"{roles.layers}.") and (
            module in stacks or bool(_MIXER.search(module))
        )
        return in_layers or target.endswith("embed_tokens.weight")

    def _gather(self, skeleton: Any, unplaced: Iterable[str]) -> dict[str, str]:
        """transformers stacks single experts only for the families that were first published so."""
        names = {module: stack_names(module, self._stacks) for module in unplaced if EXPERT.search(module)}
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
        """Whether it is stored as [out, in] even where transformers has [in, out], as in GPTQ's GPT-2."""
        if module in self._stacks:
            return not isinstance(self.matrices.layout(module), Fp8)
        return module in self._gathered or f"{module}.qweight" in self._codes


def _is_plain_stack(shards: Shards, stack: str) -> bool:
    entry = shards.entries.get(stack) or shards.entries.get(f"{stack}.weight")
    return entry is not None and entry.dtype in PLAIN_TYPES
