import json
from xml.etree import ElementTree

import pytest
from support.planted import plant, with_logits, with_steps
from support.searches import LIMITS, SENSITIVE_LAYER, TEXTS, format_of, run_search
from support.tiny import write_checkpoint
from support.tiny_quantized import write_quantized

from gates import cli, report
from gates.common.errors import InputError
from gates.engines.native.engine import NativeEngine
from gates.engines.protocols import Step
from gates.modes.search import trials
from gates.results.result import NamedResult, exit_code

EXACT = {"bf16", "lossless12"}


def is_lossy(engine):
    return any(each.format not in EXACT for each in engine.placements)


@pytest.fixture(scope="module")
def found(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("found")
    result = run_search(model, folder)
    report.write_run(result, folder)
    return result, folder


@pytest.mark.slow
def test_leaves_the_sensitive_matrices_exact_and_shrinks_the_others(model, device, tmp_path):
    result = run_search(model, tmp_path, device=str(device))
    search = result["search"]
    assert (search["outcome"], exit_code(result)) == ("found", 0)
    for role in ("qkv", "attn_out", "gate_up", "down"):
        for layer in range(2):
            sensitive = layer == SENSITIVE_LAYER and role in ("gate_up", "down")
            assert (format_of(result, role, layer) in EXACT) == sensitive, (role, layer)
    gates = search["confirmation"]["gates"]
    assert [gates[name]["decides"] and gates[name]["passed"] for name in ("batch", "quality")] == [True] * 2
    assert search["winner"]["bytes_held"] == gates["throughput"]["candidate"]["weight_bytes_held"]
    assert search["winner"]["bytes_held"] == min(t["bytes_held"] for t in search["trials"] if t["accepted"])


@pytest.mark.slow
def test_a_tied_head_turns_lossy_only_when_bytes_read_count(found, model, tmp_path):
    assert found[0]["search"]["winner"]["policy"]["head"] == "lossless12"
    texts = [f"{text} {index}" for text in TEXTS for index in range(4)]
    result = run_search(
        model, tmp_path, search__minimize="read", search__formats=["fp8_int4"], prompts__texts=texts
    )
    assert result["search"]["winner"]["policy"]["head"] == "fp8_int4"


@pytest.mark.slow
def test_it_chooses_among_the_integer_formats_and_mxfp4(model, tmp_path):
    result = run_search(model, tmp_path, search__formats=["int8", "int4", "mxfp4"])
    assert (result["search"]["outcome"], exit_code(result)) == ("found", 0)
    assert format_of(result, "down", 1 - SENSITIVE_LAYER) in ("int4", "mxfp4")
    assert format_of(result, "down", SENSITIVE_LAYER) in ("bf16", "int8")


@pytest.mark.slow
def test_the_policy_file_runs_as_it_is(found, model, tmp_path):
    result, folder = found
    arguments = [
        f"policy={folder / 'search_policy.yaml'}",
        f"model.path={model}",
        "device=cpu",
        "gate=quality",
    ]
    arguments += ["prompts.limit=2", "generation.max_new_tokens=4", "gate.throughput.enabled=false"]
    arguments += [f"gate.quality.{name}={limit}" for name, limit in LIMITS.items()]
    assert cli.main([*arguments, f"hydra.run.dir={tmp_path}"]) == 0
    gated = json.loads((tmp_path / "result.json").read_text())
    assert gated["candidate"]["placements"] == result["candidate"]["placements"]


def test_it_never_reads_as_a_passed_gate(found, tmp_path, capsys):
    result, folder = found
    assert result["gates"] == {}
    report.print_run(result)
    report.print_summary([NamedResult("policy=lossless", folder, result)])
    shown = capsys.readouterr().out + (folder / "summary.md").read_text()
    assert "POLICY FOUND" in shown
    assert "promote" not in shown.lower()
    assert ElementTree.parse(folder / "junit.xml").find(".//skipped") is not None
    assert cli.main(["merge", str(folder), "--output", str(tmp_path)]) == 2


def test_plots_size_against_kl(found):
    words = " ".join(ElementTree.parse(found[1] / "search.svg").getroot().itertext())
    assert all(each in words for each in ("weights held", "mean KL", "winner", "held out: passes"))


@pytest.mark.slow
def test_the_confirmation_rejects_an_overfit_and_is_not_retried(model, tmp_path, monkeypatch):
    """Lossy mixes are sound on the short search prompts, and damaged on the long held-out ones."""
    texts = [text * 6 if index % 2 else text for index, text in enumerate(TEXTS)]
    long_prefills = []

    def damage(logits, positions, phase):
        logits[positions > 40, :100] += 1

    def change(engine):
        def watch(step, positions, phase):
            if phase == "prefill" and positions[0] > 40:
                long_prefills.append(id(engine))
            return step

        with_steps(watch)(engine)
        if is_lossy(engine):
            with_logits(damage)(engine)

    plant(monkeypatch, change)
    (tmp_path / "search_policy.yaml").write_text("# Passed its confirmation.\n")
    result = run_search(model, tmp_path, prompts__texts=texts)
    report.write_run(result, tmp_path)
    assert (result["search"]["outcome"], exit_code(result)) == ("failed_confirmation", 1)
    assert len(set(long_prefills)) == 1
    assert not (tmp_path / "search_policy.yaml").exists()
    assert (tmp_path / "search_rejected.yaml").read_text().startswith("# REJECTED")


@pytest.mark.slow
def test_the_batch_gate_decides_the_confirmation(model, tmp_path, monkeypatch):
    plant(monkeypatch, with_steps(lambda step, rows, _: Step(step.logits + 1e-5 * len(rows), step.tokens)))
    result = run_search(model, tmp_path, search__formats=["lossless12"])
    gates = result["search"]["confirmation"]["gates"]
    assert (gates["quality"]["passed"], gates["batch"]["passed"], exit_code(result)) == (True, False, 1)


@pytest.mark.slow
def test_the_budget_is_a_hard_limit_on_the_engines_that_run(model, tmp_path, monkeypatch):
    ran, open_session = [], NativeEngine.open

    def opening(engine, lengths):
        if any(each.format != "bf16" for each in engine.placements) and engine not in ran:
            ran.append(engine)
        return open_session(engine, lengths)

    monkeypatch.setattr(NativeEngine, "open", opening)
    search = run_search(model, tmp_path, search__budget=11)["search"]
    assert search["out_of_budget"]
    assert search["evaluations"] == len(ran) + 1 == 11  # the floor is measured on unchanged weights
    assert [probe["layers"] for probe in search["probes"] if probe["role"] != "head"] == [[0, 1]] * 4


@pytest.mark.slow
def test_replaying_the_baseline_changes_no_figure(found, model, tmp_path, monkeypatch):
    monkeypatch.setattr(trials, "MOST_BYTES", 0)
    assert run_search(model, tmp_path)["search"]["trials"] == found[0]["search"]["trials"]


@pytest.mark.slow
def test_strict_takes_the_certified_head_and_keeps_the_tokens(model, tmp_path):
    formats = ["lossless12", "certified_fp8"]
    result = run_search(
        model, tmp_path, gate__name="strict", search__minimize="read", search__formats=formats
    )
    assert result["search"]["winner"]["policy"]["head"] == "certified_fp8"
    tokens = result["search"]["confirmation"]["gates"]["tokens"]
    assert (tokens["decides"], tokens["passed"]) == (True, True)


@pytest.mark.slow
@pytest.mark.parametrize("gate", ["strict", "quality"])
def test_exits_1_if_nothing_smaller_passes(model, tmp_path, monkeypatch, gate):
    def damage(logits, positions, phase):
        logits[:, 7] += 50

    plant(monkeypatch, lambda engine: is_lossy(engine) and with_logits(damage)(engine))
    result = run_search(model, tmp_path, gate__name=gate, search__formats=["nvfp4"])
    report.write_run(result, tmp_path)
    assert (result["search"]["outcome"], exit_code(result)) == ("nothing_smaller", 1)
    assert result["search"]["trials"]
    assert not list(tmp_path.glob("*.yaml"))


def test_a_baseline_that_is_not_finite_rejects(model, tmp_path, monkeypatch):
    plant(monkeypatch, with_logits(lambda logits, *_: logits.fill_(float("nan"))), "baseline")
    result = run_search(model, tmp_path)
    assert exit_code(result) == 1
    assert "not finite" in result["summary"]


def test_no_listed_format_is_smaller_than_a_quantized_checkpoint(tmp_path):
    source = write_checkpoint(tmp_path / "source", num_hidden_layers=1, tie_word_embeddings=True)
    quantized = write_quantized(source, tmp_path / "nvfp4", "modelopt_nvfp4")
    result = run_search(quantized, tmp_path, search__formats=["block_fp8", "row_fp8"])
    assert (exit_code(result), result["search"]["evaluations"]) == (1, 0)


@pytest.mark.slow
def test_starts_from_the_baseline_and_ignores_the_formats_of_policy(model, tmp_path):
    result = run_search(
        model,
        tmp_path,
        baseline__weights__down="row_fp8",
        policy__weights__qkv="nvfp4",
        search__formats=["lossless12"],
    )
    weights = result["search"]["winner"]["policy"]["weights"]
    assert (weights["down"], weights["qkv"], exit_code(result)) == ("row_fp8", "lossless12", 0)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"search__formats": []}, "search.formats is empty"),
        ({"search__formats": ["int3"]}, "search.formats=int3"),
        ({"search__budget": 10}, "Raise it to 11"),
        ({"search__held_out": 1.0}, "search.held_out"),
        ({"search__margin": float("nan")}, "search.margin"),
        ({"prompts__texts": ["a b", "A  b", "c"]}, "leaves 1 and 1"),
        ({"generation__max_new_tokens": 1}, "max_new_tokens=1"),
        ({"policy__prefill": "bf16"}, "search.minimize=read"),
        ({"policy__kernels": "vendor", "search__formats": ["certified_fp8"]}, "kernels=invariant"),
        ({"gate__save_baseline_tokens": "tokens.json"}, "a search parts them"),
        ({"model__engine": "transformers"}, "no bytes to save"),
    ],
)
def test_refuses(model, tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        run_search(model, tmp_path, **overrides)
