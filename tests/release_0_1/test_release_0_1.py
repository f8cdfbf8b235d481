"""What release 0.1 stored still opens, and its commands still give its keys, exit codes and tokens."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import yaml

from gates.cli import main

HERE = Path(__file__).parent
WRITTEN = HERE / "written"
COMMANDS = yaml.safe_load((HERE / "commands.yaml").read_text())
QUICK = ("gate.throughput.enabled=false", "hydra.run.dir=run")
EXACT = {
    *("schema_version", "mode", "verdict", "outcome", "aligned", "decides", "tokens_compared"),
    *("prompt_tokens", "baseline_tokens", "candidate_tokens", "tokens"),
}


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    shutil.copytree(HERE / "model", tmp_path / "model")
    shutil.copy(HERE / "prompts.txt", tmp_path)
    monkeypatch.chdir(tmp_path)


def gates(*arguments):
    return main([*COMMANDS["shared"].split(), *arguments])


def read(path):
    return json.loads(Path(path).read_text())


def rows(path):
    with Path(path).open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def kept(old, new, where):
    """Asserts that `new` has every key of `old`, and the same value wherever no machine can change it."""
    if isinstance(old, dict):
        assert isinstance(new, dict), where
        for key, value in old.items():
            assert key in new, f"{where}.{key} is gone"
            if key == "versions":  # which libraries are installed depends on the platform
                assert {"gates", "python", "torch"} <= new[key].keys()
            elif key in EXACT and not isinstance(value, dict):
                assert new[key] == value, f"{where}.{key}"
            else:
                kept(value, new[key], f"{where}.{key}")
    elif isinstance(old, list) and old and isinstance(old[0], dict):
        assert new, f"{where} is empty"
        ordered = where.endswith((".prompts", ".jobs"))  # other lists may be ranked by a rounded figure
        for index, pair in enumerate(zip(old, new, strict=True) if ordered else [(old[0], new[0])]):
            kept(*pair, f"{where}[{index}]")


@pytest.mark.parametrize("name", COMMANDS["runs"])
def test_the_same_command_gives_the_same_keys_exit_code_and_tokens(name):
    run = COMMANDS["runs"][name]
    assert gates(*run["arguments"].split()) == run["exit"]
    files = [path for path in (WRITTEN / name).rglob("*") if path.is_file()]
    assert files
    for old in files:
        new = old.relative_to(HERE)
        if old.suffix == ".csv":
            assert rows(old)[0].keys() <= rows(new)[0].keys()
        else:
            load = json.loads if old.suffix == ".json" else yaml.safe_load
            kept(load(old.read_text()), load(new.read_text()), str(new))
    if name == "promoted":
        assert (
            read("written/baseline.tokens.json")["tokens"] == read(WRITTEN / "baseline.tokens.json")["tokens"]
        )


@pytest.mark.parametrize(
    ("name", "code", "verdicts"),
    [
        ("promoted", 0, ["promote"]),
        ("rejected", 1, ["reject"]),
        ("error", 2, ["error"]),
        ("sweep", 1, ["promote", "reject"]),
    ],
)
def test_a_stored_folder_merges(name, code, verdicts):
    assert main(["merge", str(WRITTEN / name), "--output", "merged"]) == code
    assert [row["verdict"] for row in rows("merged/summary.csv")] == verdicts


@pytest.mark.parametrize("mode", ["trace", "search"])
def test_a_stored_trace_or_search_is_read_and_known_to_be_no_gate(mode):
    assert main(["merge", str(WRITTEN / mode), "--output", "merged"]) == 2  # a damaged one gives 3
    assert f"holds a {mode}" in Path("merged/summary.csv").read_text(encoding="utf-8-sig")


@pytest.mark.parametrize(("policy", "code"), [("lossless", 0), ("nvfp4_all", 1)])
def test_the_stored_tokens_stand_in_for_the_baseline(policy, code):
    stored = WRITTEN / "baseline.tokens.json"
    assert gates(f"policy={policy}", f"gate.baseline_tokens={stored}", *QUICK) == code
    result = read("run/result.json")
    assert "baseline_tokens" in result["fingerprints"]
    assert [prompt["baseline_tokens"] for prompt in result["prompts"]] == read(stored)["tokens"]


def test_the_stored_policy_file_runs_as_it_was_found():
    assert gates(f"policy={WRITTEN / 'search/search_policy.yaml'}", *QUICK) == 0
    placements = read("run/result.json")["candidate"]["placements"]
    assert {each["format"] for each in placements} == {"lossless12"}
    assert {each["role"] for each in placements} == {"qkv", "attn_out", "gate_up", "down", "head"}


@pytest.mark.parametrize("engine", ["transformers", "gates"])
def test_the_stored_tokens_of_a_mixture_hold_for_formats_under_the_dense_roles(engine):
    run = [*COMMANDS["routed"].split(), f"model.engine={engine}", f"model.path={HERE / 'routed_model'}"]
    run += [f"gate.baseline_tokens={WRITTEN / 'routed.tokens.json'}", *QUICK]
    assert main(run) == 0
    if engine == "transformers":
        assert main([*run, "policy.layers.1.down=bf16", "policy.weights.gate_up=bf16"]) == 1
    assert main([*run, "baseline.weights.expert_gate_up=bf16"]) == 2
