import numpy as np
import pandas as pd
import pytest
from support.planted import plant, run_gate, with_logits

from gates.common.errors import InputError
from gates.compare.divergence import Texts
from gates.compare.top_k import TopKBound
from gates.config.app import App
from gates.engines.protocols import Generated
from gates.modes.gate.checks import judge_outputs
from gates.modes.gate.observations import Outputs
from gates.report import outcome
from gates.report.html import to_html
from gates.report.run import run_document
from gates.results.schema import validate
from gates.settings.gate import GateSettings

BUDGET = 0.02


def frame(means, steps=50):
    """Each prompt has the same KL at all its steps."""
    count = len(means)
    columns = {"prompt": np.repeat(range(count), steps), "step": np.tile(range(steps), count)}
    columns |= {"kl": np.repeat(means, steps), "finite": True, "identical": False, "top10_overlap": 1.0}
    columns |= dict.fromkeys(("baseline_token", "candidate_token"), 1)
    columns |= dict.fromkeys(("relative_l2", "abs_error", "probability_change", "margin"), 0.0)
    columns |= {"reverse_kl": columns["kl"], "baseline_end": 0.0, "candidate_end": 0.0}
    return pd.DataFrame(columns)


def around(mean, count=64):
    return mean * np.linspace(0.5, 1.5, count)


def judge(comparison, prompts=None, bound=None, gate=None):
    count = comparison.prompt.nunique()
    prompts = prompts or [[index] for index in range(count)]
    sequences = [[1] * steps for steps in comparison.groupby("prompt").size()]
    sides, texts = [Generated(each) for each in sequences], Texts(prompts, sequences, str)
    outputs = Outputs(sides, sides, texts, [None] * count, comparison, 0.1, bound)
    return judge_outputs(outputs, gate or GateSettings(name="release"))


def word(gates):
    release = gates["release"]
    assert not (release["passed"] and release["inconclusive"])
    return "promote" if release["passed"] else "inconclusive" if release["inconclusive"] else "reject"


@pytest.mark.parametrize(
    ("budgets", "expected"),
    [(0, "promote"), (0.8, "promote"), (0.97, "inconclusive"), (1.03, "inconclusive"), (1.2, "reject")],
)
def test_the_interval_decides_and_not_the_mean(budgets, expected):
    assert word(judge(frame(around(budgets * BUDGET)))) == expected


@pytest.mark.slow
@pytest.mark.parametrize(("budgets", "settled"), [(0.97, "promote"), (1.03, "reject")])
def test_about_the_prompts_that_it_asks_for_settle_it(budgets, settled):
    needed = judge(frame(around(budgets * BUDGET)))["release"]["prompts_needed"]
    assert word(judge(frame(around(budgets * BUDGET, int(needed * 1.3))))) == settled
    assert word(judge(frame(around(budgets * BUDGET, int(needed * 0.7))))) == "inconclusive"


@pytest.mark.parametrize("kl", [0.0, 1.0])
@pytest.mark.parametrize(("prompts", "steps", "needed"), [(19, 100, 20), (27, 37, 28), (1, 8, 125)])
def test_too_little_evidence_settles_nothing(prompts, steps, needed, kl):
    release = judge(frame([kl] * prompts, steps))["release"]
    assert (release["passed"], release["inconclusive"], release["prompts_needed"]) == (False, True, needed)
    assert word(judge(frame([kl] * needed, steps))) == ("reject" if kl else "promote")


def test_a_repeated_prompt_counts_once():
    assert word(judge(frame([0.001] * 64), [[index % 19] for index in range(64)])) == "inconclusive"
    diluted = judge(frame([0.03] * 20 + [0.0] * 200), [[min(index, 20)] for index in range(220)])["release"]
    assert (diluted["prompts"], diluted["mean_kl"]) == (21, pytest.approx(0.03 * 20 / 21))


