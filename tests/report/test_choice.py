"""Which candidate a sweep's report names, from results whose figures are set by hand."""

import json
import re

import pytest
from report.samples import failed_result, gate_result, trace_result
from support.tiny import write_checkpoint

from gates.cli import main
from gates.report import print_summary, write_summary
from gates.results.choice import best_jobs, comparable_groups, front
from gates.results.result import NamedResult

MIB = 2**20


def candidate(mib, kl, speedup, prompts="a"):
    """It is promoted up to a KL of 0.003. Its interval is ±0.5%, and its speed's range ±2%."""
    result = gate_result(prompts=1, gate="quality", mean_kl=kl, speedup=speedup)
    result["gates"]["throughput"]["candidate"]["weight_bytes_in_format"] = mib * MIB
    return result | {"fingerprints": {"prompts": prompts}}


FIELD = {
    "wide": candidate(200, 1e-4, 1.2),
    "quick": candidate(150, 2e-3, 1.7),
    "small": candidate(130, 1e-3, 1.5),
    "ruined": candidate(70, 0.1, 2.4),
    "crashed": failed_result(),
    "traced": trace_result(aligned=True),
}


def printed(results, tmp_path, capsys):
    print_summary([NamedResult(name, tmp_path, each) for name, each in results.items()])
    return " ".join(capsys.readouterr().out.split())


def test_the_best_are_promoted_jobs(tmp_path, capsys):
    assert best_jobs(list(FIELD.values())) == {"smallest": 2, "fastest": 1}
    text = printed(FIELD, tmp_path, capsys)
    assert "Smallest promoted small 130.0 MiB" in text
    assert "Fastest promoted quick 1.70×" in text
    assert "cannot be told" not in text


def test_nothing_is_best_where_nothing_is_promoted(tmp_path, capsys):
    unsure = candidate(50, 2.9e-3, 3) | {"verdict": "reject"}
    unsure["gates"]["quality"] |= {"passed": False, "inconclusive": True}
    results = {"ruined": FIELD["ruined"], "unsure": unsure}
    assert best_jobs(list(results.values())) == {"smallest": None, "fastest": None}
    assert "Smallest" not in printed(results, tmp_path, capsys)
    write_summary([NamedResult(name, tmp_path, each) for name, each in results.items()], tmp_path)
    legend = re.findall(
        r">(promoted|inconclusive|rejected|budget)</text>", (tmp_path / "report.html").read_text()
    )
    assert set(legend) == {"inconclusive", "rejected", "budget"}


def test_figures_whose_ranges_overlap_are_not_told_apart(tmp_path, capsys):
    text = printed(FIELD | {"near": candidate(140, 1.008e-3, 1.66)}, tmp_path, capsys)
    assert "Its KL cannot be told from that of near." in text
    assert "Its speed cannot be told from that of near." in text


def test_of_equal_sizes_the_least_kl_wins(tmp_path, capsys):
    assert "Smallest promoted fine 130.0 MiB, mean KL 5.00e-04. As small: small." in printed(
        FIELD | {"fine": candidate(130, 5e-4, 1)}, tmp_path, capsys
    )


def test_speeds_on_the_cpu_rank_nothing():
    results = [candidate(100, 1e-3, 1.1), candidate(200, 1e-3, 1.3)]
    for each in results:
        each["candidate"]["device"] = "cpu"
    assert best_jobs(results) == {"smallest": 0, "fastest": None}


@pytest.mark.parametrize(
    "change",
    [
        lambda result: result["fingerprints"].update(prompts="b"),
        lambda result: result["baseline"].update(fingerprint="cd" * 32),
        lambda result: result["baseline"]["placements"][0].update(format="int4"),
        lambda result: result["config"].update(generation={"max_new_tokens": 2}),
    ],
    ids=["prompts", "weights", "formats", "length"],
)
def test_jobs_on_other_ground_are_ranked_apart(change, tmp_path, capsys):
    change(other := candidate(10, 1e-5, 9))
    assert best_jobs([*FIELD.values(), other]) == {"smallest": None, "fastest": None}
    text = printed(FIELD | {"other": other}, tmp_path, capsys)
    assert "Among wide; quick; small; ruined: Smallest promoted small" in text


def test_private_prompts_that_differ_under_one_name_are_ranked_apart(tmp_path):
    results = [candidate(100, 1e-3, 1, prompts) for prompts in "ab"]
    for each in results:
        each["config"]["prompts"] = {"file": "traffic.jsonl"}
    write_summary([NamedResult(str(index), tmp_path, each) for index, each in enumerate(results)], tmp_path)
    assert "Smallest" not in (tmp_path / "summary.md").read_text()


def test_the_front_leaves_out_what_is_both_larger_and_worse():
    (group,) = comparable_groups(list(FIELD.values()))
    assert [each.job for each in front(group, lambda each: each.size)] == [3, 2, 0]


def test_the_choice_comes_first_and_the_notes_below_the_table(tmp_path):
    results = FIELD | {"noted": candidate(300, 0, 1) | {"notes": ["It ran dequantized."]}}
    write_summary([NamedResult(name, tmp_path, each) for name, each in results.items()], tmp_path)
    text = (tmp_path / "summary.md").read_text()
    assert text.index("Smallest promoted") < text.index("| ruined |") < text.index("It ran dequantized")


@pytest.mark.slow
def test_a_sweep_writes_the_number_of_its_best_job(tmp_path):
    model = write_checkpoint(tmp_path / "model", num_hidden_layers=1)
    run = [f"model.path={model}", "prompts.texts=[One,Two]", "generation.max_new_tokens=16", "device=cpu"]
    run += ["gate=quality", "gate.quality.max_relative_l2=1e-6", "gate.throughput.enabled=false"]
    assert main(["-m", "policy=bf16,lossless,nvfp4_all", *run, f"hydra.sweep.dir={tmp_path / 'out'}"]) == 1
    assert json.loads((tmp_path / "out/sweep.json").read_text())["best"] == {"smallest": 1, "fastest": None}
