import contextlib
import csv
import io
import json
import threading
from dataclasses import asdict

import psutil
import pytest
from support.tiny import write_checkpoint

from gates.cli import main
from gates.launch import modes as runner
from gates.launch.folders import read_result


@pytest.fixture(scope="session")
def quick(tmp_path_factory):
    """Overrides for a short run on a tiny model."""
    folder = tmp_path_factory.mktemp("quick")
    (folder / "prompts.txt").write_text("One, two,\nThe sky is\n")
    return [
        f"model.path={write_checkpoint(folder / 'model', num_hidden_layers=1)}",
        f"prompts.file={folder / 'prompts.txt'}",
        "generation.max_new_tokens=8",
        "gate.throughput.enabled=false",
        "device=cpu",
    ]


@pytest.fixture(scope="session")
def cells(quick, tmp_path_factory):
    """The folders of two real runs, `promoted` and `rejected`. Copy one to change it."""
    root = tmp_path_factory.mktemp("cells")
    with contextlib.redirect_stdout(io.StringIO()):
        assert main([*quick, "policy=lossless", f"hydra.run.dir={root / 'promoted'}"]) == 0
        assert main([*quick, "policy=nvfp4_all", f"hydra.run.dir={root / 'rejected'}"]) == 1
    return root


@pytest.fixture
def script(monkeypatch, cells):
    """Replaces the runner. Each argument is one job's fate: a cell's name, an exception or a function."""

    def install(*fates):
        remaining = list(fates)

        def run(settings, folder, arguments=()):
            fate = remaining.pop(0)
            if isinstance(fate, BaseException):
                raise fate
            if callable(fate):
                return fate()
            result = read_result(cells / fate)
            result["config"] = asdict(settings)
            result["config"]["model"]["engine"] = result["model"]["engine"]
            return result

        monkeypatch.setattr(runner, "run", run)
        return remaining

    return install


@pytest.fixture
def verdicts():
    """What a sweep's summary.csv says of each job, checked against the job's own result.json."""

    def read(root):
        with (root / "summary.csv").open(encoding="utf-8-sig") as file:
            rows = list(csv.DictReader(file))
        results = [
            json.loads((root / str(number) / "result.json").read_text()) for number in range(len(rows))
        ]
        assert [row["verdict"] for row in rows] == [result["verdict"] for result in results]
        assert (root / "junit.xml").read_text().count("<testsuite ") >= 1
        return [result.get("error", {}).get("kind", result["verdict"]) for result in results]

    return read


@pytest.fixture
def mixed(tmp_path):
    """A sweep's arguments for a promoted, a rejected and a misconfigured job, after the given policies."""
    (tmp_path / "conf/policy").mkdir(parents=True)
    (tmp_path / "conf/policy/misconfigured.yaml").write_text("head: fp7\n")

    def arguments(*first):
        policies = ",".join([*first, "lossless", "nvfp4_all", "misconfigured"])
        return [
            "-m",
            f"--config-dir={tmp_path / 'conf'}",
            f"policy={policies}",
            f"hydra.sweep.dir={tmp_path / 'sweep'}",
        ]

    return arguments


@pytest.fixture
def when_running():
    """Calls `action` on the process of the job in `folder`, as soon as there is one."""
    finished = threading.Event()
    threads = []

    def watch(folder, action):
        while not finished.wait(0.1):
            for process in psutil.process_iter(["cmdline"]):
                if (process.info["cmdline"] or [])[-2:] == ["gates.launch.child", str(folder)]:
                    action(process)
                    return

    def start(folder, action):
        threads.append(threading.Thread(target=watch, args=(folder, action)))
        threads[-1].start()

    yield start
    finished.set()
    for thread in threads:
        thread.join()
