"""A side whose answers lm-evaluation-harness has scored already."""

import os
from pathlib import Path

from gates.common.errors import InputError
from gates.engines.protocols import Description
from gates.engines.text.runner import TextRunner
from gates.settings.side import SideSettings


class LoggedSamples(TextRunner):
    def describe(self) -> Description:
        return Description("lm-evaluation-harness", [], [])


def sample_files(policy: SideSettings, key: str) -> list[Path]:
    """The file that `scores` names, or the files of samples in that folder, which has one for each task."""
    path = Path(os.path.expanduser(str(policy.scores)))  # noqa: PTH111 (an unknown ~user must not raise)
    if not (policy.scores and os.path.isdir(path)):  # noqa: PTH112 (nor a folder without rights)
        return [path]
    if not (found := sorted([*path.rglob("samples_*.jsonl"), *path.rglob("samples_*.jsonl.gz")])):
        raise InputError(f"{key}.scores={path} holds no samples_*.jsonl. Run lm_eval with --log_samples.")
    return found
