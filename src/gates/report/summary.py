"""The jobs of a sweep or a merge -> one document."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from gates.common.text import MISSING, counted, number, size, times
from gates.report import outcome
from gates.report.choice import Group, choice_section, trade_off_charts
from gates.report.document import Block, Document, Line, Paragraph, Section, Span, Table
from gates.results.choice import weight_bytes
from gates.results.result import NamedResult, Result, checks_of, quality_of, throughput_of

COUNTED_AS = {
    "promote": "promoted",
    "reject": "rejected",
    "inconclusive": "inconclusive",
    "aligned": "traced and aligned",
    "diverged": "traced and diverged",
    "found": "searched with a policy found",
    "not found": "searched with none found",
    "ranked": "ranked",
    "error": "with an error",
}


def summary_document(
    jobs: Sequence[NamedResult], groups: Sequence[Group], folder: Path | None = None, brief: bool = False
) -> Document:
    """Links to the jobs' own reports are relative to `folder`."""
    shared, varied, labels = _split_names([job.name for job in jobs])
    origins = [_origin(job.result) for job in jobs]
    known = [origin for origin in dict.fromkeys(origins) if origin]
    trend = len(known) > 1
    scored = any("tasks" in job.result["gates"] for job in jobs)
    rows = [
        [
            Span(label, link=_link(job, folder)),
            *_cells(job.result, brief),
            *[_accuracy(job.result)] * scored,
            *[origin or MISSING] * trend,
        ]
        for job, label, origin in zip(jobs, labels, origins, strict=True)
    ]
    reasons: list[list[Line]] = [
        [label, job.result["summary"]]
        for job, label in zip(jobs, labels, strict=True)
        if job.result["verdict"] == "error" or (job.result["verdict"] == "reject" and not brief)
    ]
    columns = [
        varied,
        "verdict",
        "prompt:step" if brief else "first divergence",
        "mean KL",
        "speed-up",
        "size",
        *["accuracy"] * scored,
    ]
    notes = _notes(jobs, labels, brief)
    charts = (
        [] if brief else trade_off_charts(groups, [job.result for job in jobs], labels) + _unmeasured(jobs)
    )
    sections = [
        choice_section(groups, labels),
        Section("Jobs", [Table(columns + ["made"] * trend, rows, "lllrrr" + "r" * scored + "l" * trend)]),
        Section("KL against size and speed", charts),
        Section("Rejections and errors", [Table([], reasons, "ll")] if reasons else []),
        Section("Notes", [] if brief else [Paragraph(note) for note in notes]),
    ]
    words = Counter(outcome.verdict_word(job.result) for job in jobs)
    devices = dict.fromkeys(job.result["device"] for job in jobs if "device" in job.result)
    return Document(
        title=counted(len(jobs), "job") + (f" with {shared}" if shared else ""),
        outcome=_worst(jobs),
        headline=counted(len(jobs), "job")
        + (f" on {', '.join(devices)}" if devices else "")
        + (f", {known[0]}" if len(known) == 1 else ""),
        summary=", ".join(f"{words[word]} {phrase}" for word, phrase in COUNTED_AS.items() if words[word]),
        notes=notes if brief else [],  # only the terminal puts a document's notes below its tables
        sections=[section for section in sections if section.blocks],
        warnings=_with_holders([job.result.get("warnings", []) for job in jobs], jobs, labels),
    )


def _origin(result: Result) -> str:
    """The day and the short commit, as far as they are known."""
    commit, dash, dirty = result.get("commit", "").partition("-")
    return f"{result.get('date', '')[:10]} {commit[:7]}{dash}{dirty}".strip()


def _split_names(names: list[str]) -> tuple[str, str, list[str]]:
    """The overrides that all jobs share, a heading for what is left of each name, and those remainders."""
    words = [name.split(" ") for name in names]
    shared = [word for word in words[0] if "=" in word and all(word in each for each in words)]
    labels = [" ".join(word for word in each if word not in shared) for each in words]
    if not all(labels):
        return "", "job", names
    key = labels[0].partition("=")[0]
    if all(label.startswith(f"{key}=") and label.count("=") == 1 for label in labels):
        return " ".join(shared), key, [label.partition("=")[2] for label in labels]
    return " ".join(shared), "job", labels


