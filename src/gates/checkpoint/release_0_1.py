"""A model as release 0.1 read it, for the files of baseline tokens that it wrote."""

import copy
from functools import cache, partial
from importlib.util import find_spec

from gates.checkpoint.base import Model
from gates.checkpoint.tokenizer import load_tokenizer

_CAUSE = "The baseline's tokens come from release 0.1"
_REMEDY = "Write the file again with gate.save_baseline_tokens."


def keep_as_in_0_1(model: Model) -> Model:
    """Gives `model` the end tokens of then, with a warning. Returns the model to encode the prompts with."""
    if (serving := model.serving()) is None:
        return model
    if model.end_tokens != serving.declared_ends:
        model.warnings += (
            f"{_CAUSE}, so the end tokens stay {sorted(serving.declared_ends)}. "
            f"Today they would be llama.cpp's, {sorted(model.end_tokens)}. {_REMEDY}",
        )
        model.end_tokens = serving.declared_ends
    if serving.folder and (serving.folder / "tekken.json").exists() and find_spec("mistral_common"):
        model.warnings += (
            f"{_CAUSE}, so mistral-common encodes the prompts, with no chat "
            f"template. Today the folder's own tokenizer and template would. {_REMEDY}",
        )
        model = copy.copy(model)
        model.tokenizer = cache(partial(load_tokenizer, serving.folder, mistral_format=None))
    return model
