"""The name of each tensor in an APR file, which keeps those of the file that it was imported from."""

import re
from collections.abc import Container, Iterator

from gates.checkpoint.gguf.names import gguf_names
from gates.checkpoint.spec import ModelSpec

_EXPERT = re.compile(r"(.*)\.mlp\.experts\.(\d+)\.(gate|up|down)_proj\.weight")
_MIXTRAL = {"gate": "w1", "down": "w2", "up": "w3"}


def apr_names(spec: ModelSpec, stored: Container[str]) -> dict[str, str]:
    """Our name -> the file's. It may mix spellings: an import from GGUF adds a tied head as `lm_head`."""
    names = {}
    for ours, in_gguf in gguf_names(spec, stored).items():
        own = list(_hugging_face(ours))
        spellings = (*own, *(each.removeprefix("model.") for each in own), in_gguf)
        names[ours] = next((each for each in spellings if each in stored), own[0])
    return names


def _hugging_face(name: str) -> Iterator[str]:
    if name.endswith("mlp.router.weight"):
        yield from (name.replace("mlp.router", router) for router in ("mlp.gate", "block_sparse_moe.gate"))
        return
    yield name
    if found := _EXPERT.fullmatch(name):
        layer, expert, part = found.groups()
        yield f"{layer}.block_sparse_moe.experts.{expert}.{_MIXTRAL[part]}.weight"
        yield f"{layer}.mlp.experts.{'down' if part == 'down' else 'gate_up'}_proj"
