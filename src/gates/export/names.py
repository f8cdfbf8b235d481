"""What an export calls its tensors, and how its config finds their modules in vLLM and in transformers."""

import re

from gates.checkpoint.safetensors.folder import FolderCheckpoint
from gates.checkpoint.safetensors.names import Names
from gates.checkpoint.spec import EMBEDDING, layer_module
from gates.export.plan import PlannedMatrix
from gates.settings.policy import EXPERT_ROLES

# A wrapper's decoder is `model.language_model` to transformers, and `language_model.model` to vLLM.
_LAYERS = r"re:(model\.|language_model\.)+layers\."
_HEAD = r"re:(language_model\.)?lm_head$"


class ExportNames(Names):
    """The names that vLLM loads. A wrapper keeps the source's prefix, which its other tensors have too."""

    def __init__(self, source: FolderCheckpoint, wrapped: bool) -> None:
        super().__init__(source.spec.family, [f"{source.names.module(EMBEDDING)}.weight"], wrapped)
        self._spec = source.spec

    def stack(self, matrix: PlannedMatrix) -> str | None:
        """The name of the one tensor that holds all experts of the role, or None if they are stored singly.

        transformers reads bf16 experts only as stacks, and vLLM reads quantized ones only singly.
        """
        tensor = None if matrix.scheme else self.family.exported_stacks.get(matrix.role)
        return tensor and f"{self.module(next(iter(matrix.inputs))).partition('.experts.')[0]}.{tensor}"

    def targets(self, role: str, layer: int | None) -> list[str]:
        """The config's targets for a role: names or patterns that match no other module."""
        if role in EXPERT_ROLES:
            # vLLM asks for `gate_proj` where the tensor is `w1`, and puts Gemma's experts under `moe`.
            return [rf"{_LAYERS}{layer}\.(\w+\.)?experts\.\d+\.\w+$"]
        modules = list(self._spec.modules(role, layer))
        if role == "qkv" and layer is not None:
            # vLLM asks for all three parts, also where the keys give the values.
            modules.append(layer_module(layer, "self_attn.v_proj"))
        names = list(dict.fromkeys(map(self.module, modules)))
        if not self._wrapped:
            return names
        if layer is None:
            return [_HEAD]
        return [f"{_LAYERS}{re.escape(name.partition('layers.')[2])}$" for name in names]
