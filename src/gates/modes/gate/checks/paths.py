"""The paths check: a server's answers are sound alone, under load and from its prefix cache."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, cast

import pandas as pd

from gates.common.text import counted
from gates.compare.confidence import estimate_over_prompts
from gates.compare.divergence import Texts
from gates.compare.top_k import compare_by_top_k, compare_tops, scorer_of
from gates.engines.protocols import Advance, Generated, Top
from gates.modes.gate.checks.answers import answer_faults, answer_figures
from gates.modes.gate.checks.spec import CheckSpec, Need, Outcome, judge_differences
from gates.modes.gate.observations import Observations, SideRecord
from gates.modes.gate.paths import OWN_LIMIT, PATHS, against_own_scoring, answers_on, on_path, sample
from gates.results.artifact import ArtifactDifference
from gates.results.paths import PathFigures, PathName, PathsCheck
from gates.results.release import INCUMBENT_FACTOR, PROMPT_FACTOR
from gates.sides.workload import Workload

if TYPE_CHECKING:
    from gates.engines.server.live import LiveServer
    from gates.engines.server.remote import Remote

Compare = Callable[[PathName, list[int]], pd.DataFrame]
"""A path and some prompts -> the comparison of their answers."""


def paths_check(
    server: "Remote",
    workload: Workload,
    allow: Sequence[str],
    count: int | None = None,
    baseline: Compare | None = None,
    limit: float = OWN_LIMIT,
    settle: bool = True,
    incumbent: pd.DataFrame | None = None,
) -> Outcome:
    """Without `baseline`, each path is held against the server's own scoring.

    A path takes `count` prompts at first. With `settle`, it takes all where those leave a doubt.
    """
    compare, total = baseline or partial(_own, server, workload), len(workload.prompts)
    differences: list[ArtifactDifference] = []
    figures = []
    for path in PATHS if server.live or server.paths else ():
        chosen = sample(total, count) if server.live else sorted(server.paths[path])
        if not (server.live or baseline):
            chosen = sorted(server.paths[f"{path}, scored"])
        found, clear = _figures(path, compare(path, chosen), chosen, limit, incumbent)
        if settle and not clear and server.live and len(chosen) < total:
            found, _ = _figures(path, compare(path, list(range(total))), range(total), limit, incumbent)
        figures.append(found)
    if not figures:
        summary = "The recording has no answers alone, under load or from the prefix cache. Record it again."
        differences.append({"name": "unrecorded_paths", "summary": summary})

    against = "the baseline" if baseline else "the server's own scoring"
    judged = judge_differences(differences, allow, f"Every path is within {limit:.3g} of {against}.")
    failed = [each for each in figures if not each["passed"]]
    faults = " ".join(each["summary"] for each in failed)
    check: PathsCheck = {
        **judged,
        "passed": judged["passed"] and not failed,
        "summary": f"Against {against}: {faults}" if failed else judged["summary"],
        "inconclusive": judged["passed"] and bool(failed) and all(each["inconclusive"] for each in failed),
        "reference": "baseline" if baseline else "own_scoring",
        "max_mean_kl": limit,
        "paths": figures,
        "cached_tokens": server.findings.cache_hits,
    }
    unused = "The prefix cache was not exercised: the server took no prompt token from it."
    return Outcome(check, [unused] if check["cached_tokens"] == 0 else [])


def _figures(
    path: PathName, steps: pd.DataFrame, chosen: Sequence[int], limit: float, incumbent: pd.DataFrame | None
) -> tuple[PathFigures, bool]:
    """Also whether the outcome is so clear that more prompts would not change it."""
    subject = f"Answered {PATHS[path]}"
    found: PathFigures = {
        "name": path,
        "passed": False,
        "inconclusive": False,
        "prompts": len(chosen),
        "mean_kl": None,
        "interval": None,
        "summary": f"{subject}, its logprobs are missing or not finite.",
    }
    if steps.prompt.nunique() < len(chosen) or not steps.finite.all():
        return found, True
    mean, by_prompt = estimate_over_prompts(steps.kl, steps.prompt), steps.groupby("prompt").kl.mean()
    theirs = None if incumbent is None else incumbent[incumbent.prompt.isin(chosen)]
    faults = answer_faults(answer_figures(steps, limit, theirs))
    if theirs is not None:  # a prompt that is as hard for the incumbent is no fault
        by_prompt *= (
            by_prompt > INCUMBENT_FACTOR * theirs.groupby("prompt").kl.mean()[list(chosen)].to_numpy()
        )
    if by_prompt.max() > PROMPT_FACTOR * limit:
        faults = [f"Prompt {chosen[int(by_prompt.idxmax())]} has a mean KL of {by_prompt.max():.3g}."]
    passed, beyond = mean.mean <= limit and not faults, mean.low > limit
    side = "within" if mean.mean <= limit else "beyond"
    summary = (
        f"{subject}, {counted(len(chosen), 'prompt')} have a mean KL of {mean.mean:.3g} "
        f"(95%: {mean.low:.3g} to {mean.high:.3g}), {side} {limit:.3g}."
    )
    found |= {
        "passed": passed,
        "inconclusive": not (passed or beyond or faults),
        "mean_kl": mean.mean,
        "interval": [mean.low, mean.high],
        "summary": " ".join([summary, *([] if beyond else faults)]),
    }
    return found, beyond or (passed and mean.high <= limit)


def _own(server: "Remote", workload: Workload, path: PathName, chosen: list[int]) -> pd.DataFrame:
    answers = answers_on(server, path, workload, chosen)
    return _broken_where(answers, against_own_scoring(server, path, workload, chosen, answers))


def _against(
    baseline: SideRecord,
    server: "Remote",
    workload: Workload,
    texts: Texts,
    path: PathName,
    chosen: list[int],
) -> pd.DataFrame:
    theirs = [baseline.sequences[index] for index in chosen]
    if baseline.side.policy.recording:  # it cannot score, so the server is fed its tokens
        live = cast("LiveServer", server)

        def follow(part: Workload, indices: list[int], advance: Advance, through_cache: bool) -> list[Top]:
            fed = [baseline.sequences[index].tokens for index in indices]
            return live.decode_along(
                part.prompts, fed, part.settings, part.end_tokens, advance, through_cache
            )

        recorded = [cast(Top, each.top) for each in theirs]
        return compare_tops(recorded, on_path(live, path, workload, chosen, follow), workload.end_tokens)
    answers = answers_on(server, path, workload, chosen)
    along = replace(texts, prompts=workload.only(chosen).prompts, sequences=[each.tokens for each in answers])
    score = scorer_of(baseline.runner, workload.settings.batch_size)
    steps = compare_by_top_k([theirs, answers], 1, score, along, "baseline")
    return _broken_where(answers, steps)


def _broken_where(answers: Sequence[Generated], steps: pd.DataFrame) -> pd.DataFrame:
    """An answer stops before a step that is not finite, so the comparison has no row for that step."""
    return steps.assign(finite=steps.finite & all(each.finite for each in answers))


def _judge(seen: Observations, decides: bool) -> Outcome | None:
    baseline, candidate = seen.records
    workload = seen.job.workload
    for record in seen.records:  # a recording must serve under any gate, and as either side
        if record.side.policy.server.record is not None:
            for path in PATHS:
                _own(cast("Remote", record.runner), workload, path, sample(len(workload.prompts)))
    if not candidate.side.policy.remote:
        return None
    server, count = cast("Remote", candidate.runner), candidate.side.policy.server.alone_prompts
    if seen.gate.rule.main == "release":
        compare = partial(_against, baseline, server, workload, seen.outputs.texts)
        hopeful = seen.outputs.scores.kl.mean() <= seen.budget  # or no path could save the run
        return paths_check(
            server, workload, seen.gate.allow, count, compare, seen.budget, hopeful, seen.excuses
        )
    return paths_check(server, workload, seen.gate.allow, count)


CHECK = CheckSpec("paths", _judge, Need.TOKENS | Need.RUNNERS)
