"""`mode=gate`, one way down: open the sides, observe them, check, and give the verdict."""

from gates.modes.gate.answering import observe_answers, require_answerable
from gates.modes.gate.checks import asked_checks, gates_of, run_checks
from gates.modes.gate.checks.artifact import file_differences
from gates.modes.gate.checks.spec import Need
from gates.modes.gate.incumbent import against, measure_incumbent, require_measurable
from gates.modes.gate.observations import Observations
from gates.modes.gate.observe import observe, require_observable
from gates.modes.gate.verdict import early_rejection, gate_result
from gates.results.result import Result, promotes
from gates.sides import coverage
from gates.sides.job import Job
from gates.sides.tokens_file import load_tokens, save_tokens


def run_gate(job: Job) -> Result:
    gate, checks = job.settings.gate, asked_checks(job.settings.gate, job.without_ids)
    require_checkable(job)
    stored, notes = None, []
    if gate.baseline_tokens is not None:
        stored, note = load_tokens(gate.baseline_tokens, job.baseline, job.workload, job.arguments)
        notes.append(note)
    differences = file_differences(job)
    if rejection := early_rejection(job, differences):
        return rejection

    incumbent = measure_incumbent(job) if job.incumbent else None
    if job.without_ids:
        seen = observe_answers(job, differences)
    else:
        seen = observe(job, _needs_scores(job), stored, differences)
    seen = against(incumbent, seen) if incumbent else seen
    outcomes = run_checks(checks, seen)
    if promotes(gates_of(outcomes)):
        _require_covered(seen)

    for runner in seen.runners:
        runner.finish()
    if (name := gate.save_baseline_tokens) is not None:
        notes.append(save_tokens(name, job.baseline, job.workload, seen.outputs.baseline))
    return gate_result(seen, outcomes, notes)


def require_checkable(job: Job) -> None:
    """Raises `InputError` for all that can be refused before any weights load."""
    for check in asked_checks(job.settings.gate, job.without_ids):
        check.require(job)
    if job.without_ids:
        require_answerable(job)
    require_observable(job, _needs_scores(job))
    if job.incumbent:
        require_measurable(job)
    coverage.require_decode_step(job.settings.generation, job.control)


def _needs_scores(job: Job) -> bool:
    return any(Need.SCORES in check.needs for check in asked_checks(job.settings.gate))


def _require_covered(seen: Observations) -> None:
    """Refuse a promotion that would vouch for something which never ran."""
    if any(seen.steps) or not seen.job.without_ids:
        coverage.require_decode_compared(seen.steps, seen.job.control)
    coverage.require_compared(seen.job, seen.runners, seen.ran, baseline_ran=not seen.records[0].recalled)
