"""Pairs the samples that lm-evaluation-harness logged for two sides with --log_samples.

A line is one document under one filter, with the value of each metric. Only the file's name has the task.
"""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gates.common.errors import InputError
from gates.common.text import counted, one_line
from gates.engines.text.samples import sample_files
from gates.prompts.opening import open_bytes
from gates.results.artifact import ArtifactDifference
from gates.settings.gate import TaskSettings
from gates.sides.side import Side
from gates.tasks.scoring import Item

_FILE_NAME = re.compile(r"samples_(.+)_\d{4}-\d\d-\d\dT[\d.-]+\.jsonl(?:\.gz)?")
_IN_ORDER = json.JSONEncoder(sort_keys=True)
_REMEDY = "Give the samples_*.jsonl that lm_eval writes with --log_samples, as it wrote it."


class _Key(NamedTuple):
    task: str
    document: int
    content: int
    """A hash of the document and its target, since files of several tasks may have been joined."""
    filter: str


class _Sample(NamedTuple):
    metric: str
    right: bool
    asked: int
    """A hash of the requests, with their few-shot examples and generation settings."""


class Logged(NamedTuple):
    by_filter: list[list[Item]]
    differences: list[ArtifactDifference]


def pair_samples(baseline: Side, candidate: Side, settings: TaskSettings) -> Logged:
    """Raises `InputError` unless both sides hold the same documents, scored right or wrong by one metric."""
    files = [sample_files(side.policy, side.key) for side in (baseline, candidate)]
    # A lone file may have been renamed. It is then of the other side's task.
    named = [task for each in files for task in map(_task_of, each) if task]
    unnamed = named[0] if named and all(len(each) == 1 for each in files) else ""
    theirs, ours = (
        _read(paths, f"{side.key}.scores", unnamed, settings)
        for paths, side in zip(files, (baseline, candidate), strict=True)
    )
    _require_paired(theirs, ours)
    by_filter: dict[str, list[Item]] = {}
    for key, sample in theirs.items():
        scorer = sys.intern(f"{sample.metric},{key.filter}")
        by_filter.setdefault(key.filter, []).append(Item(_name(key), scorer, (sample.right, ours[key].right)))
    other = [key for key, sample in theirs.items() if sample.asked != ours[key].asked]
    if not other:
        return Logged(list(by_filter.values()), [])
    summary = (
        f"The sides got other prompts or generation settings in {counted(len(other), 'sample')}, such as "
        f"{_name(other[0])}. Compare --num_fewshot, --apply_chat_template and --gen_kwargs."
    )
    return Logged(list(by_filter.values()), [{"name": "logged_requests", "summary": summary}])


def _task_of(path: Path) -> str | None:
    return found[1] if (found := _FILE_NAME.fullmatch(path.name)) else None


def _hash(value: Any) -> int:
    return hash(_IN_ORDER.encode(value))


def _name(key: _Key) -> str:
    return f"{key.task} doc_id {key.document}".strip()


def _read(paths: list[Path], setting: str, unnamed: str, settings: TaskSettings) -> dict[_Key, _Sample]:
    samples: dict[_Key, _Sample] = {}
    filters: dict[str, None] = {}
    files: dict[str, Path] = {}
    for path in paths:
        task = _task_of(path) or unnamed
        if files.setdefault(task, path) != path:
            raise InputError(
                f"{setting} holds two runs of one task, {files[task]} and {path}. Name one file, or a folder "
                "with one run."
            )
        for where, record in _records(path, setting):
            filters[name := sys.intern(str(record.get("filter", "none")))] = None
            if settings.filter not in (None, name):
                continue
            content = record.get("doc_hash") or record.get("doc"), str(record.get("target"))
            key = _Key(task, record["doc_id"], _hash(content), name)
            metric = _metric(record, settings.metric, where)
            sample = _Sample(metric, record[metric] == 1, _hash(record.get("arguments")))
            if samples.setdefault(key, sample) != sample:
                raise InputError(f"{where} scores {_name(key)} again, and differently. Give one run a file.")
    if filters and not samples:
        raise InputError(
            f"{setting} has no filter {settings.filter}. Set gate.tasks.filter to one of: "
            f"{one_line(', '.join(filters))}."
        )
    if not samples:
        raise InputError(f"{setting} holds no samples. {_REMEDY}")
    return samples


def _records(path: Path, setting: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """A line at a time, since a log can take gigabytes. No message quotes a line, which may be private."""
    with open_bytes(str(path), setting) as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            where = f"{path}, line {number}"
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                raise InputError(f"{where} is no whole line of JSON in UTF-8. {_REMEDY}") from None
            if not isinstance(record, dict) or type(record.get("doc_id")) is not int:
                raise InputError(f"{where} has no whole number as its doc_id. {_REMEDY}")
            yield where, record


def _metric(record: dict[str, Any], chosen: str | None, where: str) -> str:
    """The name of the metric to judge by, whose value is known to be 0 or 1."""
    names = record.get("metrics")
    if not isinstance(names, list) or not names:
        if chosen is None:
            raise InputError(f"{where} lists no metrics. Name the key of one with gate.tasks.metric=NAME.")
        names = [chosen]
    name = str(names[0]) if chosen is None and len(names) == 1 else chosen
    if name is None or name not in names:
        raise InputError(
            f"{where} has the metrics {one_line(', '.join(map(str, names)))}. Choose one, as in "
            f"gate.tasks.metric={one_line(str(names[0]))}."
        )
    if (value := record.get(name)) not in (0, 1):
        shown = f"is {value:.3g}" if isinstance(value, float) else "is neither 0 nor 1"
        raise InputError(
            f"In {where}, {one_line(name)} {shown}, but accuracy needs 0 or 1 for each document. Choose a "
            "metric that is right or wrong with gate.tasks.metric, or run the task again."
        )
    return sys.intern(name)


def _require_paired(baseline: dict[_Key, _Sample], candidate: dict[_Key, _Sample]) -> None:
    for name, own, other in (("baseline", baseline, candidate), ("policy", candidate, baseline)):
        if alone := [key for key in own if key not in other]:
            raise InputError(
                f"The sides cover other documents: only {name}.scores has {counted(len(alone), 'sample')}, "
                f"such as {_name(alone[0])} with the filter {one_line(alone[0].filter)}. Run both with the "
                "same tasks, dataset and --limit."
            )
    if key := next((key for key in baseline if baseline[key].metric != candidate[key].metric), None):
        raise InputError(
            f"{_name(key)} is scored by {one_line(baseline[key].metric)} on one side, and by "
            f"{one_line(candidate[key].metric)} on the other. Run both with the same task."
        )
