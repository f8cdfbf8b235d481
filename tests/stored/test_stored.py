"""What earlier releases stored still opens, and their commands give the same keys, exit codes and tokens."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import yaml
from safetensors.torch import load_file
from support.commands import validated_jobs

from gates.cli import main

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
RELEASES = ("0.1", "0.2")
COMMANDS = {release: yaml.safe_load((HERE / release / "commands.yaml").read_text()) for release in RELEASES}
DOCUMENTED = [line for line in (HERE / "0.2/documented.txt").read_text().splitlines() if line[0] != "#"]
QUICK = ("gate.throughput.enabled=false", "hydra.run.dir=run")
EXACT = {
    *("schema_version", "mode", "verdict", "outcome", "aligned", "decides", "tokens_compared"),
    *("prompt_tokens", "baseline_tokens", "candidate_tokens", "tokens"),
}


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    for name in ("model", "routed_model", "rounded_model"):
        shutil.copytree(HERE / name, tmp_path / name)
    shutil.copy(HERE / "prompts.txt", tmp_path)
    monkeypatch.chdir(tmp_path)


def gates(*arguments):
    return main([*COMMANDS["0.2"]["shared"].split(), *arguments])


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


@pytest.mark.parametrize(
    ("release", "name"), [(release, name) for release in RELEASES for name in COMMANDS[release]["runs"]]
)
def test_the_same_command_gives_the_same_keys_exit_code_and_tokens(release, name):
    run, stored = COMMANDS[release]["runs"][name], HERE / release
    assert main([*COMMANDS[release]["shared"].split(), *run["arguments"].split()]) == run["exit"]
    files = [path for path in (stored / name).rglob("*") if path.is_file()]
    assert files
    for old in files:
        new = "written" / old.relative_to(stored)
        if old.suffix == ".csv":
            assert rows(old)[0].keys() <= rows(new)[0].keys()
        else:
            load = json.loads if old.suffix == ".json" else yaml.safe_load
            kept(load(old.read_text()), load(new.read_text()), str(new))
    if name == "promoted":
        assert (
            read("written/baseline.tokens.json")["tokens"] == read(stored / "baseline.tokens.json")["tokens"]
        )
    if name == "exported":
        old, new = (load_file(folder / "export/model.safetensors") for folder in (stored, Path("written")))
        assert old.keys() == new.keys()
        assert all(
            old[key].dtype == new[key].dtype and old[key].float().equal(new[key].float()) for key in old
        )


@pytest.mark.parametrize(
    ("name", "code", "verdicts"),
    [
        *((f"{release}/promoted", 0, ["promote"]) for release in RELEASES),
        *((f"{release}/rejected", 1, ["reject"]) for release in RELEASES),
        *((f"{release}/error", 2, ["error"]) for release in RELEASES),
        *((f"{release}/sweep", 1, ["promote", "reject"]) for release in RELEASES),
        ("0.2/exported", 0, ["promote"]),
        ("0.2/served", 1, ["inconclusive"]),
    ],
)
def test_a_stored_folder_merges(name, code, verdicts):
    assert main(["merge", str(HERE / name), "--output", "merged"]) == code
    assert [row["verdict"] for row in rows("merged/summary.csv")] == verdicts


@pytest.mark.parametrize("name", ["0.1/trace", "0.1/search", "0.2/trace", "0.2/search", "0.2/rank"])
def test_a_stored_result_of_another_mode_is_read_and_known_to_be_no_gate(name):
    assert main(["merge", str(HERE / name), "--output", "merged"]) == 2  # a damaged one gives 3
    assert f"holds a {Path(name).name}" in Path("merged/summary.csv").read_text(encoding="utf-8-sig")


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize(("policy", "code"), [("lossless", 0), ("nvfp4_all", 1)])
def test_the_stored_tokens_stand_in_for_the_baseline(release, policy, code):
    stored = HERE / release / "baseline.tokens.json"
    assert gates(f"policy={policy}", f"gate.baseline_tokens={stored}", *QUICK) == code
    result = read("run/result.json")
    assert "baseline_tokens" in result["fingerprints"]
    assert [prompt["baseline_tokens"] for prompt in result["prompts"]] == read(stored)["tokens"]


@pytest.mark.parametrize("release", RELEASES)
def test_the_stored_policy_file_runs_as_it_was_found(release):
    assert gates(f"policy={HERE / release / 'search/search_policy.yaml'}", *QUICK) == 0
    placements = read("run/result.json")["candidate"]["placements"]
    assert {each["format"] for each in placements} == {"lossless12"}
    assert {each["role"] for each in placements} == {"qkv", "attn_out", "gate_up", "down", "head"}


@pytest.mark.parametrize("engine", ["transformers", "gates"])
def test_the_stored_tokens_of_a_mixture_hold_for_formats_under_the_dense_roles(engine):
    run = [*COMMANDS["0.1"]["routed"].split(), f"model.engine={engine}"]
    run += [f"gate.baseline_tokens={HERE / '0.1/routed.tokens.json'}", *QUICK]
    assert main(run) == 0
    if engine == "transformers":
        assert main([*run, "policy.layers.1.down=bf16", "policy.weights.gate_up=bf16"]) == 1
    assert main([*run, "baseline.weights.expert_gate_up=bf16"]) == 2


@pytest.mark.parametrize(
    ("name", "other_arithmetic"),
    [
        ("routed", "baseline.weights.expert_gate_up=bf16"),
        ("experts", "baseline.weights.expert_down=row_fp8"),
        ("rounded", "baseline.activations=bf16"),
        ("dynamic", "baseline.kv_cache=bf16"),
    ],
)
def test_stored_tokens_hold_for_their_own_arithmetic_and_no_other(name, other_arithmetic):
    stored = HERE / f"0.2/{name}.tokens.json"
    run = [*COMMANDS["0.2"]["tokens"][name].split(), f"gate.baseline_tokens={stored}", *QUICK]
    assert gates(*run) == 0
    assert [prompt["candidate_tokens"] for prompt in read("run/result.json")["prompts"]] == read(stored)[
        "tokens"
    ]
    assert gates(*run, other_arithmetic) == 2
    assert "gate.save_baseline_tokens" in read("run/result.json")["error"]["message"]


def test_tokens_of_prompts_that_have_other_ids_today_must_be_saved_again():
    Path("a.jsonl").write_text(json.dumps(COMMANDS["0.1"]["instruction"]))
    stored = f"gate.baseline_tokens={HERE / '0.1/instruction.tokens.json'}"
    assert gates("prompts.file=a.jsonl", "prompts.column=instruction", stored, *QUICK) == 2
    assert "gate.save_baseline_tokens" in read("run/result.json")["error"]["message"]
    Path("a.jsonl").write_text(json.dumps(COMMANDS["0.1"]["instruction"] | {"input": ""}))
    assert gates("prompts.file=a.jsonl", "prompts.column=instruction", stored, *QUICK) == 0


def test_the_stored_export_computes_what_was_judged():
    export = HERE / "0.2/export"
    judged = ("baseline=fp8_dynamic", "baseline.for_export=true")
    assert gates(*judged, f"policy.checkpoint={export}", "gate=quality", *QUICK) == 0
    result = read("run/result.json")
    assert result["gates"]["quality"]["mean_kl"] == 0
    assert read(export / "gates_verdict.json")["export"]["fingerprint"] == result["candidate"]["fingerprint"]


@pytest.mark.parametrize("side", ["baseline", "policy"])
def test_the_stored_recording_stands_in_for_its_server(side):
    """Its two tokens for each prompt are too few for a verdict, so the figures are compared."""
    recording = HERE / "0.2/recording.json"
    assert main([*COMMANDS["0.2"]["release"].split(), f"{side}.recording={recording}", *QUICK]) == 1
    result, then = read("run/result.json"), read(HERE / "0.2/served/result.json")
    assert [each["prompt_tokens"] for each in result["prompts"]] == [
        each["prompt_tokens"] for each in then["prompts"]
    ]
    assert result["gates"]["release"]["inconclusive"]
    assert 0 < result["gates"]["release"]["mean_kl"] < 1e-4


@pytest.mark.parametrize("command", DOCUMENTED)
def test_a_documented_command_still_gives_valid_settings(command, monkeypatch):
    assert validated_jobs(command, monkeypatch)
