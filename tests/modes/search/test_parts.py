import itertools
import random

import numpy as np
import pandas as pd
import pytest
from support.driving import open_engine
from support.planted import settings_for
from support.searches import TEXTS

from gates.compare.logits import compare_pairs
from gates.modes.gate.checks.quality import quality_metrics
from gates.modes.search.margin import narrow_metrics, narrow_steps, split_prompts
from gates.modes.search.ranking import Choice, descend, rank_moves
from gates.modes.search.sensitivity import Prober
from gates.modes.search.space import Site
from gates.settings.gate import QualityLimits
from gates.settings.policy import RoleFormats
from gates.settings.side import SideSettings
from gates.sides.job import open_job


def test_repeats_never_cross_the_split():
    assert split_prompts(["a", "b", "A ", "c", "b", "d", "a"], 0.5) == ([0, 3], [1, 5])
    assert split_prompts(list("abcdefgh"), 0.25).held_out == [3, 7]


@pytest.mark.slow
def test_a_probe_agrees_with_teacher_forced_decode(model, device, tmp_path):
    policy = SideSettings(weights=RoleFormats(down="nvfp4"), head="row_fp8")
    baseline, candidate = (open_engine(model, device, each, chunk=8) for each in (SideSettings(), policy))
    job = open_job(settings_for(model, prompts__texts=TEXTS), tmp_path)
    answers = [random.Random(index).choices(range(300), k=5 + 7 * index) for index in range(len(TEXTS))]
    prober = Prober(baseline, job.prompt_tokens, answers, len(TEXTS))
    decoded = compare_pairs([(baseline, candidate)], job.prompt_tokens, answers, 4)[0].kl.mean()
    assert prober.mean_kl(candidate) == pytest.approx(decoded, rel=0.05)
    assert prober.mean_kl(baseline) == 0
    assert 0 < prober.rounding_floor() < decoded / 20


@pytest.mark.parametrize("seed", range(5))
def test_no_mix_beats_a_prefix_of_the_ranking(seed):
    rng = random.Random(seed)
    choices = {
        Site("down", layer): [Choice(name, rng.randint(1, 20), rng.random()) for name in "abc"]
        for layer in range(4)
    }
    mixes = list(itertools.product(*([Choice("", 0, 0), *each] for each in choices.values())))
    taken = {}
    for move in rank_moves(choices):
        taken[move.matrix] = next(each for each in choices[move.matrix] if each.format == move.format)
        saved, harm = sum(each.saved for each in taken.values()), sum(each.harm for each in taken.values())
        rivals = [mix for mix in mixes if sum(each.saved for each in mix) >= saved]
        assert harm == pytest.approx(min(sum(each.harm for each in mix) for mix in rivals))


def test_a_matrix_that_the_probes_misjudged_is_skipped():
    matrices = [Site("down", layer) for layer in range(20)]
    choices = {each: [Choice("exact", 1, 0), Choice("small", 2, 1 + each.layer)] for each in matrices}
    accepted = []

    def accepts(changes):
        if passes := changes[matrices[2]] == "exact":
            accepted.append(changes)
        return passes

    descend(rank_moves(choices), accepts)
    assert accepted[-1] == dict.fromkeys(matrices, "small") | {matrices[2]: "exact"}


@pytest.mark.parametrize(("agreement", "narrow"), [(0.975, True), (0.99, False)])
def test_the_margin_is_that_of_binomial_sampling(agreement, narrow):
    """Of 4,096 steps, 97.5% has a standard error of 0.24%, which 2.5 × √2 makes 0.86%."""
    count = 4096
    flips = np.random.default_rng(0).permutation(count) < count * (1 - agreement)
    comparison = pd.DataFrame(
        {"prompt": np.arange(count) // 128, "candidate_token": flips.astype(int)}
    ).assign(baseline_token=0, finite=True, top10_overlap=1.0, kl=0.0, relative_l2=0.0, abs_error=0.0)
    metrics = quality_metrics(comparison, QualityLimits())
    assert all(metric["passed"] for metric in metrics)
    assert bool(narrow_metrics(metrics, comparison, 2.5, held_out=32)) == narrow
    # With no margin, what is left is the held-out prompts' own interval, which is narrow for many of them.
    assert not narrow_metrics(metrics, comparison, 0, held_out=3200)


def test_equal_tokens_by_luck_are_too_narrow():
    comparison = pd.DataFrame({"margin_error": [0.0, 0.02]})
    assert not narrow_steps(comparison, np.array([0.0, 0.08]), 2.5)
    assert narrow_steps(comparison, np.array([0.0, 0.06]), 2.5)
