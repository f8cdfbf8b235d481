"""The registry of checks. A gate run and a search's trials are judged by these alone."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, cast

from gates.modes.gate.checks import (
    answers,
    artifact,
    batch,
    chat,
    paths,
    prefill,
    quality,
    release,
    tasks,
    throughput,
    tokens,
    top_k,
)
from gates.modes.gate.checks.spec import CheckSpec, Need, Outcome
from gates.modes.gate.observations import Evidence, Outputs
from gates.results.result import Gates
from gates.settings.gate import GateSettings

CHECKS: list[CheckSpec[Any]] = [
    tokens.CHECK,
    batch.CHECK,
    quality.CHECK,
    release.CHECK,
    tasks.CHECK,
    answers.CHECK,
    paths.CHECK,
    top_k.CHECK,
    prefill.CHECK,
    artifact.CHECK,
    chat.CHECK,
    throughput.CHECK,
]
"""In the order in which they run and are reported."""


def asked_checks(gate: GateSettings, without_ids: bool = False) -> list[CheckSpec[Any]]:
    return [check for check in CHECKS if check.asked(gate) and not (without_ids and check.needs_ids)]


def run_checks(checks: Iterable[CheckSpec[Any]], seen: Evidence) -> dict[str, Outcome]:
    outcomes = {check.name: check.judge(seen, seen.gate.name in check.decides) for check in checks}
    return {name: outcome for name, outcome in outcomes.items() if outcome is not None}


def gates_of(outcomes: Mapping[str, Outcome], why_skipped: str | None = None) -> Gates:
    """The section `gates` of a result, with a placeholder for each check that has one and did not run."""
    gates: dict[str, Mapping[str, Any]] = {}
    for check in CHECKS:
        if check.name in outcomes:
            gates[check.name] = outcomes[check.name].check
        elif check.placeholder is not None:
            summary = why_skipped or check.placeholder.get("summary", "Not run.")
            gates[check.name] = {"passed": None, "decides": False, **check.placeholder, "summary": summary}
    return cast(Gates, gates)


def judge_outputs(outputs: Outputs, gate: GateSettings) -> Gates:
    """The checks that need no runner, and the quality figures in any case, from a comparison at hand."""
    asked = asked_checks(replace(gate, measure_quality=True))
    return gates_of(
        run_checks((each for each in asked if Need.RUNNERS not in each.needs), Evidence(gate, outputs))
    )
