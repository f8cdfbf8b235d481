"""Each kind of server, against transformers' own generation and logits."""

import itertools
import threading

import psutil
import pytest
import torch
from support.driving import random_tokens
from support.stand_in import Gateway, Sglang, Vllm
from support.tiny import edit_json, load_reference, write_checkpoint

from gates.common.errors import InputError
from gates.engines.protocols import ABSENT, Top
from gates.engines.server import vllm
from gates.engines.server.backend import ServerBackend
from gates.settings.generation import GenerationSettings
from gates.settings.model import ModelSettings
from gates.settings.server import ServerSettings
from gates.settings.side import SideSettings

PROMPTS = [random_tokens(length, seed=length) for length in (1, 5, 9)]
SIX = GenerationSettings(max_new_tokens=6, batch_size=2)
KINDS = {"vllm": Vllm, "sglang": Sglang, "openai": Gateway}


@pytest.fixture(scope="module")
def expected(served_model):
    """For each prompt, its greedy tokens and their [steps, vocab] logprobs."""
    model, found = load_reference(served_model), []
    for prompt in PROMPTS:
        out = model.generate(
            torch.tensor([prompt]), max_new_tokens=6, output_logits=True, return_dict_in_generate=True
        )
        found.append((out.sequences[0, len(prompt) :].tolist(), torch.cat(out.logits).log_softmax(1)))
    return found


def assert_top(top, logprobs, k):
    assert top.ids[:, :k].equal(logprobs.topk(k).indices)
    given = top.ids != ABSENT
    torch.testing.assert_close(top.logprobs[given], logprobs.gather(1, top.ids.clamp(min=0))[given])


@pytest.mark.parametrize("kind", KINDS)
def test_it_generates_greedily_and_scores_whatever_its_defaults(kind, serve, connect, expected):
    remote = connect(serve(KINDS[kind], penalty=50.0).url + "/v1/")
    server = remote.describe().server
    assert (server["kind"], server["top_k"]) == (kind, 100 if kind == "sglang" else 20)
    generated = remote.generate(PROMPTS, SIX, {2})
    sequences = [tokens for tokens, _ in expected]
    assert [each.tokens for each in generated] == sequences
    scored = remote.score_top(PROMPTS, sequences, 2, [each.top for each in generated])
    for each, top, (_, logprobs) in zip(generated, scored, expected, strict=True):
        assert_top(each.top, logprobs, 20)
        assert_top(top, logprobs, 20)
    assert remote.score_top(PROMPTS[:1], [[]], 2, [generated[0].top])[0].ids.shape[0] == 0


def test_sglang_scores_chosen_ids_and_keeps_its_secrets(serve, connect, expected):
    remote, (tokens, logprobs) = connect(serve(Sglang).url, top_k=5), expected[1]
    worst = logprobs.topk(2, largest=False)
    (top,) = remote.score_top(PROMPTS[1:2], [tokens], 1, [Top(worst.indices, worst.values)])
    assert_top(top, logprobs, 5)
    assert top.ids[:, 5:].equal(worst.indices.flip(1))
    assert remote.server["settings"] == {"kv_cache_dtype": "auto", "tp_size": 1}


@pytest.mark.parametrize("context", [4096, 11])
def test_vllm_scores_a_sequence_up_to_the_end_of_its_context(context, serve, connect, expected):
    remote, (tokens, logprobs) = connect(serve(context=context, max_logprobs=7).url), expected[1]
    assert_top(remote.score_top(PROMPTS[1:2], [tokens], 1, [])[0], logprobs, 7)
    assert remote.server["settings"] == {"cache_dtype": "fp8", "system_fingerprint": "vllm-0.26.0-1234"}
    assert (remote.server["version"], remote.server["top_k"]) == ("0.26.0", 7)


@pytest.mark.parametrize(("kind", "field"), [(Vllm, "cache_salt"), (Sglang, "extra_key")])
def test_no_two_requests_share_a_prefix_cache(kind, field, serve, connect):
    server = serve(kind)
    connect(server.url).generate([PROMPTS[1]] * 3, SIX, {2})
    salts = [body[field] for path, body, _ in server.requests if path in ("/generate", "/v1/completions")]
    assert len(set(salts)) == len(salts) > 3


