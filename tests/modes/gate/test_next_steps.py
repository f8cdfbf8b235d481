"""The commands that a rejection prints are run as they stand."""

import shlex
from itertools import count

import pytest
import torch
from support.planted import plant, run_gate, with_logits
from support.stand_in import Vllm
from support.tiny import write_checkpoint
from support.tiny_quantized import edit_tensors, write_quantized

from gates.cli import main
from gates.config.app import App
from gates.results.result import read_result

PROMPTS = "prompts.texts=['Why does bread go stale faster in a fridge?']"
QUICK = ["generation.max_new_tokens=4", "gate.throughput.enabled=false"]
ENOUGH = {
    "prompts__texts": [f"{number}?" for number in range(20)],
    "generation__max_new_tokens": 50,
    "generation__stop_at_eos": False,
}


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("deep"), num_hidden_layers=3, intermediate_size=512)


@pytest.fixture
def cli(tmp_path):
    folders = (tmp_path / f"run{index}" for index in count())

    def run(*arguments):
        folder = next(folders)
        main([*arguments, f"hydra.run.dir={folder}"])
        return read_result(folder / "result.json")

    return run


def offered(result):
    return [shlex.split(step["command"])[3:] for step in result["explanation"]["next_steps"]]


def command(result, word):
    (found,) = [each for each in offered(result) if word in each]
    return found


def doubled(*index):
    def edit(scales):
        scales[index] *= 2
        return scales

    return edit


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "tensor", "edit", "role", "words"),
    [
        ("ct_fp8_row", "mlp.down_proj.weight_scale", doubled(...), "down", "doubled factor"),
        ("ct_fp8_row", "self_attn.v_proj.weight_scale", doubled(...), "qkv", "columns 256 to 319"),
        ("ct_fp8_row", "mlp.up_proj.weight_scale", doubled(7), "gate_up", "column 519 "),
        ("hf_fp8", "mlp.up_proj.weight_scale_inv", doubled(1, 1), "gate_up", "columns 640 to 767"),
        ("ct_fp8_row", None, None, None, None),
        ("hf_fp8", None, None, None, None),
    ],
    ids=["matrix", "values", "row", "tile", "healthy rows", "healthy tiles"],
)
def test_the_printed_trace_finds_a_doubled_scale_and_invents_none(
    deep, tmp_path, cli, device, layout, tensor, edit, role, words
):
    candidate = write_quantized(deep, tmp_path / "fp8", layout)
    if edit:
        edit_tensors(candidate, {f"model.layers.2.{tensor}": edit})
    sides = [f"model.path={deep}", f"policy.checkpoint={candidate}", "policy.activations=fp8_token"]
    rejected = cli(*sides, f"device={device}", PROMPTS, *QUICK, "gate=quality")
    traced = cli(*command(rejected, "mode=trace"))
    (cause,) = traced["trace"]["causes"]
    if edit:
        assert (cause["op"], cause["layer"]) == (role, 2)
        assert words in cause["sentence"]
        assert f"{role} in layer 2" in traced["summary"]
    else:
        assert cause["kind"] == "noise"
    if role == "down":
        top = cli(*command(rejected, "mode=rank"))["rank"]["parts"][0]
        assert (top["role"], top["layer"]) == (role, 2)


def sharpened(where):
    """It keeps every argmax."""

    def edit(logits, positions, phase):
        logits[where(positions)] *= 4

    return with_logits(edit)


@pytest.mark.parametrize("gate", [{"gate__name": "quality"}, {"gate__top_k__k": 2}])
def test_a_rejection_with_no_flip_leads_to_the_largest_kl(model, monkeypatch, gate):
    length = len(run_gate(model)["prompts"][1]["prompt_tokens"])
    plant(monkeypatch, sharpened(lambda positions: positions == length + 3))
    result = run_gate(model, **gate)
    assert (result["verdict"], result["explanation"]["kind"]) == ("reject", "no_flip")
    assert {"trace.prompt=1", "trace.step=4"} < set(command(result, "mode=trace"))


@pytest.mark.slow
@pytest.mark.parametrize(("budget", "scope"), [(0.002, "of the worst prompt"), (0.1, "at the worst depth")])
def test_a_release_rejection_leads_to_the_prompt_or_depth_that_failed(model, monkeypatch, budget, scope):
    texts = [f"{index} pears" for index in range(20)]
    texts[13] = "0123456789" * 13

    def edit(logits, positions, phase):
        logits[positions >= 128] *= 2

    plant(monkeypatch, with_logits(edit))
    result = run_gate(
        model,
        prompts__texts=texts,
        policy__weights__down="row_fp8",
        generation__max_new_tokens=50,
        generation__stop_at_eos=False,
        gate__name="release",
        gate__release__max_mean_kl=budget,
    )
    assert scope in result["explanation"]["sentence"]
    assert "trace.prompt=13" in command(result, "mode=trace")
    assert "rank.prompt=13" in command(result, "mode=rank")


@pytest.mark.slow
@pytest.mark.parametrize(
    "given",
    [[], ["prompts=large"], ["gate=quality"], ["gate=release", "gate.name=strict"], ["gate=mine"]],
    ids=" ".join,
)
@pytest.mark.parametrize("enough", [True, False])
def test_every_command_keeps_the_prompts_unless_they_are_too_few_for_it(model, tmp_path, given, enough):
    own = [tmp_path] if given == ["gate=mine"] else []
    (tmp_path / "gate").mkdir()
    (tmp_path / "gate/mine.yaml").write_text("# @package _global_\ndefaults:\n  - override /prompts: long\n")
    app = App(own)
    (task,) = app.plan(given, multirun=False).tasks
    lossy = {"gate__name": task.settings.gate.name, "policy__weights__down": "nvfp4"}
    result = run_gate(model, task.arguments, **lossy, **(ENOUGH if enough else {}))
    again = [app.plan(each[len(app.flags) :], multirun=False).tasks[0].settings for each in offered(result)]
    assert again[0].gate.name == "release"
    if not enough:
        release, *again = again
        assert len(release.prompts.texts or release.prompts.short.texts) >= 64
        assert release.generation.max_new_tokens == 128
    for settings in again:
        assert (settings.prompts, settings.generation) == (task.settings.prompts, task.settings.generation)


@pytest.mark.slow
def test_the_first_command_after_a_small_run_gives_a_verdict(model, cli):
    rejected = cli(f"model.path={model}", "device=cpu", "policy=nvfp4_all", PROMPTS, *QUICK)
    release = cli(*offered(rejected)[0], "generation.batch_size=64")["gates"]["release"]
    assert release["interval"] is not None


def test_a_lossless_candidate_is_offered_no_budget_and_no_ranking(model, monkeypatch):
    plant(monkeypatch, with_logits(lambda logits, positions, phase: torch.neg_(logits)))
    words = {word for each in offered(run_gate(model, policy__weights__down="lossless12")) for word in each}
    assert "mode=trace" in words
    assert not words & {"gate=release", "mode=rank", "trace.isolate=true"}


@pytest.mark.slow
def test_a_server_is_offered_only_the_release_gate(model, other_weights, tmp_path, cli):
    server = Vllm(other_weights)
    try:
        side = [f"policy.server.url={server.url}", f"policy.server.record={tmp_path / 'record.json'}"]
        result = cli(f"model.path={model}", "device=cpu", *side, PROMPTS, *QUICK, "gate.chat.enabled=false")
    finally:
        server.stop()
    (only,) = offered(result)
    assert "gate=release" in only
    assert side[0] in only
    assert side[1] not in only
