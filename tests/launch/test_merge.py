import csv
import json
import shutil

import pytest

from gates.cli import main


@pytest.fixture
def merge(cells, tmp_path, monkeypatch):
    """Merges in a copy of the cells, and gives the exit code and each row's verdict."""
    monkeypatch.chdir(shutil.copytree(cells, tmp_path / "cells"))

    def run(*arguments):
        code = main(["merge", *arguments, "--output", "merged"])
        with (tmp_path / "cells/merged/summary.csv").open(encoding="utf-8-sig") as file:
            return code, [row["verdict"] for row in csv.DictReader(file)]

    return run


@pytest.fixture
def result(merge, tmp_path):
    return tmp_path / "cells/promoted/result.json"


def test_the_highest_code_wins(merge):
    assert merge("promoted") == (0, ["promote"])
    assert merge("promoted", "rejected", "--count=2") == (1, ["promote", "reject"])


def test_a_missing_cell_is_a_fault(merge):
    assert merge("promoted", "gone") == (3, ["promote", "error"])
    assert merge("promoted", "./promoted/", "--count=2") == (3, ["promote", "error"])


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: "",
        lambda text: "[]",
        lambda text: '{"schema_version": 1, "mode": "gate", "verdict": "promote"}',
        lambda text: text.replace('"schema_version": 1', '"schema_version": 2'),
        lambda text: text.replace('"passed": true', '"passed": false', 1),
        lambda text: json.dumps(json.loads(text) | {"gates": {}}),
        lambda text: json.dumps(json.loads(text) | {"verdict": "pass"}),
        lambda text: json.dumps(json.loads(text) | {"candidate": 1}),
        lambda text: text.replace('"first_divergence"', '"first_divergenc"'),
    ],
)
def test_a_damaged_cell_is_a_fault(merge, result, damage):
    result.write_text(damage(result.read_text()))
    assert merge("promoted", "rejected") == (3, ["error", "reject"])


@pytest.mark.parametrize("mode", ["trace", "search"])
def test_only_a_gate_passes(merge, result, mode):
    result.write_text(json.dumps(json.loads(result.read_text()) | {"mode": mode}))
    assert merge("promoted") == (2, ["error"])


@pytest.mark.slow
def test_a_sweep_counts_with_every_job_that_it_planned(merge, script, tmp_path):
    script("promoted", "promoted")
    assert main(["-m", "device=cpu", "policy=bf16,lossless", "hydra.sweep.dir=first"]) == 0
    moved = (tmp_path / "cells/first").rename("sweep")
    assert merge("sweep", "rejected") == (1, ["promote", "promote", "reject"])
    shutil.rmtree(moved / "1")
    assert merge("sweep") == (3, ["promote", "error"])


def test_the_output_never_replaces_a_run(result):
    assert main(["merge", "rejected", "--output", "promoted"]) == 2
    assert result.exists()