@pytest.mark.parametrize("kind", KINDS)
def test_it_goes_through_the_prefix_cache_only_on_purpose(kind, serve, connect, expected):
    remote = connect(serve(KINDS[kind], cached_logits=lambda tokens: torch.eye(301)[[7]]).url)
    answers = [
        remote.generate(PROMPTS[2:], SIX, {2}, through_cache=through)[0].tokens
        for through in (True, False, True)
    ]
    assert answers == [expected[2][0], expected[2][0], [7] * 6]
    assert (remote.findings.cache_hits, remote.findings.cached) == (8, 0)


def test_vllm_scores_a_long_prompt_without_its_logprobs(serve, connect, expected, monkeypatch):
    monkeypatch.setattr(vllm, "LONGEST_PREFILL", 8)
    server, (tokens, logprobs) = serve(), expected[2]
    assert_top(connect(server.url).score_top(PROMPTS[2:], [tokens], 1, [])[0], logprobs, 20)
    bodies = [body for path, body, _ in server.requests[-6:]]
    assert len({body["cache_salt"] for body in bodies}) == 1
    assert not any("prompt_logprobs" in body for body in bodies)


def test_the_rust_front_end_is_vllm(serve, connect):
    assert connect(serve(owner="vllm-frontend-rs").url).server["kind"] == "vllm"


def test_sglang_has_no_more_context_than_its_cache_holds(serve, connect, expected):
    remote = connect(serve(Sglang, cache_tokens=20).url)
    assert remote.server["context"] == 20
    with pytest.raises(InputError, match="can score 14 tokens"):
        remote.score_top(PROMPTS[2:], [expected[2][0]], 1, [])


@pytest.mark.parametrize("kind", KINDS)
def test_a_sequence_ends_at_our_end_tokens_and_no_others(kind, serve, connect, expected):
    tokens, logprobs = expected[2]
    assert len(set(tokens[:4])) == 4
    remote = connect(serve(KINDS[kind], ends=(tokens[1],)).url)
    (generated,) = remote.generate(PROMPTS[2:], SIX, {tokens[3]})
    assert generated.tokens == tokens[:4]
    assert_top(generated.top, logprobs[:4], 20)
    assert (remote.findings.extra_ends, remote.findings.missed_ends) == ({tokens[1]}, {tokens[3]})
    endless = GenerationSettings(max_new_tokens=6, stop_at_eos=False)
    assert remote.generate(PROMPTS[2:], endless, {tokens[1]})[0].tokens == tokens


@pytest.mark.slow
def test_a_thousand_prompts_keep_it_busy_in_little_memory(tmp_path, serve):
    vocabulary, width = 200_000, 8
    folder = write_checkpoint(tmp_path, num_hidden_layers=1)
    server = serve(folder=folder)
    edit_json(folder / "config.json", vocab_size=vocabulary, model_type="of_next_week")
    (folder / "model.safetensors").unlink()
    backend, policy = ServerBackend(), SideSettings(server=ServerSettings(url=server.url))
    remote = backend.build(backend.open(ModelSettings(path=str(folder))), policy, torch.device("cpu"))

    # The first request is held to the end, and the others pass only in full company.
    company, all_came, arrivals = threading.Barrier(width - 1), threading.Event(), itertools.count()
    total, lock, under_way = 1 + 143 * (width - 1), threading.Lock(), [0]

    def hold(path, body):
        with lock:
            under_way.append(under_way[-1] + 1)
        if (arrival := next(arrivals)) == total - 1:
            all_came.set()
        assert company.wait(60) >= 0 if arrival else all_came.wait(120)
        with lock:
            under_way.append(under_way[-1] - 1)

    server.before = hold
    before = psutil.Process().memory_info().rss
    generated = remote.generate([[5]] * total, GenerationSettings(2, width), {2})
    grown = psutil.Process().memory_info().rss - before
    assert (len(generated), max(under_way), next(arrivals)) == (total, width, total)
    assert {each.top.ids.shape for each in generated} == {(2, 20)}
    assert grown < 2 * total * vocabulary / 4  # a quarter of a byte for each logit
