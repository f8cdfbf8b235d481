"""Faults that the mean KL hides, each beside its healthy twin."""

import numpy as np
import pandas as pd
import pytest
import torch
from support.planted import plant, run_gate, with_logits
from support.tiny import EOS

from gates.compare.top_k import compare_tops
from gates.engines.protocols import Top
from gates.modes.gate.checks.answers import answer_figures

RELEASE = {
    "gate__name": "release",
    "prompts__texts": [f"{number:02}?" for number in range(20)],
    "generation__max_new_tokens": 64,
    "generation__batch_size": 20,
    "policy__weights__down": "fp8_int4",
}
PROMPT = 4
"""The tokens in each of those prompts."""


def failed(result):
    check = result["gates"]["answers"]
    return [each["name"] for each in check["figures"] if each["value"] > each["limit"]]


def steered(logits, rows, token, lead):
    """`token` gets `lead` more than the best other token, in `rows`."""
    logits[:, token] = -30
    logits[rows, token] = logits[rows].amax(1) + lead


def ending(lead, also=lambda logits, positions: None):
    """No answer ends but at its 60th token, where the end token leads by `lead`."""

    def edit(logits, positions, phase):
        steered(logits, positions == PROMPT + 58, EOS, lead)
        also(logits, positions)

    return with_logits(edit)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("candidate", "faults"),
    [
        (ending(1.5), []),
        (ending(1.2), []),
        (ending(-2), ["ends"]),
        (
            ending(
                1.5,
                lambda logits, at: logits[:, EOS].copy_(
                    torch.where(at == 20, logits.amax(1) + 0.1, logits[:, EOS])
                ),
            ),
            ["ends"],
        ),
        (
            ending(
                1.5,
                lambda logits, at: (
                    logits[:, 70].add_(30 * (at == PROMPT - 1)).clamp_(max=logits[:, 71:].amax(1) + 1.5)
                ),
            ),
            ["first_tokens"],
        ),
    ],
    ids=["twin", "a little less likely", "never ends", "ends early", "junk first"],
)
def test_a_fault_in_every_answer_rejects_though_the_mean_is_within_the_budget(
    model, monkeypatch, device, candidate, faults
):
    plant(monkeypatch, ending(1.5), "baseline")
    plant(monkeypatch, candidate)
    result = run_gate(model, **RELEASE, device=str(device))
    assert result["gates"]["release"]["passed"]
    assert (result["verdict"], failed(result)) == ("reject" if faults else "promote", faults)
    if faults == ["ends"]:
        assert "whether to end" in result["summary"]


def frame(lengths, kl):
    rows = [
        (prompt, step, kl(length, step)) for prompt, length in enumerate(lengths) for step in range(length)
    ]
    steps = pd.DataFrame(rows, columns=["prompt", "step", "kl"])
    return steps.assign(reverse_kl=steps.kl, baseline_end=0.0, candidate_end=0.0)


def beyond(steps, budget):
    return [each["name"] for each in answer_figures(steps, budget) if each["value"] > each["limit"]]


@pytest.mark.parametrize(
    ("kl", "budget", "found"), [(0.18, 0.02, ["short_answers"]), (0.03, 0.02, []), (0.18, 0.1, [])]
)
def test_short_answers_do_not_drown_among_long_ones(kl, budget, found):
    steps = frame([3] * 8 + [128] * 56, lambda length, step: kl if length == 3 else 0.005)
    assert steps.kl.mean() < 0.006
    assert beyond(steps, budget) == found


@pytest.mark.parametrize("at", [0, 1, 3])
def test_the_first_steps_of_decode_count_as_first_tokens(at):
    assert beyond(frame([128] * 64, lambda length, step: 0.5 if step == at else 0.005), 0.02) == [
        "first_tokens"
    ]


def test_a_candidate_that_is_off_everywhere_is_left_to_the_mean():
    assert beyond(frame([3] * 8 + [128] * 56, lambda length, step: 0.5), 0.02) == []


def test_the_figure_for_ends_is_the_symmetric_kl_of_ending():
    a, b = np.array([0.7, 0.3]), np.array([0.2, 0.8])
    steps = frame([1] * 8, lambda *_: 0.0).assign(baseline_end=a[0], candidate_end=b[0])
    expected = (np.sum(a * np.log(a / b)) + np.sum(b * np.log(b / a))) / 2
    assert answer_figures(steps, 0.02)[0]["value"] == pytest.approx(expected)


def test_an_end_token_that_a_server_does_not_list_is_given_the_benefit_of_the_doubt():
    def top(ids, probabilities):
        return [Top(torch.tensor([ids]), torch.tensor([probabilities]).log())]

    unlisted = top([5, 6, 7], [0.9, 0.05, 0.01])
    likely = compare_tops(top([EOS, 5, 6], [0.6, 0.3, 0.05]), unlisted, [EOS])
    assert [*likely.baseline_end, *likely.candidate_end] == pytest.approx([0.6, 0.01])
    rare = compare_tops(top([5, 6, EOS], [0.9, 0.05, 0.005]), unlisted, [EOS])
    assert [*rare.baseline_end, *rare.candidate_end] == pytest.approx([0.005, 0.005])
