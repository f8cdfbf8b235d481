"""The transformers engine, against transformers' own forward pass with weights quantized here."""

import functools
import json

import pytest
import torch
from support.driving import everywhere, open_engine, random_tokens, relative_error
from support.planted import plant, run_gate
from support.tiny import edit_json, load_reference, write_checkpoint, write_variant
from support.tiny_quantized import edit_tensors, write_quantized

from gates.checkpoint import open_checkpoint
from gates.common.errors import InputError
from gates.engines.transformers import cache as kv
from gates.engines.transformers.backend import TransformersBackend
from gates.engines.transformers.engine import TransformersEngine
from gates.engines.transformers.model import CheckpointModel, as_transformers, open_transformers
from gates.formats.nvfp4 import Nvfp4
from gates.settings.model import ModelSettings
from gates.settings.policy import Policy, RoleFormats

CPU = torch.device("cpu")
SMALL = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "pad_token_id": 0}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 4},
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 16, "sliding_window": 4},  # Its experts are transposed.
    "gpt2": {},
    "phi3": {},
    "bloom": {},  # It takes no positions, so that it runs without a cache.
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba": {},
}
# The ends of the names of all weights that have a role, and whether they are stored as [in, out].
QUANTIZED = {
    "mixtral": (("q_proj.weight", "k_proj.weight", "v_proj.weight", "o_proj.weight", "_proj"), False),
    "gpt_oss": (("gate_up_proj", "down_proj"), True),
    "gpt2": (("c_attn.weight", "c_proj.weight", "c_fc.weight"), True),
    "phi3": (("_proj.weight",), False),
}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(
        lambda family: write_checkpoint(tmp_path_factory.mktemp(family), family, **SMALL | FAMILIES[family])
    )


def opened(folder):
    return open_transformers(ModelSettings(path=str(folder)))


def engine_of(folder, policy=None, device=CPU):
    return TransformersEngine(opened(folder), policy or Policy(), device)


def prefill_logits(engine, tokens):
    return engine.open([len(tokens)]).prefill(0, tokens, 0).logits


@torch.no_grad()
def expected_logits(reference, tokens):
    return reference(torch.tensor([tokens])).logits[:, -1]


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_rows_of_a_changing_batch_match_whole_sequences(folder_of, family, device):
    engine, reference = engine_of(folder_of(family), device=device), load_reference(folder_of(family))
    sequences = [random_tokens(length, seed=length) for length in (3, 11, 1)]
    session = engine.open([20] * 3)
    for slot, tokens in enumerate(sequences):
        assert (
            relative_error(session.prefill(slot, tokens, 6).logits, expected_logits(reference, tokens)) < 1e-3
        )
    for step, slots in enumerate(([0, 1, 2], [0, 1, 2], [2, 0], [1], [1, 0], [1, 0])):
        if step == 5:
            sequences[1] = [7, 8]
            session.prefill(1, sequences[1], 1)
        tokens = random_tokens(len(slots), seed=step)
        logits, chosen = session.decode(slots, torch.tensor(tokens, device=device))
        for slot, token in zip(slots, tokens, strict=True):
            sequences[slot].append(token)
        expected = torch.cat([expected_logits(reference, sequences[slot]) for slot in slots])
        assert relative_error(logits, expected) < 1e-3
        assert chosen.tolist() == expected.argmax(1).tolist()
    assert {(each.phase, each.calls) for each in engine.placements} == {("prefill", 4), ("decode", 6)}


@pytest.mark.parametrize("family", QUANTIZED)
def test_blocks_run_along_each_matrixs_input(folder_of, family):
    (names, transposed), reference = QUANTIZED[family], load_reference(folder_of(family))
    tokens = random_tokens(12)
    plain = expected_logits(reference, tokens)
    for name, parameter in reference.named_parameters():
        if name.endswith(names):
            for matrix in parameter.data.view(-1, *parameter.shape[-2:]):
                matrix = matrix.T if transposed else matrix
                matrix.copy_(Nvfp4.quantize(matrix.contiguous()).dequantize())
    policy = everywhere("nvfp4", head="bf16")
    if family == "gpt_oss":
        policy = Policy(weights=RoleFormats(gate_up="nvfp4", down="nvfp4"))
    logits = prefill_logits(engine_of(folder_of(family), policy), tokens)
    assert relative_error(logits, expected_logits(reference, tokens)) < 1e-5
    assert relative_error(logits, plain) > 0.01


