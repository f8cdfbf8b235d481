"""What is not exported, and that nothing is left behind."""

import re
import shutil
from dataclasses import replace

import pytest
import torch
from support.driving import everywhere
from support.exporting import export, overridden, refusal
from support.searches import run_search
from support.tiny import write_variant
from support.tiny_integers import gptq, write_integers
from support.tiny_quantized import edit_tensors, write_quantized

from gates.common.errors import InputError
from gates.engines.judged import JudgedWeights
from gates.export import folder, tensors
from gates.settings.policy import RoleFormats
from gates.settings.server import ServerSettings
from gates.settings.side import SideSettings

ROW_FP8 = everywhere("row_fp8", "bf16")


def down(format, **fields):
    return SideSettings(weights=RoleFormats(down=format), **fields)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("policy", "nearest"),
    [
        (down("lossless12"), "policy.weights.down=bf16"),
        (down("fp8_int4"), "policy.weights.down=int4"),
        (SideSettings(layers={1: {"qkv": "block_fp8"}}), "policy.layers.1.qkv=row_fp8"),
        (down("tile_fp8"), "policy.weights.down=row_fp8"),  # of 192 columns
        (
            SideSettings(weights=RoleFormats(gate_up="tile_fp8")),
            "policy.weights.gate_up=row_fp8",
        ),  # of 192 rows
        (SideSettings(head="certified_fp8"), "policy.head=bf16"),
        (SideSettings(head="row_fp8"), "policy.head=int8"),
        (down("row_fp8", prefill="bf16"), "policy.prefill=same"),
        (down("nvfp4", activations="nvfp4"), "policy.activations=bf16"),
        (down("row_fp8", activations="int8_token"), "policy.activations=bf16"),
    ],
)
def test_what_vllm_cannot_load_is_refused_with_a_policy_that_it_can(model, tmp_path, policy, nearest):
    assert refusal(model, tmp_path / "out", policy).endswith(f"adds: {nearest}")
    assert "export" in export(model, tmp_path / "out", overridden(policy, nearest))


def test_columns_that_fill_no_group_stay_bf16(tmp_path):
    model = write_variant(tmp_path / "odd", "llama_odd_sizes")
    assert re.search("32 columns.* has 203.*down=bf16$", refusal(model, tmp_path / "out", down("int4")))


def test_unequal_schemes_in_a_fused_matrix_are_refused(model, tmp_path):
    skip = ["model.layers.1.self_attn.k_proj"]
    source = write_quantized(model, tmp_path / "source", "hf_fp8_1x128", skip)
    policy = everywhere("int8", checkpoint=str(source), layers={1: {"qkv": "bf16"}})
    message = refusal(model, tmp_path / "out", policy)
    assert re.search("bf16 and block_fp8 .qkv of layer 1.*adds: policy.layers.1.qkv=", message)
    assert "export" in export(model, tmp_path / "out", overridden(policy, message.rpartition(" ")[2]))


def test_unequal_global_scales_are_refused_even_where_the_gate_allows_them(model, tmp_path):
    source = write_quantized(model, tmp_path / "source", "ct_nvfp4")
    edit_tensors(source, {"model.layers.0.mlp.up_proj.weight_global_scale": lambda scale: scale * 2})
    policy = SideSettings(checkpoint=str(source))
    assert "unequal global scales" in refusal(model, tmp_path / "out", policy, gate__allow=["fused_scales"])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"mode": "trace"}, "promotes no policy"),
        ({"export__path": ""}, "is empty"),
        ({"model__engine": "transformers"}, "model.engine=gates"),
        ({"policy__server": ServerSettings(url="http://127.0.0.1:1")}, "server's weights"),
        ({"mode": "search", "search__formats": ["block_fp8"]}, "none of search.formats"),
        ({"mode": "search", "baseline": down("lossless12")}, "starts from the baseline"),
    ],
)
def test_a_run_that_has_nothing_to_export_is_refused(model, tmp_path, overrides, message):
    assert message in refusal(
        model, tmp_path / "out", SideSettings(), prompts__texts=list("abcd"), **overrides
    )


def test_nothing_is_overwritten(model, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "file").write_text("mine")
    (tmp_path / "link").symlink_to(tmp_path / "nowhere")
    for name in ("empty", "file", "link"):
        assert "never overwrites" in refusal(model, tmp_path / name, ROW_FP8)
    assert "no writable folder" in refusal(model, tmp_path / "file" / "out", ROW_FP8)


