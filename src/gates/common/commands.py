"""The command lines that a message or a report suggests."""

import shlex
from collections.abc import Collection, Sequence

# A later run must not write these files again, nor be held to this run's verdict.
_THIS_RUN_ONLY = {"expect", "resume", "gate.save_baseline_tokens", "export.path"}
_THIS_RUN_ONLY |= {"policy.server.record", "baseline.server.record"}


def override_key(argument: str) -> str:
    return argument.partition("=")[0].lstrip("+")


def rerun_command(arguments: Sequence[str], added: Sequence[str], without: Collection[str] = ()) -> str:
    """A run's own command with the overrides `added`, and without those of the keys in `without`."""
    dropped = {*map(override_key, added), *without, *_THIS_RUN_ONLY}
    kept = [each for each in arguments if override_key(each) not in dropped]
    return shlex.join(["python", "-m", "gates", *kept, *added])
