"""Descriptions of models, kept between runs. A model without files needs transformers for nothing else."""

import logging
from importlib import metadata
from typing import Any

import torch
from pydantic import TypeAdapter

from gates.checkpoint.spec import ModelSpec
from gates.common.files import read_sealed, write_sealed
from gates.common.hashing import code_fingerprint, digest
from gates.common.paths import cache_root


def remembered_description(config: dict[str, Any], source: str) -> tuple[ModelSpec, int]:
    """What `describe` gives, without the seconds that its imports take."""
    libraries = [metadata.version("transformers"), torch.__version__, torch.backends.cpu.get_cpu_capability()]
    key = digest([config, code_fingerprint(), libraries])
    path, adapter = cache_root() / "descriptions" / f"{key}.json", TypeAdapter(tuple[ModelSpec, int])
    if (kept := read_sealed(path, key)) is not None:
        return adapter.validate_python(kept)
    from gates.checkpoint.architecture import describe

    description = describe(config, source)
    try:
        write_sealed(path, key, adapter.dump_python(description, mode="json"))
    except OSError as error:
        logging.getLogger(__name__).warning(
            "A model's description cannot be kept for the next run: %s", error
        )
    return description
