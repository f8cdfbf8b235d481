import pytest
import torch
from support import tiny
from support.driving import open_engine, random_tokens

from gates.settings.generation import GenerationSettings

PROMPTS = [random_tokens(length, seed=length) for length in (1, 30, 5, 16, 47, 9, 2)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write_checkpoint(tmp_path_factory.mktemp("model"))


def tokens_of(engine, batch_size, end_tokens=(), **settings):
    results = engine.generate(PROMPTS, GenerationSettings(40, batch_size, **settings), end_tokens)
    assert all(result.finite for result in results)
    return [result.tokens for result in results]


def test_each_token_is_transformers_choice_but_for_near_ties(folder, device):
    reference = tiny.load_reference(folder)
    for prompt, tokens in zip(PROMPTS, tokens_of(open_engine(folder, device), 4), strict=True):
        with torch.no_grad():
            logits = reference(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
        assert len(tokens) == 40
        assert (logits.amax(1) - logits[range(40), tokens]).max() < 0.1


@pytest.mark.slow
def test_sequences_end_at_any_end_token_and_their_slots_are_refilled(folder, device):
    engine = open_engine(folder, device)
    whole = tokens_of(engine, 7)
    ends = {whole[0][0], whole[1][20], whole[4][7]}
    expected = [
        tokens[: next((i + 1 for i, token in enumerate(tokens) if token in ends), 40)] for tokens in whole
    ]
    assert len(set(map(len, expected))) > 2
    for batch_size in (1, 3, 50):
        assert tokens_of(engine, batch_size, ends) == expected
    assert tokens_of(engine, 3, ends, stop_at_eos=False) == whole


def test_logits_that_are_not_finite_end_that_sequence_alone(folder, device):
    engine = open_engine(folder, device)
    whole = tokens_of(engine, 7)
    poisoned = next(token for token in whole[1][3:] if token not in PROMPTS[1])
    rows = engine.decoder.embedding.rows
    engine.decoder.embedding.rows = lambda ids: rows(ids).masked_fill(ids[:, None] == poisoned, torch.nan)
    advances = []
    results = engine.generate(PROMPTS, GenerationSettings(40, 3), (), advances.append)
    assert sum(advances) == 40 * len(PROMPTS)
    assert {result.finite for result in results} == {True, False}
    for prompt, tokens, result in zip(PROMPTS, whole, results, strict=True):
        fed = prompt + tokens[:-1]
        assert result.finite == (poisoned not in fed)
        length = 40 if result.finite else max(fed.index(poisoned) + 1 - len(prompt), 0)
        assert result.tokens == tokens[:length]


def test_a_session_refuses_to_write_past_its_pages(folder):
    session = open_engine(folder, "cpu").open([16])
    with pytest.raises(ValueError, match="room"):
        session.prefill(0, random_tokens(10), room=7)
    step = session.decode([0], session.prefill(0, random_tokens(15), room=1).tokens)
    with pytest.raises(ValueError, match="room"):
        session.decode([0], step.tokens)
