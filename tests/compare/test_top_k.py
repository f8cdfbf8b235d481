"""KL over the top k, against the full KL and against sums worked out by hand."""

import math

import pytest
import torch
from support.driving import everywhere, open_engine, random_tokens
from support.tiny import write_checkpoint

from gates.compare.logits import compare_pairs
from gates.compare.measures import measure
from gates.compare.top_k import compare_tops
from gates.engines.protocols import ABSENT, Step, Top


def top_of(logits, k):
    logprobs, ids = logits.double().log_softmax(1).topk(k)
    return Top(ids, logprobs.float())


def listed(*rows):
    """Each row maps an id to its probability."""
    width = max(map(len, rows))
    ids = [[*row, *[ABSENT] * (width - len(row))] for row in rows]
    shares = [[*row.values(), *[0.0] * (width - len(row))] for row in rows]
    return Top(torch.tensor(ids), torch.tensor(shares).log())


def test_tokens_that_only_one_side_lists_join_the_bucket():
    baseline, candidate = listed({7: 0.5, 3: 0.3, 9: 0.1}), listed({3: 0.6, 7: 0.2, 4: 0.1})
    (row,) = compare_tops([baseline], [candidate]).itertuples()
    assert row.kl == pytest.approx(0.5 * math.log(0.5 / 0.2) + 0.3 * math.log(0.3 / 0.6))  # both rests: 0.2
    assert (row.baseline_token, row.candidate_token, row.covered) == (7, 3, pytest.approx(0.8))
    assert (row.margin, row.candidate_margin) == pytest.approx((math.log(5 / 3), math.log(3)))
    assert math.isnan(row.relative_l2)


@pytest.mark.parametrize("noise", [0.01, 0.3, 3.0])
def test_the_bound_never_exceeds_the_full_kl_and_reaches_it(noise):
    generator = torch.Generator().manual_seed(0)
    first = torch.randn(200, 50, generator=generator) * torch.linspace(0.1, 12, 200)[:, None]
    second = first + noise * torch.randn(200, 50, generator=generator)
    p, q = (torch.distributions.Categorical(logits=each.double()) for each in (first, second))
    full = torch.distributions.kl_divergence(p, q).numpy()
    for k in (1, 5, 20, 50):
        bound = compare_tops([top_of(first, k)], [top_of(second, k)]).kl.to_numpy()
        assert (bound <= full + 2e-6).all()
    assert bound == pytest.approx(full, abs=2e-6)


def test_a_step_without_an_answer_is_no_agreement():
    baseline, candidate = listed({1: 0.9}, {2: 0.9}), listed({1: 0.8}, {})
    (row,) = compare_tops([baseline], [candidate]).itertuples()
    assert (row.step, row.covered) == (0, pytest.approx(0.45))


def test_an_engine_scores_the_ids_that_the_other_side_lists(tmp_path, device):
    folder = write_checkpoint(tmp_path, num_hidden_layers=1)
    baseline, candidate = open_engine(folder, device), open_engine(folder, device, everywhere("nvfp4"))
    prompts = [random_tokens(length, length) for length in (3, 9, 5)]
    sequences = [random_tokens(length, 50 + length) for length in (6, 0, 2)]
    everything = [
        Top(torch.arange(305).expand(len(each), -1), torch.zeros(len(each), 305)) for each in sequences
    ]
    tops = (engine.score_top(prompts, sequences, 2, everything) for engine in (baseline, candidate))
    bound, (full,) = compare_tops(*tops), compare_pairs([(baseline, candidate)], prompts, sequences, 2)
    for column in ("prompt", "step", "baseline_token", "candidate_token", "kl", "margin", "top10_overlap"):
        assert bound[column].to_numpy() == pytest.approx(full[column].to_numpy(), abs=1e-5), column


def test_probability_that_goes_to_padding_counts_against_the_candidate():
    logits = torch.tensor([[0.5, 0.25, 0.25]]).log()
    for padding, kl in ((-100.0, 0.0), (0.0, math.log(2))):
        padded = torch.cat((logits, torch.tensor([[padding]])), dim=1)
        measured = measure(Step(logits, logits.argmax(1)), Step(padded, padded.argmax(1)), 1)
        assert (measured["kl"].item(), measured["abs_error"].item()) == (pytest.approx(kl, abs=1e-6), 0)
        assert measured["margin"].item() == pytest.approx(kl, abs=1e-6)  # from 0.5 to the least likely
