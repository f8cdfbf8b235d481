"""Documented commands, taken as far as their settings."""

import re
import shlex
import shutil
from pathlib import Path

from gates import api
from gates.cli import main
from gates.results.result import NamedResult, read_result

TESTS = Path(__file__).parents[1]


def validated_jobs(command, monkeypatch):
    """The jobs of `command`, none of which runs. Their files are put in the working folder."""
    stored, validated = TESTS / "stored/0.2", []

    def validate(plan):
        for task in plan.tasks:
            task.settings.validate()
            validated.append(task)
        return [NamedResult("", plan.folder, read_result(stored / "promoted/result.json"))]

    shutil.copytree(stored / "my_conf", "my_conf")
    shutil.copytree(stored / "search", "outputs/search")
    shutil.copytree(TESTS.parent / "examples", "examples")
    monkeypatch.setenv("PASSWORD", "secret")
    monkeypatch.setattr(api, "drive", validate)
    two_policies = re.sub(r"policy=glob\(.*?\)", "policy=glob(lossless*)", command)  # each job takes time
    assert main(shlex.split(two_policies)) == 0
    return validated
