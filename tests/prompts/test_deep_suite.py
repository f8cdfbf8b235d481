"""The release gate's default suite: its long prompts, their depth, and the faults that they show."""

import json
import shutil
import zlib
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml
from support.driving import random_tokens
from support.planted import plant
from support.stand_in import Gateway, Refusal, Vllm
from support.tiny import edit_json

import gates
from gates.cli import main
from gates.common.errors import InputError
from gates.engines.registry import make_backend
from gates.prompts import encode_prompts
from gates.settings.generation import GenerationSettings
from gates.settings.model import ModelSettings
from gates.settings.prompts import PromptSettings, ShortSuite
from gates.settings.run import Settings
from gates.settings.side import SideSettings
from gates.sides.depth import choose_depth

LARGE = yaml.safe_load((Path(__file__).parents[2] / "conf/prompts/large.yaml").read_bytes())
DEEP = {"short": ShortSuite(**LARGE), "max_new_tokens": 128}
QUICK = (
    "gate=release",
    "device=cpu",
    "gate.throughput.enabled=false",
    "generation.stop_at_eos=false",
    "gate.chat.enabled=false",
)


def lengths(result):
    return [len(each["prompt_tokens"]) for each in result["prompts"]]


def test_the_large_suite_comes_first_and_unchanged(prompts_of):
    prompts = prompts_of(None, context=10**5, depth=8192, **DEEP)
    assert prompts[:64] == prompts_of(None, context=10**5, texts=LARGE["texts"])
    assert [each.long for each in prompts] == [False] * 64 + [True] * 3
    for prompt, depth in zip(prompts[64:], (8192, 5120, 2048), strict=True):
        assert depth - 200 < len(prompt.tokens) + 128 <= depth


@pytest.mark.parametrize("depth", [900, 2048, 3001])
def test_the_longest_prompt_determines_the_others(prompts_of, depth):
    prompts = prompts_of(None, depth=depth, **DEEP)
    assert prompts[-1].long
    assert prompts_of(None, depth=len(prompts[64].tokens) + 128, **DEEP) == prompts


def test_the_texts_that_stored_files_rest_on():
    model = SimpleNamespace(name="m", vocab_size=301, context=2**17, random=True, tokenizer=lambda: None)
    prompts = encode_prompts(PromptSettings(depth=8192, **DEEP), model, 128)
    assert [zlib.crc32(each.text.encode()) for each in prompts[64:]] == [936395591, 893216320, 1442814643]


def test_what_the_user_chose_gets_no_long_prompts(prompts_of):
    for chosen in ({"texts": ["Hi"]}, {"limit": 1}):
        assert len(prompts_of(None, **DEEP | chosen)) == 1
        with pytest.raises(InputError, match=r"prompts\.depth=2048"):
            PromptSettings(depth=2048, **DEEP | chosen).validate()
    assert len(prompts_of(["Hi"], **DEEP)) == 1
    assert len(prompts_of(None, depth=200, **DEEP)) == 64


def side(context, url=None):
    policy = SideSettings()
    policy.server.url = url
    return SimpleNamespace(name="candidate", policy=policy, model=SimpleNamespace(name="m", context=context))


@pytest.mark.parametrize(
    ("contexts", "on_cpu", "chosen", "depth"),
    [
        ((10**5, 10**5), False, None, 8192),
        ((10**5, 4096), False, None, 4096),
        ((10**5, 10**5), True, None, 2048),
        ((1024, 10**5), True, None, 1024),
        ((10**5, 10**5), True, 20_000, 20_000),
    ],
)
def test_the_depth_is_what_every_side_can_run(contexts, on_cpu, chosen, depth):
    settings = Settings(prompts=PromptSettings(depth=chosen, **DEEP))
    assert choose_depth(settings, list(map(side, contexts)), on_cpu).tokens == depth


def test_a_depth_past_the_context_is_refused():
    with pytest.raises(InputError, match="past the model's context of 4,096"):
        choose_depth(Settings(prompts=PromptSettings(depth=5000, **DEEP)), [side(4096)], False)


@pytest.fixture
def serve(model, stopped_later):
    return lambda kind, **changes: stopped_later(kind(model, **changes))


@pytest.mark.slow
def test_a_servers_context_bounds_the_depth_whether_or_not_it_is_stated(serve):
    def refuse_long(path, body):
        if body and len(body["prompt"]) > 1500:
            raise Refusal(400, "too long")

    silent = serve(Gateway, before=refuse_long, at_v1_models=lambda body: {"data": [{"id": "tiny"}]})
    settings = Settings(prompts=PromptSettings(**DEEP))
    for server, depth in ((serve(Vllm, context=3000), 3000), (silent, 1024)):
        assert choose_depth(settings, [side(10**5), side(10**5, server.url)], False).tokens == depth


