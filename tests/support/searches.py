"""Searches on a tiny checkpoint."""

import json

from gates.launch.modes import run
from support.planted import settings_for

SENSITIVE_LAYER = 1
TEXTS = ["Name a river.", "Add 17 and 3.", "def add(a):", "Wer bist du?", "List 2 cats;", "Why is it so"]

# The random model's logits lie close together, so KL alone is made to bind.
LIMITS = {"min_top1_agreement": 0.0, "min_top10_overlap": 0.0, "max_mean_kl": 3e-4}


def run_search(model, folder, **overrides):
    defaults = {
        "mode": "search",
        "gate__name": "quality",
        "prompts__texts": TEXTS,
        "generation__stop_at_eos": False,
        "search__formats": ["lossless12", "row_fp8", "nvfp4"],
        **{f"gate__quality__{name}": limit for name, limit in LIMITS.items()},
    }
    result = run(settings_for(model, **defaults | overrides), folder)
    assert json.loads(json.dumps(result, allow_nan=False)) == result
    return result


def format_of(result, role, layer):
    policy = result["search"]["winner"]["policy"]
    return policy["layers"].get(str(layer), {}).get(role, policy["weights"][role])
