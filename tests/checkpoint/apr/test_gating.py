"""APR files through the whole gate."""

import pytest
from support.apr_writer import write_apr
from support.planted import run_gate, settings_for
from support.tiny import CHAT_TEMPLATE, edit_json, make_tokenizer, open_path, write_checkpoint, write_variant

from gates.common.errors import InputError
from gates.engines.server.model import BareModel
from gates.modes.gate.checks.artifact import file_differences
from gates.sides.job import open_job

LOST = ["unknown_tokenizer", "runtime_template", "rope_type"]
"""What an import from safetensors leaves open."""


def differences(folder, path):
    found = file_differences(open_job(settings_for(folder, policy__checkpoint=str(path)), folder.parent))
    return [f"{each['name']}: {each['summary']}" for each in found]


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["gates", "transformers"])
@pytest.mark.parametrize(("kind", "verdict"), [("BF16", "promote"), ("Q4", "reject")])
def test_a_file_is_gated_against_its_original(kind, verdict, engine, copy, tmp_path):
    path = write_apr(copy, tmp_path / "a.apr", kind, via_gguf=True)
    result = run_gate(copy, policy__checkpoint=str(path), gate__name="quality", model__engine=engine)
    assert (result["verdict"], result["gates"]["artifact"]["differences"]) == (verdict, [])


def test_a_complete_tokenizer_makes_it_a_model(original, tmp_path):
    path = write_apr(original, tmp_path / "a.apr", "Q8", via_gguf=True)
    result = run_gate(tmp_path, model__path=str(path), prompts__chat=True)
    assert result["verdict"] == "promote"
    assert "APR stores no scaling" in " ".join(result["notes"])
    text = "the cat<|end|> sat on 12 mats"
    for model in (open_path(path), BareModel("a", path)):
        assert model.tokenizer()(text).input_ids == make_tokenizer()(text).input_ids
        assert (model.vocab_size, model.layer_count, model.end_tokens) == (301, 3, {2})


def test_an_import_from_safetensors_is_only_a_candidate_and_needs_allowing(copy, tmp_path):
    path = write_apr(copy, tmp_path / "a.apr")
    with pytest.raises(
        InputError, match=r"lacks tokenizer.token_type, tokenizer.pre_type.*policy.checkpoint"
    ):
        run_gate(tmp_path, model__path=str(path))
    assert run_gate(copy, policy__checkpoint=str(path))["verdict"] == "reject"
    result = run_gate(copy, policy__checkpoint=str(path), gate__allow=LOST)
    assert result["verdict"] == "promote"
    assert [each["name"] for each in result["gates"]["artifact"]["differences"]] == LOST
    for warning, part in zip(result["warnings"], ["ids", "no chat template", "rope_type=0"], strict=True):
        assert part in warning


@pytest.mark.slow
@pytest.mark.parametrize(
    ("metadata", "name"),
    [
        ({"chat_template": None}, "chat_template"),
        ({"chat_template": CHAT_TEMPLATE + "!", "tokenizer.pre_type": None}, "chat_template"),
        ({"tokenizer.add_bos_token": False}, "start_token"),
        ({"tokenizer.merges": ["h e"]}, "tokenizer"),
        ({"tokenizer.eos_token_id": 0}, "lost_end_token"),
        ({"tokenizer.eos_token_id": None}, "unlisted_end_token"),
        ({"max_position_embeddings": 2048}, "context"),
        ({"rope_type": 2}, "rope_type"),
    ],
)
def test_a_fault_in_its_own_files_is_named(metadata, name, original, tmp_path):
    path = write_apr(original, tmp_path / "a.apr", metadata=metadata, via_gguf=True)
    assert any(each.startswith(f"{name}:") for each in differences(original, path))


@pytest.mark.parametrize(("end", "start"), [(2, "unlisted_end_token: "), (0, "lost_end_token: ")])
def test_of_several_end_tokens_it_must_keep_the_one_that_closes_a_turn(end, start, copy, tmp_path):
    edit_json(copy / "generation_config.json", eos_token_id=[0, 2])
    path = write_apr(copy, tmp_path / "a.apr", metadata={"tokenizer.eos_token_id": end}, via_gguf=True)
    (found,) = differences(copy, path)
    assert found.startswith(start)


@pytest.mark.parametrize(
    ("variant", "message"),
    [("llama_llama3_rope", "rope scaling"), ("llama_linear_rope", "rope scaling"), ("mistral", "window")],
)
def test_a_lost_scaling_or_window_stops_the_run(variant, message, tmp_path):
    path = write_apr(write_variant(tmp_path, variant), tmp_path / "a.apr")
    with pytest.raises(InputError, match=message):
        run_gate(tmp_path, policy__checkpoint=str(path))


def test_a_lost_theta_stops_the_run(tmp_path):
    write_checkpoint(tmp_path, rope_parameters={"rope_type": "default", "rope_theta": 1e5})
    require = {"policy__checkpoint": str(tmp_path / "a.apr"), "gate__allow": LOST}
    write_apr(tmp_path, tmp_path / "a.apr")
    assert run_gate(tmp_path, **require)["verdict"] == "promote"
    write_apr(tmp_path, tmp_path / "a.apr", metadata={"rope_theta": 10000.0})
    with pytest.raises(InputError, match="rope_theta"):
        run_gate(tmp_path, **require)


def test_a_scaling_kept_from_gguf_is_applied_and_named(tmp_path):
    folder = write_variant(tmp_path / "source", "llama_llama3_rope")
    (found,) = differences(folder, write_apr(folder, tmp_path / "a.apr", via_gguf=True))
    assert found.startswith("rope_scaling: ")
    assert "rope_freqs.weight" in found
