"""The tasks check: the candidate still gets the answers right, where prompts say what is expected.

The package `gates.tasks` imports the HTTP client, so it is imported only when the check runs.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from gates.modes.gate.checks.spec import CheckSpec, Need, Outcome
from gates.modes.gate.observations import Observations, SideRecord
from gates.results.tasks import TasksCheck
from gates.sides.job import Job

if TYPE_CHECKING:
    from gates.tasks.scoring import Item


def _require(job: Job) -> None:
    from gates.tasks.scoring import tasks_of

    tasks_of(job.prompts, str(job.settings.gate.tasks.scorer))


def _items(seen: Observations) -> "list[Item]":
    from gates.tasks.answers import Answer, decoded, replied
    from gates.tasks.scoring import scored, tasks_of

    prompts, (reference, candidate) = seen.job.prompts, seen.records
    if seen.incumbent:
        reference = reference._replace(sequences=list(seen.incumbent.sequences))

    def answer(record: SideRecord, index: int) -> Answer:
        if record.replies:
            return replied(record.replies[index])
        return decoded(record.sequences[index], prompts[index], seen.job)

    return [
        scored(
            task, prompts[task.prompt], *(answer(record, task.prompt) for record in (reference, candidate))
        )
        for task in tasks_of(prompts, str(seen.gate.tasks.scorer))
    ]


def _worst(checks: Sequence[TasksCheck]) -> TasksCheck:
    """A log has each document once for each filter, so the filters are judged apart, and all must pass."""
    worst = max(checks, key=lambda each: (not each["passed"], not each["inconclusive"], each["interval"][1]))
    if len(checks) > 1:
        worst["summary"] += f" That is by {worst['label']}, the worst of {len(checks)} filters."
    return worst


def _judge(seen: Observations, decides: bool) -> Outcome | None:
    from gates.tasks.rule import tasks_check

    if not any(groups := seen.logged or [_items(seen)]):
        return None
    check = _worst([tasks_check(items, seen.gate.tasks.max_drop) for items in groups])
    # Under another gate, only a conclusive drop decides.
    check["decides"] = decides or not (check["passed"] or check["inconclusive"])
    if seen.outputs.broken_at is not None:
        summary = "Accuracy cannot be judged without finite logits at every step."
        check |= {"passed": False, "inconclusive": False, "prompts_needed": None, "summary": summary}
    return Outcome(check, list(_notes(seen)))


def _notes(seen: Observations) -> Iterator[str]:
    unapplied = ", ".join(sorted({key for prompt in seen.job.prompts for key in prompt.request.parameters}))
    if unapplied and not any(record.replies for record in seen.records):
        yield f"The answers that were scored are greedy, without the prompts' {unapplied}."
    if seen.incumbent:
        yield "Accuracy is compared with the incumbent's, whose figures stand in the baseline's place."


CHECK = CheckSpec(
    "tasks",
    _judge,
    Need.RUNNERS,
    decides=["tasks"],
    asked=lambda gate: gate.name in ("tasks", "release") and gate.tasks.scorer is not None,
    require=_require,
    needs_ids=False,
)
