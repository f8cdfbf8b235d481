"""Damage to results that release 0.1 really wrote."""

import json
import random
from functools import reduce
from pathlib import Path

import pytest

from gates.report import write_summary
from gates.results.result import NamedResult, read_result
from gates.results.schema import json_schema

CHECKOUT = Path(__file__).parents[2]
WRITTEN = CHECKOUT / "tests/stored/0.1"
GONE = ...


def stored(name):
    return json.loads((WRITTEN / name / "result.json").read_text())


@pytest.fixture
def read_changed(tmp_path):
    def read(name, path, value):
        result = stored(name)
        *parents, last = path.split(".")
        holder = reduce(lambda node, key: node[int(key) if type(node) is list else key], parents, result)
        last = int(last) if type(holder) is list else last
        if value is GONE:
            del holder[last]
        else:
            holder[last] = value
        (tmp_path / "result.json").write_text(json.dumps(result))
        return read_result(tmp_path / "result.json")

    return read


@pytest.mark.parametrize("name", ["promoted", "rejected", "trace", "search", "error", "sweep/0", "sweep/1"])
def test_a_healthy_result_opens_whole(name):
    assert read_result(WRITTEN / name / "result.json") == stored(name)


def test_unknown_keys_and_any_text_are_kept(read_changed):
    check = {"passed": True, "decides": True, "summary": "\ud800", "more": [1]}
    assert read_changed("promoted", "gates.later", check)["gates"]["later"] == check
    assert read_changed("promoted", "prompts.0.later", {})["prompts"][0]["later"] == {}
    assert read_changed("error", "config.\ud800", 1)["config"]["\ud800"] == 1


@pytest.mark.parametrize(
    ("name", "path", "value", "words"),
    [
        ("promoted", "prompts", [7], "'prompts.0'"),
        ("promoted", "prompts", [], "no 'prompts'"),
        ("promoted", "control", GONE, "no 'control'"),
        ("promoted", "gates.batch.passed", "true", "'gates.batch.passed'"),
        ("promoted", "gates.batch.passed", 1, "'gates.batch.passed'"),
        ("promoted", "gates.batch", GONE, "its checks do not"),
        ("promoted", "gates.later", {"passed": True}, "'later.decides'"),
        ("promoted", "gates.later", {"passed": False, "decides": True, "summary": ""}, "its checks do not"),
        ("promoted", "gates.throughput.speedup", float("nan"), "finite"),
        ("promoted", "gates.throughput.candidate.peak_bytes", 10**400, "peak_bytes"),
        ("promoted", "gates.throughput.speedup", 1e308, "speedup"),
        ("promoted", "gates.quality.mean_kl", 1e308, "mean_kl"),
        ("rejected", "verdict", "promote", "its checks do not"),
        ("rejected", "gates.tokens.first_divergence.prompt", 9, "first divergence"),
        ("rejected", "gates.tokens.first_divergence", None, "first divergence"),
        ("rejected", "prompts.0.divergence.prompt", 1, "another prompt"),
        ("rejected", "gates.quality.mean_kl", "0.1", "mean_kl"),
        ("trace", "trace.first_failure.layer", GONE, "'trace.first_failure.layer'"),
        ("trace", "verdict", "promote", "its trace"),
        ("search", "search.trials.0.bytes_held", None, "'search.trials.0.bytes_held'"),
        ("search", "search.winner.trial", -1, "none of its trials"),
        ("search", "search.confirmation", None, "confirmation"),
        ("search", "search.confirmation.gates.quality.passed", False, "its checks do not"),
        ("error", "error.kind", "other", "'error.kind'"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_damage_is_refused_and_named(read_changed, name, path, value, words):
    with pytest.raises(ValueError, match=words):
        read_changed(name, path, value)


def paths(node):
    """Of every key, and of each list's first item."""
    children = node.items() if isinstance(node, dict) else enumerate(node[:1]) if type(node) is list else ()
    return [
        f"{key}{rest}" for key, child in children for rest in ["", *(f".{each}" for each in paths(child))]
    ]


@pytest.mark.slow
def test_whatever_is_read_can_be_summarized(read_changed, tmp_path):
    values = (GONE, None, -1, 10**400, "x", [7], {"x": 7})
    damages = [(name, path) for name in ("rejected", "error") for path in paths(stored(name))]
    draw, read = random.Random(0), 0
    for name, path in draw.sample(damages, 150):
        try:
            result = read_changed(name, path, draw.choice(values))
        except ValueError:
            continue
        write_summary([NamedResult(name, tmp_path, result)], tmp_path)
        read += 1
    assert 0 < read < 150


def test_a_vast_kl_can_be_plotted(read_changed, tmp_path):
    result = read_changed("promoted", "gates.quality.mean_kl", 1e30)
    write_summary([NamedResult("vast", tmp_path, result)], tmp_path)
    assert "<svg" in (tmp_path / "report.html").read_text()


def test_the_published_schema_is_current():
    published = json.loads((CHECKOUT / "docs/result.schema.json").read_text())
    assert json_schema() == published, "Run: python -m gates.results.schema > docs/result.schema.json"
