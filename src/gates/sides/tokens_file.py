"""A file of baseline tokens, as far as it can be read without the run that uses it."""

from typing import Any

from gates.checkpoint import Model
from gates.common.stored_file import StoredFile
from gates.settings.run import Settings

TOKENS_FILE = StoredFile(
    kind="gates baseline tokens",
    version=2,
    noun="file of baseline tokens",
    read_by="gate.baseline_tokens",
    written_by="gate.save_baseline_tokens",
    max_bytes=256 << 20,
)
_VERSION_OF_0_1 = 1


def read_tokens(settings: Settings) -> dict[str, Any] | None:
    """The file that stands in for the run's baseline, if one does."""
    if settings.mode != "gate" or (name := settings.gate.baseline_tokens) is None:
        return None
    stored = TOKENS_FILE.read(name)
    if not isinstance(stored.get("conditions"), dict) or not isinstance(stored.get("tokens"), list):
        raise TOKENS_FILE.damaged(name)
    return stored


def written_by_0_1(stored: dict[str, Any] | None) -> bool:
    """Whether it is a file from release 0.1, which holds only for what that release ran."""
    return stored is not None and stored["version"] == _VERSION_OF_0_1


def keep_arithmetic_of_0_1(baseline: Model, candidate: Model) -> None:
    """Run the weights alone of the checkpoint that the tokens came from, on whichever side it is."""
    for model in (baseline, candidate):
        if model.fingerprint() == baseline.fingerprint():
            _round_codes(model)
            _run_weights_alone(model)


def _round_codes(model: Model) -> None:
    if model.round_codes():
        model.warnings += (
            f"The baseline's tokens were written by release 0.1, so the Q8_0 and Q4_0 weights of "
            f"{model.name} stay rounded to bf16. Write them again with gate.save_baseline_tokens to run "
            "the stored codes.",
        )


def _run_weights_alone(model: Model) -> None:
    if model.quant_config != (weights_only := model.quant_config.weights_only()) or model.serving_issues:
        model.quant_config, model.serving_issues = weights_only, ()
        model.warnings += (
            f"The baseline's tokens were written by release 0.1, so {model.name} runs as it did then, "
            "without the scales and the rounding of activations or cache that a server would apply. "
            "Write them again with gate.save_baseline_tokens to judge those too.",
        )
