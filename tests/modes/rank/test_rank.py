import json
import shutil

import pytest
import torch
from support.planted import PROMPTS, run_gate
from support.tiny import edit_json, load_reference, write_checkpoint, write_variant
from support.tiny_quantized import edit_tensors

from gates.cli import main
from gates.common.errors import InputError
from gates.results.schema import validate

FAULTS = {
    ("embedding", None): "model.embed_tokens.weight",
    ("attn_norm", 0): "model.layers.0.input_layernorm.weight",
    ("k_norm", 1): "model.layers.1.self_attn.k_norm.weight",
    ("attn_out", 0): "model.layers.0.self_attn.o_proj.bias",
    ("down", 1): "model.layers.1.mlp.down_proj.weight",
    ("final_norm", None): "model.norm.weight",
    ("head", None): "lm_head.weight",
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(
        tmp_path_factory.mktemp("model"), "qwen3", num_hidden_layers=2, attention_bias=True
    )


def rank(model, **overrides):
    return validate(run_gate(model, mode="rank", **overrides))


def edited(model, folder, changes):
    return edit_tensors(shutil.copytree(model, folder), changes)


def places(result):
    return [(part["role"], part["layer"]) for part in result["rank"]["parts"]]


def test_each_part_costs_what_it_does_alone_in_transformers(model, tmp_path, device):
    candidate = edited(model, tmp_path / "all", dict.fromkeys(FAULTS.values(), lambda tensor: tensor * 2))
    result = rank(model, device=str(device), policy__checkpoint=str(candidate))
    assert set(places(result)) == set(FAULTS)

    texts, reference = run_gate(model, device=str(device))["prompts"], load_reference(model)

    def logprobs():
        rows = [
            reference(torch.tensor([each["prompt_tokens"] + each["baseline_tokens"][:-1]])).logits[0]
            for each in texts
        ]
        kept = [row[len(each["prompt_tokens"]) - 1 :] for row, each in zip(rows, texts, strict=True)]
        return torch.cat(kept).log_softmax(1)

    with torch.no_grad():
        healthy = logprobs()
        for place, part in zip(places(result), result["rank"]["parts"], strict=True):
            tensor = reference.get_parameter(FAULTS[place]).mul_(2)
            expected = torch.nn.functional.kl_div(logprobs(), healthy, log_target=True, reduction="batchmean")
            tensor.div_(2)
            assert part["mean_kl"] == pytest.approx(expected.item(), rel=0.05), place
    costs = dict(zip(places(result), (part["cost"] for part in result["rank"]["parts"]), strict=True))
    assert list(costs.values()) == sorted(costs.values(), reverse=True)
    layers = {each["layer"]: each["cost"] for each in result["rank"]["by_layer"]}
    assert layers[1] == pytest.approx(costs["k_norm", 1] + costs["down", 1])


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"policy__weights__down": "lossless12"}, set()),
        ({"policy__layers": {1: {"qkv": "nvfp4"}}, "policy__prefill": "bf16"}, {("qkv", 1)}),
        ({"policy__head": "w8a8_fp8"}, {("head", None)}),
        (
            {f"{side}__layers": {0: {"down": "row_fp8"}} for side in ("policy", "baseline")}
            | {"policy__activations": "nvfp4"},
            {("down", 0)},
        ),
    ],
    ids=["lossless", "decode only", "head", "inputs"],
)
def test_a_single_differing_part_is_the_whole_candidate(model, device, overrides, expected):
    result = rank(model, device=str(device), **overrides)
    assert set(places(result)) == expected
    assert sum(part["mean_kl"] for part in result["rank"]["parts"]) == result["rank"]["mean_kl"]
    assert (result["rank"]["mean_kl"] > 0) == bool(expected)


@pytest.mark.slow
@pytest.mark.parametrize("side", ["policy", "baseline"])
def test_a_layers_cache_is_a_part(tmp_path, device, side):
    """Layer 1's attention is cut off, so only layer 0's cache can cost anything. Prefill has two chunks."""
    model = write_checkpoint(tmp_path, num_hidden_layers=2)
    edit_tensors(model, {"model.layers.1.self_attn.o_proj.weight": torch.zeros_like})
    text = "0123456789" * (210 if device.type == "cuda" else 52)
    result = rank(model, device=str(device), prompts__texts=[text], **{f"{side}__kv_cache": "fp8"})
    assert places(result) == [("kv_cache", 0), ("kv_cache", 1)]
    assert [part["mean_kl"] for part in result["rank"]["parts"]] == [result["rank"]["mean_kl"], 0]


def test_a_part_that_gives_nan_comes_first(model, tmp_path):
    changes = {FAULTS["head", None]: lambda tensor: tensor * 2}
    changes[FAULTS["down", 1]] = lambda tensor: torch.full_like(tensor, 3e38)
    result = rank(model, policy__checkpoint=str(edited(model, tmp_path / "nan", changes)))
    assert places(result) == [("down", 1), ("head", None)]
    assert "down in layer 1 alone gives logits that are not finite" in result["summary"]


