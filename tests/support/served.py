"""Gate runs in which a side is a stand-in server or a recording."""

import torch

from gates.results.schema import validate
from support.planted import run_gate

# The least evidence that gate=release takes. Sharp logits let the top 20 cover them.
ENOUGH = {
    "gate__name": "release",
    "prompts__texts": [f"{number}?" for number in range(20)],
    "generation__max_new_tokens": 50,
    "generation__stop_at_eos": False,
}


def gate(folder, baseline, candidate, **overrides):
    """Each side is a stand-in, a recording's path, or None for the weights."""
    for key, side in (("baseline", baseline), ("policy", candidate)):
        if side is not None:
            name, value = ("server__url", side.url) if hasattr(side, "url") else ("recording", str(side))
            overrides[f"{key}__{name}"] = value
    return validate(run_gate(folder, **overrides))


def differences(result):
    return [each["name"] for each in result["gates"]["artifact"]["differences"]]


def chain(noise=0.0):
    """Logits that are sharp, quick, and set by the last token alone."""
    random = torch.randn(2, 301, 301, generator=torch.Generator().manual_seed(0))
    table = 8 * random[0] + noise * random[1]
    return lambda tokens: table[list(tokens)]
