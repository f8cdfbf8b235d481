"""The cache of baselines, and the file of tokens that users keep."""

import json
import multiprocessing
import os
import platform
import random
import signal
import sys
import zipfile
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from support.planted import plant, run_gate, settings_for, with_logits
from support.tiny import write_variant

from gates.common.errors import InputError
from gates.sides import baseline_cache, logits_cache, provenance
from gates.sides.job import open_job
from gates.sides.sweep_memory import shared_between_jobs

CACHED = {"gate__cache_baseline": True}
LOSSY = {"policy__weights__down": "nvfp4"}


@pytest.fixture(autouse=True)
def entries(tmp_path, monkeypatch):
    monkeypatch.setenv("GATES_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "baselines"


def outcome(result):
    return result["verdict"], result["prompts"]


def generation(model, **overrides):
    """The baseline's sequences, and whether they came from the cache."""
    job = open_job(settings_for(model, **CACHED | {"generation__max_new_tokens": 2} | overrides), model)
    return baseline_cache.BaselineCache.of(job).generate(job.baseline.load())


def test_candidates_share_one_baseline_generation(model, monkeypatch):
    fresh = run_gate(model, **LOSSY)
    assert not run_gate(model, **CACHED)["baseline"]["cached"]
    plant(monkeypatch, lambda engine: setattr(engine, "generate", pytest.fail), "baseline")
    again = run_gate(model, **CACHED, **LOSSY, baseline__name="renamed", gate__throughput__enabled=True)
    assert again["baseline"]["cached"]
    assert outcome(again) == outcome(fresh)
    assert any(each["side"] == "baseline" for each in again["gates"]["throughput"]["timings"])


def decode_steps(monkeypatch):
    """A list that gets an entry for each step that a baseline decodes."""
    steps = []
    plant(monkeypatch, with_logits(lambda *given: steps.extend({"decode"} & {given[2]})), "baseline")
    return steps


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "engine", "passes"),
    [("llama", "gates", 1), ("qwen3_moe", "gates", 1), ("llama", "transformers", 2)],
)
@pytest.mark.parametrize(
    ("place", "on_disk"), [("cpu", True), ("cpu", False), pytest.param("cuda", False, marks=pytest.mark.gpu)]
)
def test_candidates_share_the_baselines_logits(
    family, engine, passes, place, on_disk, entries, tmp_path, monkeypatch
):
    """transformers generates in one pass, and scores in another."""
    model, steps = write_variant(tmp_path / "model", family, num_hidden_layers=1), decode_steps(monkeypatch)
    settings = {"gate__name": "quality", "generation__max_new_tokens": 40, "generation__stop_at_eos": False}
    settings |= {"model__engine": engine, "device": place}
    lossy = settings | {"policy__weights__qkv": "nvfp4"}
    monkeypatch.setattr(logits_cache, "DISK_DEVICES", ("cpu",) * on_disk)
    fresh, whole = run_gate(model, **lossy), len(steps)
    with nullcontext() if on_disk else shared_between_jobs():
        assert not run_gate(model, **CACHED, **settings, policy__weights__qkv="int8")["baseline"]["cached"]
        steps.clear()
        again = run_gate(model, **CACHED, **lossy)
    assert (again["baseline"]["cached"], any(entries.glob("*.logits"))) == (True, on_disk)
    for_the_peak = 3 * (place == "cuda" and engine == "transformers")  # in place of its generation
    assert len(steps) == whole - 39 * passes + for_the_peak  # the others are those of the batch check
    assert (outcome(again), again["gates"]["quality"]) == (outcome(fresh), fresh["gates"]["quality"])


@pytest.mark.slow
def test_logits_in_memory_last_for_one_sweep_and_one_baseline_and_must_fit(model, monkeypatch):
    def is_cached(**overrides):
        return run_gate(model, **CACHED, gate__name="quality", **overrides)["baseline"]["cached"]

    monkeypatch.setattr(logits_cache, "DISK_DEVICES", ())
    with shared_between_jobs():
        assert (is_cached(), is_cached()) == (False, True)
        assert (is_cached(baseline__head="int8"), is_cached()) == (False, False)
    assert not is_cached()
    monkeypatch.setattr(logits_cache, "free_bytes", lambda device: 1000)
    with shared_between_jobs():
        assert (is_cached(), is_cached()) == (False, False)