def test_parts_that_make_up_for_each_other_are_warned_of(model, tmp_path):
    changes = {"model.norm.weight": lambda tensor: tensor * 2, "lm_head.weight": lambda tensor: tensor / 2}
    result = rank(model, policy__checkpoint=str(edited(model, tmp_path / "moved", changes)))
    assert any("make up for each other" in warning for warning in result["warnings"])
    assert not rank(model, policy__weights__down="nvfp4")["warnings"]


@pytest.mark.slow
@pytest.mark.parametrize("side", ["policy", "baseline"])
def test_a_padded_vocabulary_is_no_difference_to_a_ranking_or_a_trace(model, tmp_path, device, side):
    tables = (FAULTS["embedding", None], FAULTS["head", None])
    padded = edited(
        model, tmp_path / "padded", dict.fromkeys(tables, lambda rows: torch.cat([rows, 0 * rows[:3]]))
    )
    edit_json(padded / "config.json", vocab_size=304)
    sides = {"device": str(device), f"{side}__checkpoint": str(padded)}
    assert places(rank(model, **sides)) == []
    trace = run_gate(model, mode="trace", **sides)["trace"]
    assert (trace["aligned"], trace["first_difference"]) == (True, None)

    edit_tensors(padded, {"lm_head.weight": lambda rows: rows * 2})
    trace = run_gate(model, mode="trace", trace__isolate=True, **sides)["trace"]
    assert [(cause["kind"], cause["op"]) for cause in trace["causes"]] == [("scale", "logits")]


def test_the_prompts_can_be_chosen(model):
    assert rank(model, rank__prompt=2)["rank"]["prompts"] == [2]
    assert rank(model, rank__probe_prompts=2, prompts__texts=PROMPTS * 2)["rank"]["prompts"] == [0, 3]


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"rank__prompt": 3}, "Give 0 to 2"),
        ({"rank__probe_prompts": 0}, "too few"),
        ({"expect": "reject"}, "rejects nothing"),
        ({"model__engine": "transformers"}, "native engine"),
    ],
)
def test_bad_input_is_refused(model, overrides, words):
    with pytest.raises(InputError, match=words):
        rank(model, **overrides)


@pytest.mark.slow
def test_a_ranking_never_reads_as_a_promotion(model, tmp_path, capsys):
    run = [f"model.path={model}", "device=cpu", "prompts.limit=1", "generation.max_new_tokens=4", "mode=rank"]
    assert main(["-m", *run, "policy=bf16,nvfp4_all", f"hydra.sweep.dir={tmp_path / 'sweep'}"]) == 0
    folder = tmp_path / "sweep/1"
    reports = [
        path for path in (tmp_path / "sweep").rglob("*") if path.suffix in (".md", ".xml", ".html", ".csv")
    ]
    for text in (capsys.readouterr().out, *(path.read_text() for path in reports)):
        assert "ranked" in text.lower()
        assert "promote" not in text.lower().replace(",ranked,promote,", "")  # the CSV's column `expect`
    assert "<skipped" in (folder / "junit.xml").read_text()
    assert "<svg" in (folder / "report.html").read_text()
    assert main(["merge", str(folder), "--output", str(tmp_path / "merged")]) == 2

    result = json.loads((folder / "result.json").read_text())
    assert result["verdict"] == "ranked"
    for forged in ({"verdict": "promote"}, {"mode": "trace"}):
        with pytest.raises(ValueError, match="ranking"):
            validate(result | forged)


@pytest.mark.slow
def test_the_parts_of_a_mixture_are_ranked(tmp_path, device):
    model = write_variant(tmp_path / "model", "gemma4_moe", hidden_size=64, old_names=False)

    def last_expert(stack):
        return torch.cat((stack[:-1], -4 * stack[-1:]))

    changes = {
        ("expert_down", 1): ("experts.down_proj", last_expert),
        ("router", 0): ("router.proj.weight", lambda weight: 1.05 * weight),
        ("expert_scales", 2): ("router.per_expert_scale", lambda scales: 1.05 * scales),
        ("layer_scale", 0): ("layer_scalar", lambda scale: 1.02 * scale),
    }
    tensors = {f"model.layers.{layer}.{name}": change for (_, layer), (name, change) in changes.items()}
    candidate = edited(model, tmp_path / "candidate", tensors)
    named = {"policy__layers": {2: {"expert_gate_up": "fp8_int4", "expert_down": "lossless12"}}}
    result = rank(model, device=str(device), policy__checkpoint=str(candidate), **named)
    assert set(places(result)) == {*changes, ("expert_gate_up", 2)}
    assert places(result)[0] == ("expert_down", 1)
