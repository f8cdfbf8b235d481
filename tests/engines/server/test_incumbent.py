"""Servers as the incumbent and as its successor. All are far beyond the default budget."""

import pytest
from support.served import ENOUGH, chain, gate

from gates.common.errors import InputError

pytestmark = pytest.mark.slow
BUDGET = "gate__release__max_mean_kl"
RELATIVE = ENOUGH | {BUDGET: None, "prompts__texts": [f"{n}?" for n in range(40)]}
RELATIVE |= {"generation__max_new_tokens": 25}


@pytest.mark.parametrize(
    ("noise", "cached", "verdict"), [(0.7, 0.7, "promote"), (1.4, 1.4, "reject"), (0.7, 2, "reject")]
)
def test_a_server_is_held_to_the_one_that_it_replaces(noise, cached, verdict, serve, served_model):
    today, candidate = serve(logits=chain(0.7)), serve(logits=chain(noise), cached_logits=chain(cached))
    result = gate(
        served_model, serve(logits=chain()), candidate, incumbent__server__url=today.url, **RELATIVE
    )
    assert result["gates"]["release"]["incumbent"]["mean_kl"] > 0.04
    assert (result["verdict"], result["gates"]["release"]["passed"]) == (verdict, noise == 0.7)


@pytest.mark.parametrize("served", ["incumbent", "policy"])
def test_weights_and_a_server_are_cut_to_the_same_top_k(served, serve, served_model):
    """The stand-in serves the weights that the other side runs, so only the cut could part their figures."""
    sides = {f"{served}__server__url": serve().url, f"{served}__server__top_k": 5}
    local = {"incumbent": "policy", "policy": "incumbent"}[served]
    result = gate(
        served_model,
        None,
        None,
        baseline__weights__down="nvfp4",
        **{f"{local}__name": "bf16"},
        **sides,
        **RELATIVE,
    )
    found = result["gates"]["release"]["incumbent"]
    assert found["top_k"] == 5
    assert found["candidate_mean_kl"] == pytest.approx(found["mean_kl"], rel=0.25)
    if served == "incumbent":
        assert found["candidate_mean_kl"] < 0.5 * result["gates"]["release"]["mean_kl"]


def test_a_recording_stands_for_the_server_that_it_was_made_of(serve, served_model, tmp_path):
    original, file = serve(logits=chain()), str(tmp_path / "today.json")
    recorded = gate(
        served_model,
        original,
        serve(logits=chain(0.7)),
        policy__server__record=file,
        **RELATIVE | {BUDGET: 1},
    )
    for noise, outcome in ((0.2, "better"), (1.4, "worse")):
        result = gate(
            served_model, original, serve(logits=chain(noise)), incumbent__recording=file, **RELATIVE
        )
        found = result["gates"]["release"]["incumbent"]
        assert found["outcome"] == outcome
        assert found["mean_kl"] == pytest.approx(recorded["gates"]["release"]["mean_kl"])


def test_a_ruined_incumbent_is_no_standard(serve, served_model):
    ruined = serve(logits=chain(8))
    with pytest.raises(InputError, match="nearly anything would be no worse"):
        gate(served_model, serve(logits=chain()), ruined, incumbent__server__url=ruined.url, **RELATIVE)
