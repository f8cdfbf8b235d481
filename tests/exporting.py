"""Exports of tiny checkpoints."""

from planted import settings_for

from gates.launch.modes import run

# A random model's logits lie close together, so no limit binds.
ANY_QUALITY = {
    "gate__name": "quality",
    "gate__quality__min_top1_agreement": 0.0,
    "gate__quality__min_top10_overlap": 0.0,
    "gate__quality__max_relative_l2": None,
    "gate__quality__max_abs_error": None,
    "gate__quality__max_mean_kl": 10.0,
    "generation__max_new_tokens": 3,
    "generation__stop_at_eos": False,
    "prompts__texts": ["Name a river."],
}


def export(model, path, policy, arguments=(), **overrides):
    settings = settings_for(model, **ANY_QUALITY | {"export__path": str(path), "policy": policy} | overrides)
    return run(settings, path.parent, arguments)