def test_a_folder_that_appears_meanwhile_is_left_alone(tmp_path):
    with pytest.raises(InputError, match="never overwrites"), folder.drafted(tmp_path / "out"):
        (tmp_path / "out").mkdir()
    assert list(tmp_path.rglob("*")) == [tmp_path / "out"]


@pytest.mark.slow
def test_the_next_export_removes_a_killed_ones_draft_and_nothing_else(model, tmp_path):
    def left_by_a_kill(name):
        with folder.drafted(tmp_path / name) as draft:
            (draft / "0.part").write_text("weights")
            return shutil.copytree(draft.parent, tmp_path / f".export-{name * 32}.part")

    killed, added_to = left_by_a_kill("a"), left_by_a_kill("b")
    (added_to / "notes.txt").write_text("mine")
    (lookalike := tmp_path / f".export-{'c' * 32}.part").mkdir()
    with folder.drafted(tmp_path / "running") as running:
        export(model, tmp_path / "out", ROW_FP8)
        assert [each.exists() for each in (killed, added_to, lookalike, running)] == [False, True, True, True]


@pytest.mark.slow
def test_dense_mxfp4_is_exported_only_once_it_is_allowed(model, tmp_path):
    assert "gate.allow=[mxfp4_inputs]" in refusal(model, tmp_path / "out", down("mxfp4"))
    result = export(model, tmp_path / "out", down("mxfp4"), gate__allow=["mxfp4_inputs"])
    assert any(each.startswith("Allowed as mxfp4_inputs") for each in result["warnings"])


def test_a_rejection_writes_nothing(model, tmp_path):
    result = export(model, tmp_path / "new" / "out", ROW_FP8, gate__quality__max_mean_kl=1e-12)
    assert result["verdict"] == "reject"
    assert "export" not in result
    assert not list(tmp_path.iterdir())


def test_a_search_that_finds_nothing_writes_nothing(model, tmp_path):
    result = run_search(model, tmp_path, export__path=str(tmp_path / "out"), gate__quality__max_mean_kl=1e-12)
    assert result["verdict"] == "reject"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("suffix", "named"),
    [
        ("1.mlp.up_proj.weight_scale", "1.mlp.up_proj"),
        ("embed_tokens.weight", "embed_tokens"),
        ("k_proj.bias", "k_proj.bias"),
        ("v_scale", "cache of layer 0"),
    ],
)
def test_a_tensor_that_is_written_wrong_discards_the_export(model, tmp_path, monkeypatch, suffix, named):
    right = tensors.Tensors.__iter__
    monkeypatch.setattr(
        tensors.Tensors,
        "__iter__",
        lambda self: ((name, each * 2 if name.endswith(suffix) else each) for name, each in right(self)),
    )
    with pytest.raises(RuntimeError, match=f"differs from what was judged in .*{named}"):
        export(model, tmp_path / "out", replace(ROW_FP8, kv_cache="fp8"))
    assert not list(tmp_path.iterdir())


def test_the_export_is_compared_with_what_ran_and_not_with_itself(model, tmp_path, monkeypatch):
    right = JudgedWeights.parts

    def rounded_otherwise(self, role, layer, format):
        parts = right(self, role, layer, format)
        return [part.rescaled(1.0) for part in parts] if role == "down" else parts

    monkeypatch.setattr(JudgedWeights, "parts", rounded_otherwise)
    with pytest.raises(RuntimeError, match="down_proj"):
        export(model, tmp_path / "out", ROW_FP8)


def test_a_full_disk_leaves_nothing(model, tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(folder, "save_file", full)
    with pytest.raises(OSError, match="No space"):
        export(model, tmp_path / "out", ROW_FP8)
    assert not list(tmp_path.iterdir())


def test_reordered_groups_are_refused(model, tmp_path):
    write_integers(model, tmp_path / "source", gptq(group_size=32, desc_act=True))
    policy = SideSettings(checkpoint=str(tmp_path / "source"))
    assert "no kernel for int4_g32_reordered" in refusal(model, tmp_path / "out", policy)


def test_a_quantized_embedding_is_refused(tied, tmp_path):
    """Its tied head would run from the codes, and the export would hold their values in bf16."""
    source = write_quantized(tied, tmp_path / "source", "hf_fp8")
    table = "model.embed_tokens.weight"
    edit_tensors(
        source, {table: lambda each: each.to(torch.float8_e4m3fn), f"{table}_scale_inv": torch.ones(3, 2)}
    )
    assert "embedding is bf16" in refusal(
        tied, tmp_path / "out", everywhere("int8", "bf16", checkpoint=str(source))
    )
