import io
import sys

import pytest
from report.samples import HOSTILE, failed_result, gate_result, trace_result

from gates.common.progress import progress
from gates.report import print_run, print_summary, print_trace
from gates.results.result import NamedResult


@pytest.fixture
def shown(capsys, monkeypatch):
    def shown(show, value, columns=100):
        monkeypatch.setenv("COLUMNS", str(columns))
        show(value)
        return capsys.readouterr().out

    monkeypatch.delenv("FORCE_COLOR", raising=False)
    return shown


@pytest.mark.parametrize("columns", [80, 100])
@pytest.mark.parametrize("gate", ["strict", "quality"])
@pytest.mark.parametrize("prompts", [64, 1000])
def test_a_rejection_fits_one_screen(shown, columns, gate, prompts):
    lines = shown(print_run, gate_result(prompts, prompts, gate, mean_kl=0.01), columns).splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) <= columns
    assert lines[-2] == "REJECT: 6,543 tokens compared on NVIDIA H100 80GB HBM3"


def test_a_rejection_names_the_place_the_tokens_and_the_first_prompts(shown):
    text = shown(print_run, gate_result(64))
    for part in ("prompt 0, step 100", "margin 0.0123", '" the" id 260', '" a" id 253', "cold speeds up"):
        assert part in text
    assert {f"{prompt}:{100 + prompt % 28}" for prompt in range(7)} <= set(text.split())
    assert "and 57 more" in text
    assert text.count("python -m gates") == 1


def test_the_one_command_looks_for_the_cause_and_not_for_the_noise_floor(shown):
    result = gate_result(1)
    del result["explanation"]["next_steps"][0]
    noise_floor, trace = (step["command"] for step in result["explanation"]["next_steps"])
    text = shown(print_run, result)
    assert trace in text
    assert noise_floor not in text


def test_a_command_is_never_broken(shown):
    result = gate_result(1, policy="a_long_name " * 12)
    assert result["explanation"]["next_steps"][0]["command"] in shown(print_run, result, 80)


def test_the_noise_floor_shows_both_sides(shown):
    distance = {
        "flips": 5,
        "top1_agreement": 0.99,
        "mean_kl": 9.6e-5,
        "relative_l2": 0.02,
        "max_abs_error": 0.5,
    }
    result = gate_result(1)
    result["noise_floor"] = {"steps": 1024, "baseline": distance, "candidate": distance | {"flips": 31}}
    rows = [line.split()[:5] for line in shown(print_run, result).splitlines()]
    assert ["baseline", "5", "of", "1,024", "9.60e-05"] in rows
    assert ["candidate", "31", "of", "1,024", "9.60e-05"] in rows


def test_a_control_and_random_weights_are_labelled(shown, tmp_path):
    result = gate_result() | {"control": True}
    result["model"]["random"] = True
    text = shown(print_run, result)
    assert "PROMOTE (control)" in text
    assert "(random weights)" in text
    assert "weights are random" in shown(print_summary, [NamedResult("a", tmp_path, result)])


def test_a_trace_shows_its_evidence_and_never_promotes(shown):
    text = shown(print_run, trace_result(), 80)
    for part in ("TRACE DIVERGED", "1.00000012", "epsilon differs", "0.97000", "mean µs", "*4e-1", "word9"):
        assert part in text
    for text in (shown(print_run, trace_result(True)), shown(print_trace, trace_result(True)["trace"])):
        assert "TRACE ALIGNED" in text
        assert "promote" not in text.lower()
        assert "pass" not in text.lower()


def test_a_sweep_has_a_line_for_each_job(shown, tmp_path):
    results = {"lossless": gate_result(), "block_fp8_gate_up": gate_result(3), "broken": failed_result()}
    jobs = [NamedResult(f"model=a policy={name}", tmp_path, result) for name, result in results.items()]
    rows = [line.split() for line in shown(print_summary, jobs, 80).splitlines()]
    assert ["block_fp8_gate_up", "REJECT", "0:100", "3.00e-04", "1.10×", "192.0", "MiB"] in rows
    assert ["broken", "The", "shard", "is", "truncated."] in rows
    assert rows[-2][:2] == ["BAD", "INPUT:"]


def test_a_sweep_with_a_trace_is_no_promotion(shown, tmp_path):
    jobs = [NamedResult("a", tmp_path, gate_result()), NamedResult("b", tmp_path, trace_result(aligned=True))]
    verdict, counts = shown(print_summary, jobs).splitlines()[-2:]
    assert verdict.startswith("TRACE ALIGNED")
    assert counts == "1 promoted, 1 traced and aligned"


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["utf-8", "ascii", "cp1252"])
def test_text_stays_text_in_any_encoding(monkeypatch, tmp_path, encoding):
    stream = io.TextIOWrapper(io.BytesIO(), encoding, write_through=True)
    monkeypatch.setattr(sys, "stdout", stream)
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    results = [gate_result(2, gate=gate, text=HOSTILE) for gate in ("strict", "quality")]
    results += [trace_result(text=HOSTILE), failed_result(text=HOSTILE)]
    for result in results:
        print_run(result, tmp_path / "[red]\udcff")
    print_summary([NamedResult(HOSTILE, tmp_path, result) for result in results])
    text = stream.buffer.getvalue().decode(encoding)
    assert not set(text) & set("\x1b\x07\x9b\x00\r\u202e")
    for part in (
        "[bold red][/] :smile:",
        "\\x1b[2J",
        "\\ud800",
        "长江" if encoding == "utf-8" else "\\u957f",
    ):
        assert part in text


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_only_on_a_terminal(monkeypatch, capsys, terminal):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    with progress("Outer [/]", total=2) as advance, progress("Inner") as pulse:
        advance()
        pulse(3)
    out, err = capsys.readouterr()
    assert out == ""
    assert "Outer [/]" in err if terminal else err == ""