@pytest.mark.parametrize(("kl", "expected"), [(0.19, "promote"), (0.21, "reject")])
def test_one_ruined_prompt_rejects(kl, expected):
    comparison = frame(around(0.005))
    comparison = comparison[(comparison.prompt != 7) | (comparison.step < 5)]
    gates = judge(comparison.assign(kl=comparison.kl.where(comparison.prompt != 7, kl)))
    assert (word(gates), gates["release"]["worst_prompt"]) == (expected, 7)


def test_one_slightly_changed_prompt_among_equal_ones_promotes():
    assert word(judge(frame([0.0] * 63 + [1e-4]))) == "promote"


@pytest.mark.parametrize(
    ("kl", "deep", "expected"),
    [(0.055, 10, "promote"), (0.065, 10, "reject"), (0.065, 1, "inconclusive"), (0.5, 1, "reject")],
)
def test_a_band_of_depth_rejects(kl, deep, expected):
    """Ten prompts end with `deep` steps beyond 2,048 tokens."""
    comparison = frame(around(0.002))
    comparison.loc[(comparison.prompt < 10) & (comparison.step >= 50 - deep), "kl"] = kl
    gates = judge(comparison, [[index] * (1999 + deep if index < 10 else 3) for index in range(64)])
    assert word(gates) == expected
    bands = [(each["first"], each["last"], each["steps"]) for each in gates["quality"]["kl_by_depth"]]
    assert bands == [(3, 52, 2700), (1999 + deep, 2048, 500 - 10 * deep), (2049, 2048 + deep, 10 * deep)]


def bounded(means, covered=0.95):
    return frame(means).assign(covered=covered, relative_l2=np.nan, abs_error=np.nan, top10_overlap=np.nan)


@pytest.mark.parametrize(
    ("budgets", "expected"),
    [(0.4, "promote"), (0.7, "inconclusive"), (0.95, "inconclusive"), (1.2, "reject")],
)
def test_a_bound_is_corrected_to_promote_and_rejects_as_it_stands(budgets, expected):
    gates = judge(bounded(around(budgets * BUDGET)), bound=TopKBound(5, 0.5))
    quality = gates["quality"]
    assert (word(gates), gates["release"]["prompts_needed"]) == (expected, None)
    assert (quality["top_k"], quality["relative_l2"], quality["max_abs_error"]) == (5, None, None)
    assert (quality["mean_kl"], quality["covered"]) == pytest.approx((budgets * BUDGET, 0.95))


def test_a_bound_is_corrected_for_a_prompt_and_a_band_too():
    means, long = [0.001] * 499, [[index] for index in range(499)] + [[0] * 300]
    for kl, prompts in ((0.15, None), (0.04, long)):
        assert word(judge(bounded([*means, kl]), prompts, TopKBound(5, 1.0))) == "promote"
        assert word(judge(bounded([*means, kl]), prompts, TopKBound(5, 0.5))) == "inconclusive"


@pytest.mark.parametrize("covered", [0.7, np.repeat([0.1] + [0.99] * 63, 50)])
def test_a_bound_that_covers_too_little_never_promotes(covered):
    release = judge(bounded(around(0.001), covered), bound=TopKBound(5, 0.7))["release"]
    assert release["inconclusive"]
    assert "of the baseline's probability" in release["summary"]
    assert word(judge(bounded(around(0.1), covered), bound=TopKBound(5, 0.7))) == "reject"


def test_a_step_that_is_not_finite_rejects_on_any_evidence():
    for count in (2, 64):
        comparison = frame([0.0] * count)
        comparison.loc[3, "finite"] = False
        assert word(judge(comparison)) == "reject"


@pytest.mark.parametrize(("limit", "spans"), [(0.0102, True), (0.02, False), (0.005, False)])
def test_the_quality_gate_is_inconclusive_where_an_interval_spans_its_limit(limit, spans):
    gate = GateSettings(name="quality")
    gate.quality.max_mean_kl = limit
    quality = judge(frame(around(0.01)), gate=gate)["quality"]
    assert ("spans its limit" in quality["summary"], quality["inconclusive"]) == (spans, spans)
    assert quality["passed"] == (limit == 0.02)