def stop_rope_at_1000(engine):
    open_session = engine.open

    def opening(*arguments):
        session = open_session(*arguments)
        for table in session.angles.of(0):
            table[1001:] = table[1000:1001].clone()
        return session

    engine.open = opening


@pytest.mark.slow
def test_broken_rotary_positions_are_rejected_and_the_healthy_twin_is_promoted(model, monkeypatch):
    run = (*QUICK, f"model.path={model}", "policy.weights.down=int8", "generation.max_new_tokens=16")
    healthy = gates.run(*run)
    assert healthy["verdict"] == "promote"
    assert 1800 < healthy["longest_context"] <= 2048
    assert any("reach 2,048 tokens, as weights run on a CPU" in note for note in healthy["notes"])
    assert max(healthy["gates"]["batch"]["candidate"]["lengths"]) <= max(lengths(healthy)[:64])

    plant(monkeypatch, stop_rope_at_1000)
    assert gates.run(*run, "prompts=large")["verdict"] == "promote"
    release = gates.run(*run)["gates"]["release"]
    assert (release["passed"], release["inconclusive"]) == (False, False)
    assert release["worst_prompt"] >= 64


@pytest.mark.slow
def test_a_stored_side_brings_its_own_depth(model, serve, tmp_path):
    run = (*QUICK, f"model.path={model}", "generation.max_new_tokens=2")
    recording, tokens = tmp_path / "recording.json", tmp_path / "tokens.json"
    served = (f"policy.server.url={serve(Vllm, context=1000).url}", f"policy.server.record={recording}")
    first = gates.run(*run, *served, "policy.server.alone_prompts=1")
    assert 700 < max(lengths(first)) <= 1000 - 128
    assert lengths(gates.run(*run, f"baseline.recording={recording}")) == lengths(first)

    strict = (*run, "gate.name=strict", "policy=lossless")
    saved = gates.run(*strict, "prompts.depth=900", f"gate.save_baseline_tokens={tokens}")
    again = gates.run(*strict, f"gate.baseline_tokens={tokens}")
    assert (again["verdict"], lengths(again)) == ("promote", lengths(saved))


@pytest.mark.slow
def test_all_jobs_of_a_sweep_have_the_same_prompts(model, tmp_path):
    short = shutil.copytree(model, tmp_path / "short")
    edit_json(short / "config.json", max_position_embeddings=1000)
    paths = f"model.path={model},{tmp_path / 'missing'},{short}"
    assert (
        main(["-m", *QUICK, paths, "generation.max_new_tokens=2", f"hydra.sweep.dir={tmp_path / 'out'}"]) == 2
    )
    first, last = (json.loads((tmp_path / f"out/{job}/result.json").read_text()) for job in (0, 2))
    assert lengths(first) == lengths(last)
    assert 700 < max(lengths(first)) <= 1000 - 128


@pytest.mark.slow
def test_a_long_prompt_pads_no_short_one_in_transformers(model):
    backend, cpu = make_backend("transformers"), torch.device("cpu")
    opened = backend.open(ModelSettings(path=str(model)))

    def cache_bytes(lengths):
        return backend.footprint(opened, [SideSettings()], cpu, lengths).cache_bytes

    assert cache_bytes([2000, *[50] * 15]) == cache_bytes([2750])
    engine = backend.build(opened, SideSettings(), cpu)
    prompts = [random_tokens(length) for length in (5, 700, 9, 7, 600, 6, 8)]
    settings = GenerationSettings(max_new_tokens=4, batch_size=5, stop_at_eos=False)
    alone = [engine.generate([prompt], settings, ())[0] for prompt in prompts]
    assert engine.generate(prompts, settings, ()) == alone


@pytest.mark.slow
def test_a_search_confirms_on_the_long_prompts_and_tries_nothing_on_them(model):
    search = ("mode=search", "gate.name=quality", "search.formats=[lossless12]", "prompts.depth=900")
    result = gates.run(*QUICK, *search, f"model.path={model}", "generation.max_new_tokens=2")
    assert result["search"]["outcome"] == "found"
    assert 700 < result["longest_context"] <= 900
    assert result["search"]["held_out_prompts"][:33] == [*range(1, 64, 2), 64]
