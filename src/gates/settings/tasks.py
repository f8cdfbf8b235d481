"""Which sides and settings go together under `gate=tasks`."""

from typing import TYPE_CHECKING

from gates.common.errors import InputError

if TYPE_CHECKING:
    from gates.settings.run import Settings


def validate_tasks(settings: "Settings") -> None:
    gate, logged = settings.gate, [side.scores is not None for side in settings.all_sides]
    if any(logged) and not settings.by_answers:
        raise InputError(
            "Logged samples hold only right and wrong. Judge them with gate=tasks and mode=gate."
        )
    if not any(logged) and (gate.tasks.metric, gate.tasks.filter) != (None, None):
        raise InputError(
            "gate.tasks.metric and gate.tasks.filter choose among logged samples. Set baseline.scores and "
            "policy.scores, or remove them."
        )
    if gate.rule.by_answers and settings.mode == "search":
        raise InputError(
            "A search cannot go by accuracy. Search with gate=release, and then gate its winner."
        )
    if not settings.by_answers:
        return
    if gate.tasks.scorer is None:
        raise InputError("gate=tasks needs a scorer. Set gate.tasks.scorer=auto.")
    if any(logged):
        _validate_logged(settings, all(logged))
    elif settings.prompts.file is None:
        raise InputError(
            "gate=tasks needs prompts with an expected answer each. Set prompts.file, or give the samples of "
            "lm-evaluation-harness with baseline.scores and policy.scores."
        )
    if any(side.remote for side in settings.sides):
        _validate_without_ids(settings)


def _validate_logged(settings: "Settings", both: bool) -> None:
    if not both:
        raise InputError(
            "Logged samples are paired only with other logged samples, since lm-evaluation-harness asks and "
            "scores in its own way. Run it on both sides, and set baseline.scores and policy.scores."
        )
    if (settings.prompts.file, settings.prompts.limit) != (None, None):
        raise InputError("Logged samples bring their own prompts. Remove prompts.file and prompts.limit.")
    if settings.gate.tasks.scorer != "auto":
        raise InputError(
            "Logged samples are scored already. Remove gate.tasks.scorer, and choose among their metrics "
            "with gate.tasks.metric."
        )


def _validate_without_ids(settings: "Settings") -> None:
    gate = settings.gate
    if settings.policy.recording is not None:
        raise InputError(
            "A recording's answers did not pass through its server's chat endpoint, so under gate=tasks it "
            "can only be the baseline. Use gate=release, which scores the expected answers too."
        )
    asked = {
        "gate.top_k.k": gate.top_k.k,
        "gate.prefill.enabled": gate.prefill.enabled,
        "gate.measure_quality": gate.measure_quality,
        "gate.noise_floor": gate.noise_floor,
        "gate.batch_invariant": gate.batch_invariant,
        "gate.baseline_tokens": gate.baseline_tokens,
        "gate.save_baseline_tokens": gate.save_baseline_tokens,
        "gate.throughput.min_speedup": gate.throughput.min_speedup,
        "gate.throughput.max_memory_gib": gate.throughput.max_memory_gib,
        "baseline.server.record": settings.baseline.server.record,
        "policy.server.record": settings.policy.server.record,
    }
    for key, value in asked.items():
        if value is not None and value is not False:
            raise InputError(
                f"{key} needs more of a side than its answers, which is all that gate=tasks takes from a "
                "server or a file. Remove it, or use gate=release."
            )
