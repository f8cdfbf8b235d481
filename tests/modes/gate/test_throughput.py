import json
from types import SimpleNamespace

import pytest
import torch
from support.driving import open_engine
from support.gguf_writer import write_gguf
from support.planted import plant, run_gate, with_steps
from support.tiny import write_variant

from gates.engines.native.session import NativeSession
from gates.modes.gate import timing
from gates.report.throughput import throughput_section

TIMED = {"gate__throughput__enabled": True, "policy__weights__gate_up": "lossless12"}


@pytest.fixture
def clock(monkeypatch):
    """Time passes only in the engines: 10 ms a call in the baseline, and 5 ms in the candidate's decode."""
    state = SimpleNamespace(now=0.0, sides=[])

    def taking(side, decode):
        def tick(step, positions, phase):
            state.now += decode if phase == "decode" else 0.01
            state.sides.append(side)
            return step

        return with_steps(tick)

    plant(monkeypatch, taking("baseline", 0.01), "baseline")
    plant(monkeypatch, taking("candidate", 0.005), "candidate")
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: state.now))
    monkeypatch.setattr(timing, "read_bandwidth", lambda device: 1e9)
    return state


def test_speeds_are_tokens_over_time(model, clock):
    check = run_gate(model, **TIMED, generation__batch_size=2, gate__throughput__context=20)["gates"][
        "throughput"
    ]
    rows = {(each["side"], each["phase"], each["batch"]): each for each in check["timings"]}
    assert {key: row["tokens_per_second"] for key, row in rows.items()} == pytest.approx(
        {(side, "prefill", batch): 2000 for side in ("baseline", "candidate") for batch in (1, 2)}
        | {("baseline", "decode", 1): 100, ("baseline", "decode", 2): 200}
        | {("candidate", "decode", 1): 200, ("candidate", "decode", 2): 400}
    )
    assert (check["speedup"], check["decides"]) == (pytest.approx(2), False)
    token_bytes = 2 * 2 * 32 * 2  # key and value, heads, width, bf16
    step_bytes = check["baseline"]["weight_bytes_read"] + 2 * 22 * token_bytes
    assert rows["baseline", "decode", 2]["bandwidth_share"] == pytest.approx(step_bytes * 100 / 1e9)
    assert "tell nothing about a GPU" in check["notes"][0]


@pytest.mark.parametrize("side", ["baseline", "policy"])
def test_a_simulated_scheme_shows_no_speed_and_meets_no_limit(side, model, clock):
    limited = TIMED | {"gate__throughput__min_speedup": 1.5, f"{side}__weights__down": "int8"}
    assert run_gate(model, **limited)["gates"]["throughput"]["passed"]
    check = run_gate(model, **limited, **{f"{side}__activations": "int8_token"})["gates"]["throughput"]
    assert (check["timings"], check["speedup"], check["passed"]) == ([], None, False)
    assert "so nothing was timed" in check["notes"][0]


def test_the_share_of_bandwidth_counts_the_experts_that_the_rows_took(tmp_path, monkeypatch):
    engine = open_engine(write_variant(tmp_path, "qwen3_moe", num_hidden_layers=1), "cpu")
    taken, routes = torch.tensor([[[0, 1]], [[1, 5]]]), NativeSession.routes  # [rows, layers, chosen]
    monkeypatch.setattr(NativeSession, "routes", lambda session: taken[: len(routes(session))])
    monkeypatch.setattr(timing, "read_bandwidth", lambda device: 1)
    timings = timing.time_sides([engine] * 2, [range(20)], timing.Schedule((1, 2), 8, 2, 1), int)
    one, two = (
        each["bandwidth_share"] / each["tokens_per_second"] * each["batch"]
        for each in timings
        if (each["side"], each["phase"]) == ("baseline", "decode")
    )
    config = json.loads((tmp_path / "config.json").read_text())
    expert = 3 * config["hidden_size"] * config["moe_intermediate_size"] * 2
    assert two - one == pytest.approx(expert + engine.cache_bytes_read(10))