@pytest.mark.parametrize("head", ["nvfp4", "w8a8_fp8", "refined_fp8"])
def test_a_head_is_the_native_engines_and_leaves_a_tied_embedding_alone(folder_of, head):
    model, tokens, seen = opened(folder_of("llama")), random_tokens(9), {}

    def keep(op, layer, output):
        seen[op] = output.bfloat16().to(output.dtype) if op == "final_norm" else output
        return seen[op]

    baseline, engine = (TransformersEngine(model, policy, CPU) for policy in (Policy(), Policy(head=head)))
    before = prefill_logits(baseline, tokens)
    logits = engine.open([9]).prefill(0, tokens, 0, keep).logits
    native = open_engine(folder_of("llama"), "cpu", Policy(head=head)).decoder.head(
        seen["final_norm"].bfloat16()
    )

    assert relative_error(logits, native) < 1e-5 < 1e-2 < relative_error(logits, before)
    assert torch.equal(
        seen["embedding"], load_reference(folder_of("llama")).model.embed_tokens.weight[tokens]
    )
    assert torch.equal(prefill_logits(baseline, tokens), before)
    assert engine.bytes_held == pytest.approx(
        TransformersBackend().footprint(model, [Policy(head=head)], CPU, []).weight_bytes, rel=0.05
    )


def test_bf16_prefill_quantizes_only_decode(folder_of):
    logits = []
    for policy in (Policy(), everywhere("nvfp4", prefill="bf16")):
        session = engine_of(folder_of("llama"), policy).open([10])
        logits.append(
            (session.prefill(0, [5, 6, 7], 1).logits, session.decode([0], torch.tensor([8])).logits)
        )
    assert torch.equal(logits[0][0], logits[1][0])
    assert relative_error(logits[1][1], logits[0][1]) > 0.01


def test_fp32_weights_are_rounded_to_bf16(tmp_path):
    wide, narrow = (
        write_checkpoint(tmp_path / str(index), dtype=dtype, **SMALL)
        for index, dtype in enumerate((torch.float32, torch.bfloat16))
    )
    loaded = [
        engine_of(folder).decoder.module.model.layers[1].mlp.up_proj.weight for folder in (wide, narrow)
    ]
    assert torch.equal(*loaded)


@pytest.mark.parametrize(
    "variant", ["llama_biases", "llama_llama3_rope", "llama_tied", "qwen2_window_on", "qwen3"]
)
def test_a_checkpoint_is_rebuilt_in_transformers(tmp_path, variant):
    folder, tokens = write_variant(tmp_path, variant, **SMALL), random_tokens(20)
    engine = TransformersEngine(
        CheckpointModel(open_checkpoint(ModelSettings(path=str(folder)))), Policy(), CPU
    )
    assert (
        relative_error(prefill_logits(engine, tokens), expected_logits(load_reference(folder), tokens)) < 1e-4
    )


def test_a_quantized_checkpoint_keeps_its_values_and_says_so(folder_of, tmp_path):
    folder, tokens = write_quantized(folder_of("mistral"), tmp_path / "copy", "ct_nvfp4"), random_tokens(9)
    engine = TransformersEngine(
        as_transformers(open_checkpoint(ModelSettings(path=str(folder)))), Policy(), CPU
    )
    assert {each.format for each in engine.placements if each.role == "down"} == {"nvfp4"}
    assert (
        relative_error(prefill_logits(engine, tokens), prefill_logits(open_engine(folder, "cpu"), tokens))
        < 0.02
    )