def _link(job: NamedResult, folder: Path | None) -> str | None:
    report = job.folder / "report.html"
    if folder is None or not report.is_file():
        return None
    return "./" + quote(os.fsencode(Path(os.path.relpath(report, folder)).as_posix()))


def _cells(result: Result, brief: bool) -> list[Line]:
    quality, throughput = quality_of(result), throughput_of(result)
    return [
        outcome.outcome(result),
        _first_divergence(result, brief),
        ("≥ " if quality and quality.get("top_k") else "") + number(quality["mean_kl"] if quality else None),
        times(throughput["speedup"] if throughput else None),
        size(weight_bytes(result)),
    ]


def _accuracy(result: Result) -> str:
    """The candidate's, and its change in points."""
    tasks = result["gates"].get("tasks")
    return f"{tasks['candidate']['accuracy']:.1%} ({0 - 100 * tasks['drop']:+.1f})" if tasks else MISSING


def _first_divergence(result: Result, brief: bool) -> str:
    if "trace" in result and (failure := result["trace"]["first_failure"]):
        return failure["op"] if failure["layer"] is None else f"layer {failure['layer']} {failure['op']}"
    if "tokens" not in checks_of(result):
        return MISSING
    found = result["gates"]["tokens"]["first_divergence"]
    if found is None:
        return "never"
    return ("{prompt}:{step}" if brief else "prompt {prompt}, step {step}").format_map(found)


def _worst(jobs: Sequence[NamedResult]) -> Span:
    """The outcome behind the exit code. It is a promotion only if every job is a promoted gate."""
    results = [job.result for job in jobs]
    worst = max(
        results,
        key=lambda each: (
            outcome.job_exit_code(each),
            not outcome.is_inconclusive(each),
            each["mode"] != "gate",
        ),
    )
    if outcome.job_exit_code(worst) == 0 and any(map(outcome.expects_rejection, results)):
        return Span("AS EXPECTED", "info")
    label = outcome.outcome(worst)
    if all(job.result.get("control") for job in jobs):
        return label
    return Span(label.text.replace(" (control)", ""), label.style)


def _notes(jobs: Sequence[NamedResult], labels: list[str], brief: bool) -> list[str]:
    sentences = []
    for job in jobs:
        result = job.result
        throughput = result["gates"].get("throughput")
        notes = [] if brief else list(result["notes"])
        if outcome.has_random_weights(result) and not any("random" in note for note in notes):
            notes.append("The weights are random, so the verdict says nothing about a trained model.")
        if (quality := quality_of(result)) and (top_k := quality.get("top_k")):
            notes.append(f"Mean KL is a lower bound, from the top {top_k} logprobs.")
        sentences.append(notes + (throughput["notes"] if throughput else []))
    return _with_holders(sentences, jobs, labels)


def _with_holders(sentences: list[list[str]], jobs: Sequence[NamedResult], labels: list[str]) -> list[str]:
    """Each distinct sentence, followed by the jobs that have it unless all do."""
    holders: dict[str, list[str]] = {}
    for own, label in zip(sentences, labels, strict=True):
        for note in dict.fromkeys(own):
            holders.setdefault(note, []).append(label)
    finished = sum(job.result["verdict"] != "error" for job in jobs)
    return [
        note if len(names) >= finished else f"{note} ({'; '.join(names)})" for note, names in holders.items()
    ]


def _unmeasured(jobs: Sequence[NamedResult]) -> list[Block]:
    count = sum("tokens" in checks_of(job.result) and not quality_of(job.result) for job in jobs)
    hint = "gate.measure_quality=true measures it under the strict gate too."
    return (
        [Paragraph(Span(f"KL was not measured in {counted(count, 'job')}. {hint}", "dim"))] if count else []
    )
