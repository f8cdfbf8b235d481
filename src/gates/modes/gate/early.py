"""The rejection of a candidate by its files alone, before any weights load."""

from collections.abc import Sequence

from gates.modes.gate.checks.artifact import add_artifact, artifact_check
from gates.prompts import Prompt
from gates.results.artifact import ArtifactDifference, NotRun
from gates.results.result import PromptResult, Result
from gates.sides.account import account
from gates.sides.job import Job


def early_rejection(job: Job, differences: Sequence[ArtifactDifference]) -> Result | None:
    """None where the run may go on. It keeps the keys that programs read on any rejection."""
    # Unequal fused parts reject only after the run, whose figures show whether a new export is worthwhile.
    at_once = [each for each in differences if each["name"] not in ("fused_scales", "fused_schemes")]
    if artifact_check(at_once, job.settings.gate)["passed"]:
        return None
    check = artifact_check(differences, job.settings.gate)
    skipped: NotRun = {
        "passed": None,
        "decides": False,
        "summary": "Not run: the candidate's files reject it.",
    }
    result = account(job, None, "reject", check["summary"])
    result["gates"] = {
        "artifact": check,
        "tokens": {**skipped, "first_divergence": None, "compared": 0, "matching_prompts": 0},
        "batch": {**skipped, "bit_identical": None},
        "quality": {**skipped, "mean_kl": None},
        "throughput": {**skipped, "timings": [], "speedup": None, "notes": []},
    }
    result["tokens_compared"] = 0
    result["prompts"] = [_unanswered(prompt) for prompt in job.prompts]
    if (name := job.settings.gate.save_baseline_tokens) is not None:
        result["notes"].append(f"{name} was not written, as the baseline did not run.")
    add_artifact(result, check)
    return result


def _unanswered(prompt: Prompt) -> PromptResult:
    return {
        "prompt_tokens": prompt.tokens,
        "baseline_tokens": [],
        "candidate_tokens": [],
        "text": prompt.text,
        "shared_text": "",
        "baseline_text": "",
        "candidate_text": "",
        "divergence": None,
    }
