"""What a folder's config files say about its quantization."""

import re
from pathlib import Path
from typing import Any

from gates.checkpoint.files import first_line, read_optional_json
from gates.checkpoint.safetensors.makers import awq, compressed_tensors, gpt_oss, gptq, hugging_face, modelopt
from gates.checkpoint.safetensors.makers.base import Config, Quantization, Unsupported
from gates.common.errors import InputError

DECLARATIONS = ("quantization_config", "compression_config")
_METHODS = {
    "fp8": hugging_face.parse,
    "compressed-tensors": compressed_tensors.parse,
    "compressed_tensors": compressed_tensors.parse,
    "gptq": gptq.parse,
    "awq": awq.parse,
    "mxfp4": gpt_oss.parse,
}


def parse_quantization(config: Config, source: str, folder: Path | None = None) -> Quantization:
    """A wrapper may declare it in the config of one of its parts, and ModelOpt in a file of `folder`."""
    modelopt_file = None if folder is None else read_optional_json(folder / "hf_quant_config.json")
    parts = (config, *(value for value in config.values() if isinstance(value, dict)))
    keys: Any = next((part[key] for part in parts for key in DECLARATIONS if part.get(key)), {})
    try:
        method = keys.get("quant_method") or ("modelopt" if "quant_algo" in keys else None)
        if str(method).startswith("modelopt") or (modelopt_file and not keys):
            return modelopt.parse(keys, modelopt_file or {})
        if method in _METHODS:
            return _METHODS[method](keys)
        if keys:
            raise Unsupported(f"quant_method={method}")
        return Quantization()
    except Unsupported as error:
        raise InputError(
            f"{source} is quantized with {error}, a layout that is not supported. Use a checkpoint in FP8, "
            "NVFP4, MXFP4 or integers of 4 or 8 bits (docs/models.md lists the forms), or a GGUF file."
        ) from error
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError, re.error) as error:
        raise InputError(
            f"The quantization config of {source} is damaged ({type(error).__name__}: {first_line(error)}). "
            "Download or export the checkpoint again."
        ) from error
