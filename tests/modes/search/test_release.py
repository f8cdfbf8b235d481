import json

import pytest
from support.planted import plant, with_logits
from support.searches import SENSITIVE_LAYER, format_of, run_search

from gates import report
from gates.common.errors import InputError
from gates.modes.search.margin import narrow_release
from gates.report import outcome
from gates.results.schema import validate

RELEASE = {
    "gate__name": "release",
    "gate__release__max_mean_kl": 3e-4,
    "prompts__texts": [f"{index}?" for index in range(100)],
    "generation__max_new_tokens": 20,
    "generation__batch_size": 50,
    "search__formats": ["nvfp4"],
    "search__probe_prompts": 2,
    "search__budget": 14,
}


@pytest.mark.slow
def test_the_release_gate_decides_a_search(model, tmp_path):
    result = validate(run_search(model, tmp_path, **RELEASE))
    release = result["search"]["confirmation"]["gates"]["release"]
    assert (result["search"]["outcome"], release["passed"], release["prompts"]) == ("found", True, 50)
    assert [format_of(result, "down", layer) for layer in (0, SENSITIVE_LAYER)] == ["nvfp4", "bf16"]
    longest = max(len(each["prompt_tokens"]) for each in result["search"]["confirmation"]["prompts"]) + 19
    assert f"context up to {longest}" in outcome.headline(result)
    report.write_run(result, tmp_path)
    assert "limit on mean KL" in (tmp_path / "search.svg").read_text()


@pytest.mark.parametrize("short", [{"search__held_out": 0.15}, {"generation__max_new_tokens": 19}])
def test_a_search_that_could_only_be_inconclusive_is_refused(model, tmp_path, short):
    with pytest.raises(InputError, match="both to search on and to confirm on"):
        run_search(model, tmp_path, **RELEASE | short)


def test_answers_that_end_early_are_too_little_evidence_too(model, tmp_path, monkeypatch):
    end = json.loads((model / "config.json").read_text())["eos_token_id"]

    def end_early(logits, positions, _):
        logits[positions >= 5, end] = 100

    plant(monkeypatch, with_logits(end_early), "baseline")
    with pytest.raises(InputError, match="steps a prompt"):
        run_search(model, tmp_path, **RELEASE, generation__stop_at_eos=True)


@pytest.mark.parametrize(
    ("changes", "held_out", "named"),
    [
        ({}, 32, None),  # 0.014 + 2.5 × 0.001 × √2 + 0.002 = 0.0195
        ({}, 20, "mean KL"),
        ({"interval": [0.012, 0.017]}, 32, "mean KL"),
        ({"worst_prompt_kl": 0.15}, 32, "the worst prompt"),
        ({"worst_band": {"mean_kl": 0.045}}, 32, "the worst depth"),
    ],
)
def test_the_margin_leaves_room_for_the_held_out_interval(changes, held_out, named):
    check = {"prompts": 32, "max_mean_kl": 0.02, "mean_kl": 0.014, "standard_error": 0.001}
    check |= {"interval": [0.012, 0.016], "worst_prompt_kl": 0.03, "worst_band": {"mean_kl": 0.02}}
    problems = narrow_release(check | changes, 2.5, held_out)
    assert [each.startswith(named) for each in problems] == ([True] if named else [])
