"""A `Checkpoint`'s tensors in transformers' modules: those of GGUF and APR files, and random weights."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from gates.checkpoint.architecture import vector_sizes
from gates.checkpoint.base import Checkpoint
from gates.checkpoint.families import FAMILIES
from gates.checkpoint.serving import Serving
from gates.checkpoint.spec import EMBEDDING, HEAD, ModelSpec, Rope
from gates.engines.transformers.base import TransformersModel
from gates.engines.transformers.lazy import LazyTensor, Source
from gates.formats.base import Weight

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_CPU = torch.device("cpu")


class CheckpointModel(TransformersModel):
    spec: ModelSpec

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint.name, config_for(checkpoint.spec, checkpoint.context))
        self._checkpoint, self.spec = checkpoint, checkpoint.spec
        self.quant_config, self.serving_issues = checkpoint.quant_config, checkpoint.serving_issues
        self.end_tokens, self.random = checkpoint.end_tokens, checkpoint.random
        self.notes = checkpoint.notes
        self._modules = self._modules_by_weight()
        self.stored_weights = {module: name for name, modules in self._modules.items() for module in modules}

    def _modules_by_weight(self) -> dict[str, dict[str, tuple[int, int]]]:
        """A role's modules are weights of their own, or transformers has them all in one."""
        found = {f"{EMBEDDING}.weight": {EMBEDDING: (self.spec.vocab_size, self.spec.hidden_size)}}
        for site in (("head", None), *self.spec.sites()):
            weights, modules = self.roles.of(*site), self.spec.modules(*site)
            if len(weights) == 1:
                found[weights[0].name] = modules
            else:
                found |= {each.name: {each.module: modules[each.module]} for each in weights}
        return found

    def _place(self) -> Any:
        module, spec = self._empty(), self.spec

        def assign(name: str, values: Tensor) -> None:
            path, _, attribute = name.rpartition(".")
            owner = module.get_submodule(path)
            is_buffer = attribute in dict(owner.named_buffers(recurse=False))
            setattr(owner, attribute, values if is_buffer else nn.Parameter(values, requires_grad=False))

        for part in module.modules():
            if isinstance(part, nn.Linear):
                part.register_parameter("bias", None)
        for name, modules in self._modules.items():
            assign(name, self._joined(modules, module.get_parameter(name).shape))
        for name in vector_sizes(spec):
            assign(name.replace(".mlp.router.", ".router."), self._checkpoint.vector(name, _CPU))
        if spec.tied_head:
            module.get_submodule(HEAD).weight = module.get_submodule(EMBEDDING).weight
        if hasattr(module.get_submodule(EMBEDDING), "embed_scale"):
            assign(f"{EMBEDDING}.embed_scale", torch.tensor(spec.embedding_scale))
        module.model.rotary_emb = Rotation(spec, module.config.layer_types)
        return module

    def _joined(self, modules: dict[str, tuple[int, int]], shape: torch.Size) -> Tensor:
        parts: list[Tensor] = [self._unread(*each) for each in modules.items()]
        count = len(parts) // shape[0] if len(shape) == 3 else len(parts)
        groups = (parts[start : start + count] for start in range(0, len(parts), count))
        matrices = [torch.cat(group) if count > 1 else group[0] for group in groups]
        return torch.stack(matrices) if len(shape) == 3 else matrices[0]

    def _unread(self, module: str, shape: tuple[int, int]) -> LazyTensor:
        bits = self._checkpoint.encoded_bits(module)
        return LazyTensor(
            Source(partial(self._read, module), round(shape[0] * shape[1] * bits / 8), bits < 16), shape
        )

    def _read(self, module: str, device: torch.device) -> Weight:
        return self.quant_config.fused(module, self._checkpoint.encoded(module, device))

    def fingerprint(self) -> str:
        return self._checkpoint.fingerprint()

    def tokenizer(self) -> "PreTrainedTokenizerBase | None":
        return self._checkpoint.tokenizer()

    def vocabulary(self) -> dict[str, int]:
        return self._checkpoint.vocabulary()

    def tokenizer_fingerprint(self) -> str | None:
        return self._checkpoint.tokenizer_fingerprint()

    def serving(self) -> Serving | None:
        return self._checkpoint.serving()


def config_for(spec: ModelSpec, context: int) -> Any:
    from transformers import AutoConfig

    first = spec.attention[0]
    keys: dict[str, Any] = {
        "model_type": spec.family,
        "vocab_size": spec.vocab_size,
        "hidden_size": spec.hidden_size,
        "intermediate_size": spec.intermediate_size,
        "num_hidden_layers": spec.layers,
        "num_attention_heads": spec.heads,
        "num_key_value_heads": first.kv_heads,
        "head_dim": first.head_dim,
        "rms_norm_eps": float(spec.norm_eps),
        "max_position_embeddings": context,
        "tie_word_embeddings": spec.tied_head,
        "use_sliding_window": spec.window is not None,
        "sliding_window": spec.window,
        "layer_types": ["sliding_attention" if each.window else "full_attention" for each in spec.attention],
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
    }
    return AutoConfig.for_model(**keys | FAMILIES[spec.family].config(spec, context))


class Rotation(nn.Module):
    """Replaces a model's rotary embedding, since a file may hold frequencies that no config gives."""

    def __init__(self, spec: ModelSpec, layer_types: Sequence[str]) -> None:
        super().__init__()
        self._ropes: dict[str | None, Rope] = {None: spec.attention[0].rope}
        self._ropes.update(zip(layer_types, (each.rope for each in spec.attention), strict=True))

    def forward(
        self, x: Tensor, position_ids: Tensor, layer_type: str | None = None
    ) -> tuple[Tensor, Tensor]:
        rope = self._ropes[layer_type]
        frequencies = x.new_tensor(rope.frequencies)
        if rope.short_context is not None:
            long = position_ids.amax(1)[:, None, None] >= rope.short_context
            frequencies = torch.where(long, x.new_tensor(rope.long_frequencies), frequencies)
        angles = position_ids[..., None].float() * frequencies
        angles = torch.cat((angles, angles), dim=-1)
        return angles.cos() * rope.gain, angles.sin() * rope.gain
