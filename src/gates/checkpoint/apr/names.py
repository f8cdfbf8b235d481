"""The name of each tensor in an APR file, which keeps those of the file that it was imported from."""

import re
from collections.abc import Container

from gates.checkpoint.families import FAMILIES
from gates.checkpoint.gguf.names import gguf_names
from gates.checkpoint.spec import ModelSpec

_IN_STACK = re.compile(r"(?<=experts\.)\d+\.(\w+)\.weight$")


def apr_names(spec: ModelSpec, stored: Container[str]) -> dict[str, str]:
    """Our name -> the file's. It may mix spellings: an import from GGUF adds a tied head as `lm_head`."""
    names = {}
    for ours, in_gguf in gguf_names(spec, stored).items():
        module, _, kind = ours.rpartition(".")
        own = [f"{each}.{kind}" for each in FAMILIES[spec.family].spellings(module)]
        own += [_IN_STACK.sub(r"\1", each) for each in own]
        spellings = (*own, *(each.removeprefix("model.") for each in own), in_gguf)
        names[ours] = next((each for each in spellings if each in stored), own[0])
    return names