@pytest.mark.parametrize(("limit", "verdict"), [(1.9, "promote"), (2.1, "reject")])
def test_a_speed_limit_decides(model, clock, limit, verdict):
    assert run_gate(model, **TIMED, gate__throughput__min_speedup=limit)["verdict"] == verdict


@pytest.mark.parametrize("side", ["baseline", "candidate"])
def test_dequantized_weights_claim_no_speedup_and_pass_no_speed_limit(model, clock, monkeypatch, side):
    plant(monkeypatch, lambda engine: setattr(engine.placements[0], "dequantized", True), side)
    result = run_gate(model, **TIMED, gate__throughput__min_speedup=0.0)
    check = result["gates"]["throughput"]
    assert (result["verdict"], check["speedup"]) == ("reject", None)
    assert {each["speedup"] for each in check["timings"]} == {None}
    assert f"{side}'s weights ran dequantized" in check["notes"][0]


@pytest.mark.parametrize("activations", ["bf16", "fp8_token", "fp8_group", "int8_token"])
def test_simulated_activations_claim_no_speedup(model, clock, activations, device):
    policy = {"policy__weights__down": "row_fp8", "policy__activations": activations}
    check = run_gate(model, **TIMED, **policy, device=device.type)["gates"]["throughput"]
    hopper = device.type == "cuda" and torch.cuda.get_device_capability() == (9, 0)
    real = activations == "bf16" or (hopper and activations.startswith("fp8"))
    assert (check["speedup"] is not None, bool(check["timings"])) == (real, real)


@pytest.mark.parametrize(("head", "timed"), [("row_fp8", True), ("w8a8_fp8", False)])
def test_a_head_that_simulates_its_inputs_is_not_timed(model, clock, head, timed):
    assert bool(run_gate(model, **TIMED, policy__head=head)["gates"]["throughput"]["timings"]) == timed


def test_dequantized_weights_are_sized_by_their_format(model, tmp_path):
    path = write_gguf(model, tmp_path / "q5.gguf", "Q5_0")
    result = run_gate(model, policy__checkpoint=str(path))
    (table, *_) = throughput_section(result, brief=False).blocks
    ratios = {row[0]: row[3] for row in table.rows}
    assert float(ratios.pop("weights in their formats").rstrip("×")) == pytest.approx(5.5 / 16, abs=0.01)
    assert set(ratios.values()) == {"-"}
    assert "in their formats take 35%" in result["gates"]["throughput"]["summary"]


def test_a_memory_limit_holds_for_the_candidate_alone(model):
    policy = {"policy__weights__gate_up": "lossless12"}
    check = run_gate(model, **policy)["gates"]["throughput"]
    peak = check["candidate"]["peak_bytes"]
    assert check["candidate"]["weight_bytes_held"] < peak < check["baseline"]["peak_bytes"]
    for limit, verdict in ((peak, "promote"), (peak - 1, "reject")):
        assert run_gate(model, **policy, gate__throughput__max_memory_gib=limit / 2**30)["verdict"] == verdict


@pytest.mark.gpu
def test_a_peak_is_the_sides_own_also_with_a_cached_baseline(model, tmp_path, monkeypatch):
    monkeypatch.setenv("GATES_CACHE_DIR", str(tmp_path))
    resident = torch.empty(1 << 30, dtype=torch.uint8, device="cuda")

    def spike(step, positions, phase):
        torch.empty(1 << 28, dtype=torch.uint8, device="cuda")
        return step

    plant(monkeypatch, with_steps(spike), "baseline")
    for cached in (False, True):
        result = run_gate(model, device="cuda", gate__cache_baseline=True, gate__throughput__enabled=True)
        baseline, candidate = (result["gates"]["throughput"][side] for side in ("baseline", "candidate"))
        assert result["baseline"]["cached"] == cached
        assert candidate["weight_bytes_held"] < candidate["peak_bytes"] < 1 << 28
        assert 1 << 28 < baseline["peak_bytes"] < resident.nbytes
