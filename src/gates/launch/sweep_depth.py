"""Gives the long prompts one depth in all jobs of a sweep, so that their figures can be compared."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from gates.launch.gpus import local_devices, visible_gpus
from gates.launch.plan import Plan
from gates.settings.run import Settings


def share_depth(plan: Plan) -> None:
    """Set `prompts.depth` to the least that any job would choose, in each job that leaves it open."""
    tasks = [
        task for task in plan.tasks if task.settings.prompts.has_long and task.settings.prompts.depth is None
    ]
    kinds = {_depth_inputs(task.settings): task.settings for task in tasks}
    if len(kinds) < 2:
        return
    has_gpu = plan.launcher in ("slurm", "other") or bool(visible_gpus())
    depths = []
    for settings in kinds.values():
        with suppress(Exception):  # That job meets the same error, and reports it.
            depths.append(_own_depth(settings, has_gpu))
    for task in tasks if depths else ():
        task.settings.prompts.depth = min(depths)
        task.arguments.append(f"prompts.depth={min(depths)}")


def _depth_inputs(settings: Settings) -> str:
    """All that a job's depth depends on."""
    sides = [(side.checkpoint, side.server, side.recording) for side in settings.all_sides]
    return repr([settings.model, sides, local_devices(settings), settings.gate.baseline_tokens])


def _own_depth(settings: Settings, has_gpu: bool) -> int:
    """The sides are opened on the CPU, since the job's GPU may be on another machine."""
    from gates.sides.depth import choose_depth  # These import torch.
    from gates.sides.job import open_job

    on_cpu = any(name == "cpu" or (name == "auto" and not has_gpu) for name in local_devices(settings))
    here = replace(
        settings,
        device="cpu",
        baseline=replace(settings.baseline, device=None),
        policy=replace(settings.policy, device=None),
        incumbent=replace(settings.incumbent, device=None),
        prompts=replace(settings.prompts, limit=1),
    )
    return choose_depth(settings, open_job(here, Path()).all_sides, on_cpu).tokens
