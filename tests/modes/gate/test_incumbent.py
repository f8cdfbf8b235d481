"""A candidate against what is served today: the rule on set figures, and whole runs on a tiny model."""

import gc
import json
import weakref
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from support.planted import run_gate
from support.tiny import write_checkpoint

from gates.cli import main
from gates.common.errors import InputError
from gates.config.app import App
from gates.modes.gate.checks.answers import answer_faults, answer_figures
from gates.modes.gate.checks.regression import local_faults, paired_means
from gates.modes.gate.incumbent import incumbent_result
from gates.modes.gate.observations import Incumbent
from gates.settings.side import SideSettings
from gates.sides.side import Side

PROMPTS, STEPS = 64, 60
ENOUGH = {
    "gate__name": "release",
    "gate__release__max_mean_kl": None,
    "prompts__texts": [f"{number}?" for number in range(40)],
    "generation__max_new_tokens": 25,
    "generation__batch_size": 40,
    "generation__stop_at_eos": False,
}


def steps(mean, seed=0, scatter=0.1):
    """Prompts differ widely, and alike for every side. Each side has some scatter of its own."""
    shared, own = (np.random.default_rng(each).normal(size=PROMPTS) for each in (99, seed))
    kl = np.exp(shared + scatter * own)
    prompt, step = np.divmod(np.arange(PROMPTS * STEPS), STEPS)
    return pd.DataFrame({"prompt": prompt, "step": step, "kl": (mean * kl / kl.mean())[prompt]})


@pytest.mark.parametrize(
    ("own", "theirs", "outcome", "limit"),
    [
        (0.01, 0.2, "better", 0.24),
        (0.21, 0.2, "no_worse", 0.24),
        (0.24, 0.2, "inconclusive", 0.24),
        (0.3, 0.2, "worse", 0.24),
        (0.0005, 0.0001, "no_worse", 0.0011),
        (0.003, 0.0001, "worse", 0.0011),
    ],
)
def test_the_paired_difference_decides(own, theirs, outcome, limit):
    found, _ = paired_means(steps(own, 1), steps(theirs, 2), 0.2, 0.001)
    assert (found["outcome"], found["limit"]) == (outcome, pytest.approx(limit))
    assert found["difference"][0] < own - theirs < found["difference"][1]


def test_without_the_pairing_the_same_means_would_not_settle():
    shuffled = steps(0.2, 2).assign(prompt=lambda frame: (frame.prompt + 1) % PROMPTS)
    assert paired_means(steps(0.21, 1), shuffled, 0.2, 0.001)[0]["outcome"] == "inconclusive"


@pytest.mark.parametrize(("theirs", "faults"), [(0.01, 1), (0.4, 0)])
def test_a_ruined_prompt_counts_unless_the_incumbent_has_it_too(theirs, faults):
    own, other = (
        steps(0.001).assign(kl=lambda frame, kl=kl: frame.kl.where(frame.prompt != 7, kl))
        for kl in (0.5, theirs)
    )
    found = list(local_faults(own, other, [[1]] * PROMPTS, 0.02))
    assert [each.startswith("On prompt 7,") for each in found] == [True] * faults


@pytest.mark.parametrize(("theirs", "faults"), [(0.01, 1), (0.08, 0)])
def test_a_ruined_depth_counts_unless_the_incumbent_has_it_too(theirs, faults):
    own, other = (
        steps(0.001).assign(kl=lambda frame, kl=kl: frame.kl.where(frame.prompt > 1, kl))
        for kl in (0.1, theirs)
    )
    found = list(local_faults(own, other, [[1] * 3000] * 2 + [[1]] * (PROMPTS - 2), 0.02))
    assert [each.startswith("At a depth of up to 4,096") for each in found] == [True] * faults


@pytest.mark.parametrize(("theirs", "faults"), [(0.001, 1), (0.3, 0)])
def test_a_bad_first_token_counts_unless_the_incumbent_has_it_too(theirs, faults):
    def side(first):
        frame = steps(0.001).assign(baseline_end=0.0, candidate_end=0.0)
        return frame.assign(kl=(kl := frame.kl.where(frame.step > 0, first)), reverse_kl=kl)

    assert len(answer_faults(answer_figures(side(0.4), 0.02, side(theirs)))) == faults


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), num_hidden_layers=2)


def policy(name):
    side = SideSettings(name=name)
    side.weights.down = side.weights.gate_up = name
    return side


@pytest.mark.slow
@pytest.mark.parametrize(
    ("incumbent", "candidate", "outcome"),
    [("nvfp4", "nvfp4", "no_worse"), ("nvfp4", "int8", "better"), ("int8", "nvfp4", "worse")],
)
def test_a_whole_run(incumbent, candidate, outcome, folder):
    result = run_gate(folder, incumbent=policy(incumbent), policy=policy(candidate), **ENOUGH)
    found, size = result["gates"]["release"]["incumbent"], result["incumbent"]["candidate_size"]
    assert (result["verdict"], found["outcome"]) == ("reject" if outcome == "worse" else "promote", outcome)
    assert np.sign(size - 1) == {"no_worse": 0, "better": 1, "worse": -1}[outcome]
    if outcome == "better":
        alone = run_gate(folder, policy=policy(incumbent), **ENOUGH | {"gate__release__max_mean_kl": 0.02})
        assert found["mean_kl"] == pytest.approx(alone["gates"]["release"]["mean_kl"])


