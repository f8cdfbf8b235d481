"""A file of baseline tokens, as far as it can be read without the run that uses it."""

import json
from pathlib import Path
from typing import Any

from gates.checkpoint import Model
from gates.common.errors import InputError
from gates.settings.run import Settings

KIND, VERSION = "gates baseline tokens", 2
_VERSION_OF_0_1 = 1
_MAX_BYTES = 256 << 20


def written_by_0_1(settings: Settings) -> bool:
    """Whether the run's baseline is a file from release 0.1, which holds only for what that release ran."""
    name = settings.gate.baseline_tokens
    return settings.mode == "gate" and name is not None and read_tokens(name)["version"] == _VERSION_OF_0_1


def keep_arithmetic_of_0_1(baseline: Model, candidate: Model) -> None:
    """Run the weights alone of the checkpoint that the tokens came from, on whichever side it is."""
    for model in (baseline, candidate):
        if model.fingerprint() == baseline.fingerprint():
            _run_weights_alone(model)


def _run_weights_alone(model: Model) -> None:
    if model.declared != (weights_only := model.declared.weights_only()) or model.hazards:
        model.declared, model.hazards = weights_only, ()
        model.warnings += (
            f"The baseline's tokens were written by release 0.1, so {model.name} runs as it did then, "
            "without the scales and the rounding of activations or cache that a server would apply. "
            "Write them again with gate.save_baseline_tokens to judge those too.",
        )


def read_tokens(name: str) -> dict[str, Any]:
    path = Path(name).expanduser()
    try:
        stored = json.loads(path.read_bytes()) if path.stat().st_size <= _MAX_BYTES else None
    except OSError as error:
        raise InputError(
            f"Cannot read gate.baseline_tokens={name}: {error.strerror}. "
            "Check the path, or write the file with gate.save_baseline_tokens."
        ) from error
    except (ValueError, RecursionError):
        stored = None
    if isinstance(stored, dict) and stored.get("kind") == KIND:
        if stored.get("version") not in (_VERSION_OF_0_1, VERSION):
            raise InputError(
                f"gate.baseline_tokens={name} has version {stored.get('version')}, but this release reads "
                f"up to version {VERSION}. Upgrade gates, or write the file again."
            )
        if isinstance(stored.get("conditions"), dict) and isinstance(stored.get("tokens"), list):
            return stored
    raise InputError(
        f"gate.baseline_tokens={name} is not a whole file of baseline tokens. "
        "Write one with gate.save_baseline_tokens."
    )
