"""How large and how deep a prompt file may be. All are far above real use."""

from gates.common.errors import InputError

MAX_BYTES = 64 * 2**20
"""Of the file, and of what YAML's aliases or Parquet's compression make of it."""
MAX_PROMPTS = 100_000
MAX_DEPTH = 32
MAX_YAML_VALUES = 1_000_000


def too_large(name: str, how: str = "is larger than") -> InputError:
    return InputError(
        f"{name} {how} the limit of {MAX_BYTES >> 20} MiB for a prompt file. "
        "Copy the prompts that you need into a smaller file."
    )


def too_deep(where: str) -> InputError:
    return InputError(
        f"{where} is nested deeper than the limit of {MAX_DEPTH} levels. Give a flat list of prompts."
    )
