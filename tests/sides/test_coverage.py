"""The roads to a promotion that vouches for something which never ran."""

import copy
import json
import shutil

import pytest
from support.planted import plant, run_gate
from support.tiny import edit_json, write_checkpoint

from gates.common.errors import InputError
from gates.results.result import error_result, exit_code, promotes, read_result
from gates.sides import loading
from gates.sides.side import Side

LOSSLESS = {"policy__weights__gate_up": "lossless12"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("two_layers"), num_hidden_layers=2)


@pytest.fixture
def no_loading(monkeypatch):
    monkeypatch.setattr(Side, "load", lambda *_: pytest.fail("weights were loaded"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (LOSSLESS | {"generation__max_new_tokens": 1, "policy__prefill": "bf16"}, "decode would never run"),
        (LOSSLESS | {"generation__max_new_tokens": 1}, "decode would never run"),
        ({"generation__max_new_tokens": 0}, "nothing to compare"),
        ({"generation__max_new_tokens": 5000}, "4,?096"),
        ({"policy__layers": {2: {"down": "nvfp4"}}}, "layers 0 to 1"),
        ({"gate__throughput__min_speedup": 1.1}, "needs timings"),
        ({"gate__quality__max_mean_kl": float("nan")}, "max_mean_kl"),
        ({"gate__quality__min_top1_agreement": 97.0}, "share from 0 to 1"),
        ({"gate__top_k__k": 302}, "301 tokens"),
        ({"gate__top_k__k": 0}, "1 or more"),
    ],
)
def test_bad_input_is_refused_before_loading(model, no_loading, overrides, message):
    with pytest.raises(InputError, match=message):
        run_gate(model, **overrides)


def test_memory_is_estimated_before_loading(model, no_loading, monkeypatch):
    monkeypatch.setattr(loading, "free_bytes", lambda device: 1 << 20)
    with pytest.raises(MemoryError, match="smaller model"):
        run_gate(model)
    monkeypatch.setattr(loading, "free_bytes", lambda device: 8 << 20)
    with pytest.raises(MemoryError, match=r"generation\.batch_size"):
        run_gate(model, generation__max_new_tokens=4000)


@pytest.mark.slow
@pytest.mark.parametrize("gate", ["strict", "quality"])
def test_sequences_that_all_end_at_once_compare_no_decode(model, tmp_path, gate):
    firsts = [each["baseline_tokens"][0] for each in run_gate(model)["prompts"]]
    folder = shutil.copytree(model, tmp_path / "model")
    edit_json(folder / "generation_config.json", eos_token_id=firsts)
    policy = {"policy__weights__down": "nvfp4", "policy__prefill": "bf16", "gate__name": gate}
    with pytest.raises(InputError, match="ended at its first token"):
        run_gate(folder, **policy)
    assert run_gate(folder, **policy, generation__stop_at_eos=False)["verdict"] == "reject"


@pytest.mark.slow
@pytest.mark.parametrize("gate", ["strict", "quality"])
@pytest.mark.parametrize("side", ["baseline", "candidate"])
@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_a_changed_matrix_that_never_runs_is_refused(model, monkeypatch, gate, side, phase):
    def detach(engine):
        """The placement stays in the engine's account, with earlier calls, but nothing passes through it."""
        (index,) = (
            index
            for index, each in enumerate(engine.placements)
            if (each.role, each.layer, each.phase) == ("gate_up", 1, phase)
        )
        engine.placements[index] = copy.copy(engine.placements[index])
        engine.placements[index].calls = 3

    plant(monkeypatch, detach, side)
    with pytest.raises(InputError, match=rf"{side}'s gate_up of layer 1 \({phase}\) never ran"):
        run_gate(model, **LOSSLESS, gate__name=gate)


@pytest.mark.parametrize(
    "changes",
    [
        {"format": "bf16"},
        {"format": "bf16", "note": "fell back"},
        {"format": "bf16", "requested": "bf16"},
        {"role": "another"},
    ],
)
def test_an_engine_that_ignores_its_policy_is_refused(model, monkeypatch, changes):
    def ignore(engine):
        for each in engine.placements:
            if each.role == "down":
                vars(each).update(changes)

    plant(monkeypatch, ignore)
    with pytest.raises(InputError, match="asks for fp8_int4 in down"):
        run_gate(model, **LOSSLESS, policy__weights__down="fp8_int4")


@pytest.mark.parametrize("kept", [[0], [0, 1]])
def test_lossless12_may_leave_some_matrices_in_bf16_but_not_all(model, monkeypatch, kept):
    def keep(engine):
        for each in engine.placements:
            if each.role == "gate_up" and each.layer in kept:
                each.format, each.note = "bf16", "stays bf16"

    plant(monkeypatch, keep)
    if len(kept) == 2:
        with pytest.raises(InputError, match="changes nothing"):
            run_gate(model, **LOSSLESS)
    else:
        result = run_gate(model, **LOSSLESS)
        assert result["verdict"] == "promote"
        assert "In the candidate, gate_up (1 matrix): stays bf16." in result["notes"]


def test_a_deciding_check_that_was_skipped_never_promotes():
    passed = {"passed": True, "decides": True}
    assert promotes({"tokens": passed, "batch": passed})
    assert not promotes({})
    assert not promotes({"tokens": passed})
    assert not promotes({"tokens": passed | {"decides": False}, "batch": passed})
    assert not promotes({"quality": passed | {"passed": None}, "batch": passed})


def test_a_damaged_result_is_not_read(model, tmp_path):
    path, result = tmp_path / "result.json", run_gate(model)
    path.write_text(text := json.dumps(result))
    assert read_result(path) == result
    for damaged in ({"gates": {}}, {"verdict": "yes"}, {"schema_version": 2}, {"prompts": None}):
        path.write_text(json.dumps(result | damaged))
        with pytest.raises(ValueError, match=r"^it"):
            read_result(path)
    path.write_text(text[:-1])
    with pytest.raises(json.JSONDecodeError):
        read_result(path)


def test_errors_have_their_exit_codes():
    assert exit_code(error_result({"kind": "input", "message": ""})) == 2
    assert exit_code(error_result({"kind": "fault", "message": ""})) == 3
