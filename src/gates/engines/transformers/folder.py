"""A folder of any family: transformers reads its config and places its weights, and we read them."""

import copy
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from gates.checkpoint.architecture import describe
from gates.checkpoint.base import storage_notes
from gates.checkpoint.files import first_line, read_json
from gates.checkpoint.safetensors.drafts import draft_modules, draft_tensors
from gates.checkpoint.safetensors.folder import FolderModel
from gates.checkpoint.safetensors.quantization import DECLARATIONS, parse_quantization
from gates.checkpoint.safetensors.shards import WEIGHTS_KEY, Shards
from gates.checkpoint.spec import ModelSpec
from gates.checkpoint.tensors import require_finite
from gates.checkpoint.tokenizer import read_end_tokens, token_ids
from gates.common.errors import InputError
from gates.engines.transformers.base import EAGER, TransformersModel, quiet
from gates.engines.transformers.lazy import LazyTensor
from gates.engines.transformers.stored import StoredTensors


class Folder(FolderModel, TransformersModel):
    keys: dict[str, Any]

    def __init__(self, name: str, folder: Path) -> None:
        self.folder, self._shards = folder, Shards(folder)
        self.keys = keys = read_json(folder / "config.json")
        try:
            super().__init__(name, _read_config(folder))
        except Exception as error:  # transformers' validation raises types of many kinds.
            raise InputError(f"transformers cannot build {name} ({first_line(error)}).") from error
        text_end = getattr(self.text_config, "eos_token_id", None)
        self.end_tokens = read_end_tokens(folder) or token_ids(text_end, name)
        quantization = parse_quantization(keys, name, folder)
        self._stored = stored = StoredTensors(name, self._shards, quantization, self.skeleton, self.roles)
        self.quant_config = stored.quant_config
        self.serving_issues, self.stored_weights = stored.serving_issues, stored.weights
        self.draft_modules = draft_modules(keys, self._shards.entries)
        forms = [stored.matrices.form(module) for module in stored.matrices.quantized]
        kept = [form.label for form in forms if not form.dequantized]
        dequantized = [form.label for form in forms if form.dequantized]
        self.notes = tuple(storage_notes(name, kept=kept, dequantized=dequantized))
        if self.text_config is not self.config:
            self.notes += (self._wrapper_note(),)

    @cached_property
    def spec(self) -> ModelSpec | None:  # type: ignore[override]
        try:
            return describe(self.keys, self.name)[0]
        except InputError:  # Our decoder does not run it.
            return None

    def _outside_decoder(self) -> Iterable[str]:
        """Also what a wrapper loads under names that are not known here."""
        modules = self.skeleton.get_decoder(), self.skeleton.get_output_embeddings()
        text = tuple(f"{name}." for name, each in self.skeleton.named_modules() if each in modules)
        targets = self._stored.targets if self.text_config is not self.config else {}
        others = (name for name, target in targets.items() if not target.startswith(text))
        return {*super()._outside_decoder(), *others} & self._shards.entries.keys()

    def _place(self) -> Any:
        try:
            module, report = type(self.skeleton).from_pretrained(
                None,
                config=copy.deepcopy(self.skeleton.config),
                state_dict=self._stored.tensors(),
                ignore_mismatched_sizes=True,  # So that they are listed, and refused by name below.
                output_loading_info=True,
                use_kernels=False,  # Or it would fetch kernels from the hub, and run them.
                **EAGER,
            )
        except RuntimeError as error:
            if "conversion" not in str(error):
                raise
            raise InputError(
                f"transformers cannot join the tensors of {self.name}: a part, such as an expert's matrix, "
                "is missing or misshapen. Download or export it again."
            ) from error
        if missing := sorted(report["missing_keys"]):
            raise InputError(f"{self.name} lacks the tensor {missing[0]}. Download or export it again.")
        if misshapen := sorted(report["mismatched_keys"]):
            tensor, stored, wanted = misshapen[0]
            raise InputError(
                f"{tensor} in {self.name} has the shape {list(stored)}, but the config needs {list(wanted)}. "
                "Use the config.json that belongs to these weights."
            )
        drafts = draft_tensors(self.keys, report["unexpected_keys"])
        self._stored.require_placed(set(report["unexpected_keys"]) - drafts.keys())
        for tensor, parameter in module.named_parameters():
            if parameter.numel() and not isinstance(parameter, LazyTensor):
                require_finite(parameter.data, tensor, self.name)
        return module


def _read_config(folder: Path) -> Any:
    """The config without its quantization, for which transformers would bring in its own kernels."""
    from transformers import AutoConfig

    with quiet():
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        for key in (*DECLARATIONS, WEIGHTS_KEY) if part else ():
            vars(part).pop(key, None)
    return config