@pytest.mark.slow
def test_a_mixture_of_experts_is_gated_with_its_experts_quantized(folder_of, device):
    def gate(format):
        formats = {"policy__weights__gate_up": format, "policy__weights__down": format}
        return run_gate(
            folder_of("mixtral"),
            device=str(device),
            model__engine="transformers",
            gate__name="quality",
            gate__throughput__enabled=format == "nvfp4",
            **formats,
        )

    fine, coarse = gate("fp8_int4"), gate("nvfp4")
    assert (fine["verdict"], coarse["verdict"]) == ("promote", "reject")
    assert 0 < fine["gates"]["quality"]["mean_kl"] < coarse["gates"]["quality"]["mean_kl"] / 10
    assert coarse["candidate"]["dequantized"]
    assert coarse["gates"]["throughput"]["speedup"] is None
    formats = {each["role"]: each["format"] for each in fine["candidate"]["placements"]}
    assert [formats[role] for role in ("expert_gate_up", "expert_down", "router")] == [
        "fp8_int4",
        "fp8_int4",
        "bf16",
    ]


def test_the_batch_gate_sees_a_wrongly_joined_cache(folder_of, monkeypatch):
    assert run_gate(folder_of("gpt2"), model__engine="transformers")["verdict"] == "promote"
    join = kv.join
    monkeypatch.setattr(kv, "join", lambda caches, lengths: join(caches[::-1], lengths))
    result = run_gate(folder_of("gpt2"), model__engine="transformers")
    assert (result["verdict"], result["gates"]["batch"]["passed"]) == ("reject", False)


def test_a_role_that_never_runs_is_no_promotion(folder_of, monkeypatch):
    def skip_the_mlp(engine):
        for layer in engine.decoder.module.model.layers:
            layer.mlp.forward = torch.zeros_like

    plant(monkeypatch, skip_the_mlp, "baseline", "candidate")
    with pytest.raises(InputError, match="never ran"):
        run_gate(folder_of("llama"), model__engine="transformers", policy__weights__down="nvfp4")


@pytest.mark.parametrize(
    ("family", "policy", "words"),
    [
        ("llama", Policy(head="certified_fp8"), "certified_fp8"),
        ("llama", Policy(kernels="vendor"), "would change nothing"),
        ("bloom", everywhere("row_fp8", prefill="bf16"), "needs a KV cache"),
    ],
)
def test_a_policy_that_cannot_apply_is_refused(folder_of, family, policy, words):
    with pytest.raises(InputError, match=words):
        engine_of(folder_of(family), policy)


@pytest.mark.parametrize(
    ("family", "setting", "words"),
    [
        ("mamba", {"policy__weights__down": "row_fp8"}, "role down"),
        ("lfm2", {"policy__layers": {0: {"qkv": "row_fp8"}}}, "role qkv in layer 0"),
    ],
)
def test_a_role_that_the_model_lacks_is_refused(folder_of, family, setting, words):
    with pytest.raises(InputError, match=words):
        run_gate(folder_of(family), model__engine="transformers", **setting)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (None, "lacks the tensor model.layers.1.mlp.up_proj"),
        (lambda weight: weight[1:], r"up_proj.*\[79, 48\]"),
        (lambda weight: weight * torch.nan, "up_proj.*NaN"),
    ],
)
def test_a_bad_tensor_is_refused_by_name(tmp_path, change, words):
    edit_tensors(write_checkpoint(tmp_path, **SMALL), {"model.layers.1.mlp.up_proj.weight": change})
    with pytest.raises(InputError, match=words):
        engine_of(tmp_path)


def test_a_checkpoints_code_and_pickles_are_never_used(tmp_path):
    folder, config = write_checkpoint(tmp_path, **SMALL), tmp_path / "config.json"
    (folder / "own.py").write_text("raise SystemExit('the checkpoint ran its code')")
    edit_json(config, auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    assert type(engine_of(folder).decoder.module).__module__.startswith("transformers.models.llama")

    keys = json.loads(config.read_text())
    for change, words in [
        ({"model_type": "own"}, "own code is never run"),
        ({"model_type": "gpt2", "quantization_config": {"quant_method": "gptq"}}, "quant_method=gptq"),
        ({"transformers_weights": "adapter_model.bin"}, "transformers_weights"),
    ]:
        config.write_text(json.dumps(keys | change))
        with pytest.raises(InputError, match=words):
            opened(folder)

    config.write_text(json.dumps(keys))
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="never loaded"):
        opened(folder)