@pytest.mark.slow
def test_only_the_last_baselines_logits_are_kept_and_only_while_intact(model, entries, monkeypatch):
    def is_cached(**overrides):
        return run_gate(model, **CACHED, gate__name="quality", **overrides)["baseline"]["cached"]

    assert (is_cached(), is_cached(), is_cached(generation__max_new_tokens=5)) == (False, True, False)
    (kept,) = entries.glob("*.logits")
    data = bytearray(kept.read_bytes())
    data[len(data) // 2] ^= 1
    kept.write_bytes(data)
    assert [is_cached(generation__max_new_tokens=5) for _ in range(2)] == [False, True]
    monkeypatch.setattr(logits_cache, "MAX_BYTES", 100)
    assert (is_cached(), is_cached()) == (False, False)


def test_a_full_disk_costs_only_the_cached_logits(model, entries, monkeypatch, caplog):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(zipfile.ZipFile, "writestr", full)
    assert run_gate(model, **CACHED, gate__name="quality")["verdict"] == "promote"
    assert not list(entries.glob("*.logits"))
    assert "No space left" in caplog.text


def test_whatever_can_change_a_bit_misses_the_cache(model, other_weights, monkeypatch):
    def is_cached(**overrides):
        return generation(model, **overrides)[1]

    assert (is_cached(), is_cached()) == (False, True)
    for key, value in {
        "baseline__checkpoint": str(other_weights),
        "baseline__head": "row_fp8",
        "baseline__layers": {0: {"down": "row_fp8"}},
        "baseline__kernels": "vendor",
        "model__engine": "transformers",
        "prompts__chat": True,
        "generation__max_new_tokens": 3,
        "generation__batch_size": 2,
        "generation__stop_at_eos": False,
    }.items():
        assert not is_cached(**{key: value}), key
    for owner, name, value in (
        (provenance, "code_fingerprint", "edited"),
        (provenance, "versions", {"torch": "0"}),
        (platform, "machine", "another"),
        (torch, "get_num_threads", 99),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, lambda value=value: value)
            assert not is_cached(), name
    assert is_cached()


def test_a_damaged_entry_is_generated_again(model, entries, caplog):
    expected, _ = generation(model)
    (path,) = entries.iterdir()
    whole = path.read_text()
    edited = json.loads(whole)
    edited["value"][0][0] += 1
    generation(model, baseline__head="nvfp4")
    (foreign,) = (each.read_text() for each in entries.iterdir() if each != path)
    for damaged in ("", whole[:-9], "[]", "{}", "\0" * len(whole), json.dumps(edited), foreign):
        path.write_text(damaged)
        assert (*generation(model), path.read_text()) == (expected, False, whole)
    assert "damaged" in caplog.text


def test_a_cache_that_cannot_be_written_costs_only_a_warning(model, entries, caplog):
    entries.parent.write_text("a file")
    assert run_gate(model, **CACHED)["verdict"] == "promote"
    assert "GATES_CACHE_DIR" in caplog.text


def test_a_baseline_that_was_not_finite_is_not_kept(model, entries, tmp_path, monkeypatch):
    plant(monkeypatch, with_logits(lambda logits, *_: logits.fill_(torch.nan)), "baseline")
    result = run_gate(model, **CACHED, gate__save_baseline_tokens=str(tmp_path / "tokens.json"))
    assert result["verdict"] == "reject"
    assert not entries.exists()
    assert not (tmp_path / "tokens.json").exists()


def write_and_die(sequences, calls):
    """Be killed at the given call or return, counted from the start of the write."""

    def count(frame, event, argument):
        nonlocal calls
        if (calls := calls - 1) < 0:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(count)
    baseline_cache.write_entry("key", sequences)
    sys.setprofile(None)


def write_often(sequences):
    for _ in range(100):
        baseline_cache.write_entry("key", sequences)


def start(target, *arguments):
    process = multiprocessing.get_context("fork").Process(target=target, args=arguments)
    process.start()
    return process


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_writer_killed_at_any_moment_leaves_all_or_nothing(entries, caplog):
    sequences, seen = [[1, 2, 3]] * 1000, set()
    for calls in range(0, 10_000, 10):
        (entries / "key.json").unlink(missing_ok=True)
        writer = start(write_and_die, sequences, calls)
        writer.join()
        found = baseline_cache.read_entry("key")
        assert found in (None, sequences)
        seen.add((writer.exitcode, found is None))
        if writer.exitcode == 0:
            break
    assert seen == {(-signal.SIGKILL, True), (-signal.SIGKILL, False), (0, False)}
    assert "damaged" not in caplog.text


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_racing_writers_never_show_a_reader_a_mixture():
    versions = [[random.Random(seed).choices(range(300), k=2000 + seed)] for seed in range(3)]
    baseline_cache.write_entry("key", versions[0])
    writers = [start(write_often, each) for each in versions]
    while any(writer.is_alive() for writer in writers):
        assert baseline_cache.read_entry("key") in versions
    assert [writer.exitcode for writer in writers] == [0, 0, 0]


@pytest.fixture
def stored(model, tmp_path):
    path = tmp_path / "kept" / "tokens.json"
    run_gate(model, gate__save_baseline_tokens=str(path))
    return path


def test_stored_tokens_catch_a_change_that_moves_both_sides(model, stored, monkeypatch):
    result = run_gate(model, gate__baseline_tokens=str(stored), generation__batch_size=2)
    assert (result["verdict"], result["control"]) == ("promote", False)
    plant(monkeypatch, with_logits(lambda logits, *_: logits.neg_()), "baseline", "candidate")
    assert run_gate(model)["verdict"] == "promote"
    result = run_gate(model, gate__baseline_tokens=str(stored))
    assert (result["verdict"], result["explanation"]["kind"]) == ("reject", "damage")
    assert any("baseline also departs" in note for note in result["notes"])
    assert [each["baseline_tokens"] for each in result["prompts"]] == json.loads(stored.read_text())["tokens"]


def test_stored_tokens_of_another_run_are_refused(model, other_weights, stored):
    for overrides, message in (
        ({"model__path": str(other_weights)}, "other weights"),
        ({"prompts__chat": True}, "other prompts"),
        ({"baseline__head": "row_fp8"}, "other formats"),
        ({"generation__max_new_tokens": 5}, "max_new_tokens=6"),
        ({"generation__stop_at_eos": False}, "stop_at_eos=true"),
        ({"gate__name": "quality"}, "would decide nothing"),
        ({"gate__baseline_tokens": str(stored.parent / "absent")}, "Cannot read"),
    ):
        with pytest.raises(InputError, match=message):
            run_gate(model, **{"gate__baseline_tokens": str(stored)} | overrides)


def test_damaged_stored_tokens_are_refused(model, stored):
    text = stored.read_text()
    whole = json.loads(text)
    first, *rest = whole["tokens"]
    cases = [[], rest, [[], *rest], [first[:-1], *rest], [[*first[:-1], 301], *rest], [None, *rest]]
    edits = [*({"tokens": each} for each in cases), {"version": 3}, {"conditions": None}]
    for damaged in ("", text[:-5], "[]", *(json.dumps(whole | each) for each in edits)):
        stored.write_text(damaged)
        with pytest.raises(InputError, match=r"gate\.baseline_tokens"):
            run_gate(model, gate__baseline_tokens=str(stored))
    stored.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert run_gate(model, gate__baseline_tokens=str(stored))["verdict"] == "promote"


def test_saving_replaces_only_a_file_of_its_own_kind(model, stored):
    assert run_gate(model, gate__save_baseline_tokens=str(stored))["verdict"] == "promote"
    for path in (model / "config.json", stored.parent, stored / "below"):
        with pytest.raises(InputError, match=r"gate\.save_baseline_tokens"):
            run_gate(model, gate__save_baseline_tokens=str(path))


@pytest.mark.parametrize("rounding", [{}, {"activations": "fp8_token"}, {"kv_cache": "fp8"}], ids=str)
def test_tokens_from_before_the_fp8_kernels_must_be_saved_again_where_those_run(
    rounding, model, tmp_path, device
):
    sides = {"weights__down": "row_fp8"} | rounding
    settings = {f"{side}__{key}": value for side in ("baseline", "policy") for key, value in sides.items()}
    run, path = partial(run_gate, model, device=device.type, **settings), tmp_path / "tokens.json"
    placements = run(gate__save_baseline_tokens=str(path))["baseline"]["placements"]
    assert run(gate__baseline_tokens=str(path))["verdict"] == "promote"

    earlier = json.loads(path.read_text())
    del earlier["conditions"]["fp8_kernels"]
    path.write_text(json.dumps(earlier))
    in_fp8 = any(each["kernel"] == "cuda_fp8" for each in placements)
    if in_fp8 or (device.type == "cuda" and "kv_cache" in rounding):
        with pytest.raises(InputError, match=f"other kernels for FP8.*gate.save_baseline_tokens={path}$"):
            run(gate__baseline_tokens=str(path))
    else:
        assert run(gate__baseline_tokens=str(path))["verdict"] == "promote"
