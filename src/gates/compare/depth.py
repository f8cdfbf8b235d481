"""KL by depth: the number of tokens that a step has before it, its prompt's included."""

import numpy as np
import pandas as pd

from gates.engines.protocols import Tokens
from gates.results.quality import Band

FIRST_BAND = 128


def kl_by_depth(steps: pd.DataFrame, prompts: Tokens) -> list[Band]:
    """The bands that hold a step. Each ends at twice the depth of the one before."""
    if steps.empty:
        return []
    depth = steps.step + np.array([len(prompt) for prompt in prompts])[steps.prompt]
    doublings = np.ceil(np.log2(np.maximum(depth / FIRST_BAND, 1)))
    return [
        {
            "first": int(rows.depth.min()),
            "last": int(rows.depth.max()),
            "prompts": rows.prompt.nunique(),
            "steps": len(rows),
            "mean_kl": float(rows.kl.mean()),
        }
        for _, rows in steps.assign(depth=depth).groupby(doublings)
    ]
