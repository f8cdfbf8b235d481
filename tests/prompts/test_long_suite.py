"""The long suite fits each model, reaches its context and never changes."""

import hashlib
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from gates.common.errors import InputError
from gates.prompts import encode_prompts
from gates.settings.prompts import PromptSettings

LONG = yaml.safe_load((Path(__file__).parents[2] / "conf" / "prompts" / "long.yaml").read_bytes())
del LONG["name"]


@pytest.mark.slow
@pytest.mark.parametrize("chat", [True, False])
def test_lengths_spread_up_to_the_context(prompts_of, chat):
    prompts = prompts_of(None, context=12_000, limit=16, chat=chat, **LONG)
    lengths = sorted(len(prompt.tokens) for prompt in prompts)
    assert 11_700 < lengths[-1] <= 12_000 - 96
    assert lengths[0] < 1000 < lengths[4] < lengths[8] / 1.8 < lengths[12] / 3.4


@pytest.mark.slow
def test_the_facts_lie_far_before_the_question(prompts_of):
    for prompt in prompts_of(None, context=16_000, limit=8, **LONG):
        assert prompt.text.index("\n1. ") < len(prompt.text) / 4 + 100
        assert "all six" in prompt.text.splitlines()[-1]


def test_the_first_prompts_depend_on_no_count(prompts_of):
    first = prompts_of(None, **LONG | {"generated": 3})
    assert prompts_of(None, limit=3, new_tokens=96, **LONG) == first
    assert prompts_of(None, context=10**6, limit=3, **LONG | {"max_context": 4096}) == first


def test_a_context_that_is_too_short(prompts_of):
    with pytest.raises(InputError, match=r"has 200\. Raise prompts\.max_context"):
        prompts_of(None, **LONG | {"max_context": 200})
    with pytest.raises(InputError, match="Choose another suite"):
        prompts_of(None, context=200, **LONG)
    with pytest.raises(InputError, match="Set prompts=long"):
        PromptSettings(max_context=200).validate()


@pytest.mark.slow
def test_the_texts_that_stored_baselines_rest_on():
    model = SimpleNamespace(name="m", vocab_size=301, context=2**17, random=True, tokenizer=lambda: None)
    prompts = encode_prompts(PromptSettings(**LONG), model, 96)
    assert len({prompt.text for prompt in prompts}) == 48
    assert 32_000 < max(len(prompt.tokens) for prompt in prompts) <= 32_768 - 96
    assert (
        hashlib.sha256("".join(prompt.text for prompt in prompts).encode()).hexdigest()[:16]
        == "c58aebc927009fa4"
    )