ENOUGH = {
    "gate__name": "release",
    "prompts__texts": [f"Count to {index}." for index in range(40)] + ["Go on. " * 18],
    "generation__max_new_tokens": 25,
    "generation__batch_size": 41,
    "generation__stop_at_eos": False,
}


@pytest.mark.slow
def test_a_shift_of_all_logits_is_no_harm(model, monkeypatch):
    plant(monkeypatch, with_logits(lambda logits, *_: logits.add_(5)))
    result = validate(run_gate(model, **ENOUGH, policy__weights__down="row_fp8"))
    assert (result["verdict"], result["tokens_compared"]) == ("promote", 41 * 25)
    assert result["gates"]["quality"]["max_abs_error"] > 4
    longest = len(result["prompts"][-1]["prompt_tokens"]) + 24
    assert f"context up to {longest}" in outcome.headline(result)
    result["gates"]["artifact"]["allowed"] = ["chat_template"]
    assert outcome.headline(result).endswith("allowing chat_template")


@pytest.mark.slow
def test_a_fault_at_depth_is_rejected_and_plotted(model, monkeypatch):
    def sharpen(logits, positions, _):
        logits[positions >= 128] *= 3

    plant(monkeypatch, with_logits(sharpen))
    result = validate(run_gate(model, **ENOUGH, expect="reject"))
    assert (outcome.outcome(result).text, outcome.job_exit_code(result)) == ("REJECT (control) (expected)", 0)
    assert "At a depth of 129 to" in result["summary"]
    assert "limit on a band" in to_html(run_document(result))


@pytest.mark.parametrize("expect", ["promote", "reject"])
def test_an_inconclusive_run_meets_no_expectation(model, expect):
    result = validate(run_gate(model, gate__name="release", policy__head="nvfp4", expect=expect))
    assert (result["verdict"], outcome.job_exit_code(result)) == ("reject", 1)
    assert outcome.outcome(result).text.startswith("INCONCLUSIVE")
    result["gates"]["batch"]["passed"] = False
    assert outcome.outcome(result).text.startswith("REJECT")


def test_a_strict_promotion_gives_the_rate_of_flips_that_it_allows(model):
    result = run_gate(model, generation__stop_at_eos=False)
    assert (1 - result["gates"]["tokens"]["max_flip_rate"]) ** 18 == pytest.approx(0.05)
    assert "at most 15% of tokens flip" in result["summary"]


def test_null_switches_a_limit_off_but_not_the_last(model, monkeypatch):
    plant(monkeypatch, with_logits(lambda logits, *_: logits.add_(5)))
    off = {"gate__quality__max_relative_l2": None, "gate__top_k__max_score_error": None}
    off |= {"gate__name": "quality", "gate__top_k__k": 2}
    assert run_gate(model, **off)["verdict"] == "reject"
    assert validate(run_gate(model, **off, gate__quality__max_abs_error=None))["verdict"] == "promote"
    with pytest.raises(InputError, match="would pass anything"):
        run_gate(model, gate__name="release", gate__release__max_mean_kl=None)
    with pytest.raises(InputError, match="would pass anything"):
        run_gate(
            model,
            gate__name="quality",
            **{f"gate__quality__{name}": None for name in vars(GateSettings().quality)},
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "suite", "count"),
    [
        ([], "deep", 0),
        (["prompts=large"], "large", 64),
        (["prompts=default"], "default", 16),
        (["prompts.texts=[a]"], "command line", 1),
    ],
)
def test_it_takes_the_deep_suite_unless_prompts_are_chosen(overrides, suite, count):
    settings = App().plan([*overrides, "gate=release"], multirun=False).tasks[0].settings
    assert (settings.gate.name, settings.prompts.name, len(settings.prompts.texts)) == (
        "release",
        suite,
        count,
    )