@pytest.mark.slow
def test_a_budget_that_the_user_sets_still_applies(folder):
    budget = {"gate__release__max_mean_kl": 1e-6}
    result = run_gate(folder, incumbent=policy("nvfp4"), policy=policy("nvfp4"), **ENOUGH | budget)
    assert (result["verdict"], result["gates"]["release"]["incumbent"]["outcome"]) == ("reject", "no_worse")
    assert "beyond the budget of 1e-06" in result["summary"]


@pytest.mark.slow
def test_the_incumbent_is_gone_before_the_candidate_loads(folder, monkeypatch):
    load, loaded, alive = Side.load, {}, []

    def watched(side):
        if side.name == "candidate":
            alive.append(loaded["incumbent"]() is not None)
        loaded[side.name] = weakref.ref(runner := load(side))
        return runner

    monkeypatch.setattr(Side, "load", watched)
    gc.disable()
    try:
        few = ENOUGH | {"generation__max_new_tokens": 2}
        result = run_gate(folder, incumbent=policy("nvfp4"), policy=policy("int8"), **few)
    finally:
        gc.enable()
    assert alive == [False]
    assert result["gates"]["release"]["inconclusive"]


@pytest.mark.parametrize(
    ("overrides", "name", "budget"),
    [
        ([], "", 0.02),
        (["incumbent=int4_all"], "int4_all", None),
        (["incumbent=bf16"], "bf16", None),
        (["incumbent.checkpoint=old"], "bf16+checkpoint=old", None),
        (["incumbent.server.url=http://127.0.0.1:1"], "http://127.0.0.1:1", None),
        (["incumbent=int4_all", "gate.release.max_mean_kl=0.02"], "int4_all", 0.02),
    ],
)
def test_the_default_budget_gives_way_to_an_incumbent(overrides, name, budget):
    settings = App().plan(["gate=release", *overrides], multirun=False).tasks[0].settings
    settings.validate()
    assert (settings.incumbent.name, settings.gate.release.max_mean_kl) == (name, budget)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["incumbent=int4_all"], "needs gate=release"),
        (["incumbent=int4_all", "gate=release", "mode=search"], "mode=gate"),
        (["gate=release", "gate.release.max_mean_kl=null"], "would pass anything"),
    ],
)
def test_settings_that_could_decide_nothing_are_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        App().plan(overrides, multirun=False).tasks[0].settings.validate()


@pytest.mark.slow
def test_the_command_line_reports_it_and_suggests_commands_that_compose(folder, tmp_path, capsys):
    (prompts := tmp_path / "prompts.txt").write_text("\n".join(ENOUGH["prompts__texts"]))
    run = [
        f"model.path={folder}",
        f"prompts.file={prompts}",
        "prompts.chat=false",
        "device=cpu",
        "gate=release",
    ]
    run += ["generation.max_new_tokens=25", "generation.stop_at_eos=false", "generation.batch_size=40"]
    run += ["incumbent=int8_all", "policy=nvfp4_all", f"hydra.run.dir={tmp_path / 'run'}"]
    assert main(run) == 1
    assert "against int8_all" in capsys.readouterr().out
    assert main(["merge", str(tmp_path / "run"), "--output", str(tmp_path / "merged")]) == 1
    result = json.loads((tmp_path / "run/result.public.json").read_text())
    assert (result["incumbent"]["policy"], result["gates"]["release"]["incumbent"]["outcome"]) == (
        "int8_all",
        "worse",
    )
    assert result["incumbent"]["candidate_speedup"] is None  # on a CPU, it would be noise
    for step in result["explanation"]["next_steps"]:
        App().plan(step["command"].split()[3:], multirun=False).tasks[0].settings.validate()


@pytest.mark.parametrize(
    ("device", "served", "ratio"),
    [("cuda", False, 1.5 / 1.2), ("cpu", False, None), ("cpu", True, 300 / 100)],
)
def test_speeds_are_compared_through_the_baseline_or_between_servers(device, served, ratio):
    def timed(speedup, speed, size):
        timing = {"side": "candidate", "phase": "decode", "batch": 1, "tokens_per_second": speed}
        return {"speedup": speedup, "timings": [timing], "candidate": {"weight_bytes_in_format": size}}

    incumbent = Incumbent(None, None, {"server": {}} if served else {}, timed(1.2, 100, 400), 0.0)
    side = SimpleNamespace(policy=SimpleNamespace(remote=served), device=torch.device(device))
    found = incumbent_result(incumbent, timed(1.5, 300, 200), side)
    assert (found["candidate_speedup"], found["candidate_size"]) == (ratio, 0.5)


@pytest.mark.slow
def test_a_candidate_at_its_limit_is_seldom_promoted():
    """One prompt in 64 is five times as hard for the candidate alone, as was measured with an fp8 cache."""
    random, promoted = np.random.default_rng(0), 0
    shared, scatter = np.exp(0.35 * random.normal(size=(2, PROMPTS)))
    own, theirs = shared * scatter, shared.copy()
    own[0] = 5.5 * own.mean()
    own *= 1.2 * theirs.mean() / own.mean()
    for drawn in random.integers(PROMPTS, size=(200, PROMPTS)):
        sides = [pd.DataFrame({"prompt": range(PROMPTS), "kl": each[drawn]}) for each in (own, theirs)]
        promoted += paired_means(*sides, 0.2, 0.001)[0]["outcome"] in ("better", "no_worse")
    assert promoted <= 10
