"""What the transformers engine holds, and that holding less changes no result."""

import functools
import gc
import weakref
from collections import Counter

import pytest
import torch
from support.driving import everywhere, random_tokens
from support.gguf_writer import write_gguf
from support.planted import run_gate
from support.tiny import load_reference, write_checkpoint
from support.tiny_integers import gptq, write_integers
from support.tiny_quantized import LAYOUTS, write_quantized
from torch.utils._python_dispatch import TorchDispatchMode

from gates.checkpoint.gguf.base import GgmlCheckpoint
from gates.checkpoint.safetensors.matrices import MatrixReader
from gates.common.errors import InputError
from gates.engines.transformers import attention, phase
from gates.engines.transformers.backend import TransformersBackend
from gates.engines.transformers.engine import TransformersEngine
from gates.engines.transformers.spread import Spread, share_out
from gates.settings.model import ModelSettings
from gates.settings.policy import Policy
from gates.sides import loading

CPU = torch.device("cpu")
# To torch these are the host too, and to the engine they are two other devices.
FIRST, SECOND = torch.device("cpu", 0), torch.device("cpu", 1)
SMALL = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "pad_token_id": 0}
MODELS = {
    "llama": SMALL | {"tie_word_embeddings": True},
    "gpt2": SMALL,
    "bloom": SMALL,
    "gemma2": SMALL | {"head_dim": 8, "sliding_window": 20, "attn_logit_softcapping": 1.0},
    "gpt_oss": SMALL | {"num_local_experts": 4, "head_dim": 8, "sliding_window": 20},
    "llama4_text": SMALL | {"num_local_experts": 4, "head_dim": 8, "intermediate_size_mlp": 64},
    "qwen3_moe": {
        "hidden_size": 128,
        "head_dim": 16,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 256,
    },
}


class Memory(TorchDispatchMode):
    """The bytes of the tensors that torch has made and that are still alive, and their peak."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = Counter(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if type(result) is torch.Tensor and not result.is_meta:
            storage = result.untyped_storage()
            if id(storage) not in self.alive:
                self.alive[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.alive.pop, id(storage))
                self.peak = max(self.peak, self.alive.total())
        return result


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda name: write_checkpoint(tmp_path_factory.mktemp(name), name, **MODELS[name]))


def opened(folder):
    return TransformersBackend.open(ModelSettings(path=str(folder)))


def logits_of(engine, length=12, tap=None):
    """After a prompt, and after one more token."""
    session = engine.open([length + 1])
    first = session.prefill(0, random_tokens(length), 1, tap).logits
    return torch.cat((first, session.decode([0], torch.tensor([7], device=engine.device), tap).logits))


@torch.no_grad()
@pytest.mark.parametrize("name", ["llama", "gpt2", "gpt_oss", "llama4_text", "qwen3_moe"])
def test_the_bits_are_those_of_a_model_in_fp32(folder_of, name):
    reference = load_reference(folder_of(name))
    reference.set_experts_implementation("eager")
    expected = reference(torch.tensor([random_tokens(12)]), logits_to_keep=1).logits[0]
    assert torch.equal(logits_of(TransformersEngine(opened(folder_of(name)), Policy(), CPU))[:1], expected)


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "format"), [(None, "bf16"), ("modelopt_w4a16", "bf16"), (None, "nvfp4")])
def test_weights_take_their_stored_size_and_one_expert_more(folder_of, tmp_path, layout, format):
    plain, policy = folder_of("qwen3_moe"), everywhere(format, head="bf16")
    packed = write_quantized(plain, tmp_path, "modelopt_w4a16")
    stored = ((plain if (layout, format) == (None, "bf16") else packed) / "model.safetensors").stat().st_size
    backend, model = TransformersBackend(), opened(packed if layout else plain)
    with Memory() as memory:
        engine = backend.build(model, policy, CPU)
        logits_of(engine, 3)
    gc.collect()
    footprint = backend.footprint(model, [policy], CPU, [4])
    assert 0.95 * stored < memory.alive.total() < 1.2 * stored
    assert engine.bytes_held == pytest.approx(memory.alive.total(), rel=0.01)
    assert footprint.weight_bytes == pytest.approx(memory.alive.total(), rel=0.01)
    stack = 8 * 512 * 128 * 4
    assert memory.peak < sum(footprint) * 1.05 < stored + stack


@pytest.mark.parametrize("kind", ["Q5_1", "reordered", "hf_fp8_32x16"])
def test_codes_that_no_kernel_reads_are_held_as_codes_too(tmp_path, monkeypatch, kind, device):
    family = "olmo" if kind in LAYOUTS else "llama"
    plain = write_checkpoint(tmp_path / "plain", family, intermediate_size=256, num_hidden_layers=1)
    if kind == "Q5_1":
        path = file = write_gguf(plain, tmp_path / "model.gguf", kind)
    else:
        path, file = tmp_path / "copy", tmp_path / "copy/model.safetensors"
        write, how = (
            (write_quantized, kind)
            if kind in LAYOUTS
            else (write_integers, gptq(group_size=32, desc_act=True))
        )
        write(plain, path, how)
    policy, backend = Policy(activations="bf16"), TransformersBackend()
    engine = backend.build(model := opened(path), policy, device)
    assert engine.bytes_held < 1.05 * file.stat().st_size
    assert backend.footprint(model, [policy], device, []).weight_bytes == pytest.approx(
        engine.bytes_held, rel=0.01
    )
    read = MatrixReader.read
    monkeypatch.setattr(
        MatrixReader, "read", lambda self, module, device, encoded: read(self, module, device)
    )
    monkeypatch.setattr(GgmlCheckpoint, "encoded", GgmlCheckpoint.matrix)
    widened = TransformersEngine(opened(path), policy, device)
    assert widened.bytes_held > 1.3 * engine.bytes_held
    assert torch.equal(logits_of(engine), logits_of(widened))


def test_two_sides_share_what_neither_changes(folder_of):
    backend, model = TransformersBackend(), opened(folder_of("qwen3_moe"))
    policies = Policy(), Policy(layers={1: {"expert_down": "row_fp8"}})
    with Memory() as memory:
        baseline, candidate = (backend.build(model, policy, CPU) for policy in policies)
    gc.collect()
    both = baseline.bytes_held + 8 * 128 * (256 + 4)
    assert memory.alive.total() == pytest.approx(both, rel=0.01)
    assert backend.footprint(model, policies, CPU, []).weight_bytes == pytest.approx(both, rel=0.01)
    ours, theirs = baseline.experts()[1], candidate.experts()[1]
    assert [ours[name] == theirs[name] for name in ("mlp.experts.gate_up_proj", "mlp.experts.down_proj")] == [
        True,
        False,
    ]


def test_a_weight_that_a_family_changes_in_place_is_changed_on_that_side_alone(tmp_path):
    folder = write_checkpoint(tmp_path, "rwkv", **SMALL, attention_hidden_size=48, rescale_every=1)
    model, expected = opened(folder), load_reference(folder)(torch.tensor([random_tokens(12)])).logits[0, -1]
    for engine in [TransformersEngine(model, Policy(), CPU) for _ in range(2)]:
        torch.testing.assert_close(logits_of(engine)[0], expected)


def set_block(monkeypatch, queries):
    for module in (attention, phase):
        monkeypatch.setattr(module, "BLOCK", queries)


@pytest.mark.parametrize("kv_cache", ["bf16", "fp8"])
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss"])
def test_blocks_of_queries_attend_as_the_whole_prompt(folder_of, monkeypatch, name, kv_cache, device):
    engine = TransformersEngine(opened(folder_of(name)), Policy(kv_cache=kv_cache), device)
    seen = {}

    def same_inputs(op, layer, output):
        """So that a last bit flips no code of the next layer's cache."""
        expected = seen.setdefault((op, layer, len(output)), output)
        errors.append(((output - expected).norm() / expected.norm()).item())
        return expected

    for queries in (50, 16):
        errors = []
        set_block(monkeypatch, queries)
        session = engine.open([50])
        session.prefill(0, random_tokens(50), 0, same_inputs)
    assert max(errors) < (1e-5 if kv_cache == "bf16" else 2e-3)


@pytest.mark.parametrize(("name", "linear"), [("gemma2", True), ("bloom", False)])
def test_a_prompts_memory_is_linear_or_the_report_says_so(folder_of, monkeypatch, name, linear):
    engine, peaks = TransformersEngine(opened(folder_of(name)), Policy(), CPU), []
    set_block(monkeypatch, 32)
    for length in (256, 1024):
        with Memory() as memory:
            engine.open([length]).prefill(0, random_tokens(length), 0)
        peaks.append(memory.peak)
    assert (peaks[1] < 4.1 * peaks[0]) == linear
    assert any("square" in note for note in engine.describe().notes) != linear


def test_layers_fill_one_device_after_another():
    sizes = Counter({None: 10, **dict.fromkeys(range(6), 20)})
    rooms = Counter({FIRST: 55, SECOND: 45, CPU: 100})
    spread = share_out(sizes, FIRST, rooms)
    # The run's device keeps room for one layer that is offloaded.
    assert [spread.home(layer) for layer in sizes] == [FIRST] * 2 + [SECOND] * 2 + [CPU] * 3
    assert [spread.runs_on(layer) for layer in sizes] == [FIRST] * 2 + [SECOND] * 2 + [FIRST] * 3
    assert rooms == {FIRST: 25, SECOND: 5, CPU: 40}
    with pytest.raises(MemoryError, match="smaller model"):
        share_out(sizes, FIRST, rooms)


def verdict_of(folder, **settings):
    result = run_gate(
        folder,
        model__engine="transformers",
        gate__name="quality",
        policy__weights__down="fp8_int4",
        prompts__texts=["Hi", "A river"],
        generation__max_new_tokens=3,
        **settings,
    )
    held_on = {each["held_on"] for side in ("baseline", "candidate") for each in result[side]["placements"]}
    said = any("weights are spread" in note for note in result["notes"])
    return (result["verdict"], result["gates"]["quality"], result["prompts"]), held_on, said


@pytest.mark.slow
def test_a_model_that_overfills_its_device_is_spread_with_the_same_verdict(folder_of, monkeypatch):
    alone = verdict_of(folder_of("gpt_oss"))
    assert alone[1:] == ({None}, False)
    monkeypatch.setattr("gates.sides.job.resolve_device", lambda name: FIRST)
    monkeypatch.setattr(loading, "visible_gpus", lambda: [FIRST, SECOND])
    spread = verdict_of(folder_of("gpt_oss"), model__max_memory_gib=200_000 / 2**30)
    assert spread == (alone[0], {"cpu:0", "cpu:1", "cpu"}, True)
    monkeypatch.setattr(
        loading, "free_bytes", lambda device: {FIRST: 400_000, SECOND: 0, CPU: 1 << 30}[device]
    )
    assert verdict_of(folder_of("gpt_oss")) == (alone[0], {"cpu:0", "cpu"}, True)


@pytest.mark.parametrize(
    ("engine", "words"), [("gates", "only in model.engine"), ("transformers", "no side runs")]
)
def test_a_limit_that_would_change_nothing_is_refused(folder_of, engine, words):
    with pytest.raises(InputError, match=words):
        run_gate(folder_of("llama"), model__engine=engine, model__max_memory_gib=1)


@pytest.mark.gpu
def test_a_gpu_and_the_host_give_the_verdict_of_the_gpu_alone(folder_of, monkeypatch):
    monkeypatch.setattr(loading, "visible_gpus", list)
    folder, size = folder_of("qwen3_moe"), (folder_of("qwen3_moe") / "model.safetensors").stat().st_size
    alone = verdict_of(folder, device="cuda")
    assert verdict_of(folder, device="cuda", model__max_memory_gib=size / 2**30) == (
        alone[0],
        {"cuda:0", "cpu"},
        True,
    )


@pytest.mark.gpu
def test_offloaded_weights_take_no_room_on_the_gpu(folder_of):
    model, gpu = opened(folder_of("qwen3_moe")), torch.device("cuda", 0)
    policy = everywhere("nvfp4", head="refined_fp8", activations="fp8_token")
    expected = logits_of(TransformersEngine(model, policy, gpu))
    gc.collect()
    before = torch.cuda.memory_allocated(gpu)
    engine = TransformersEngine(model, policy, gpu, Spread(gpu, dict.fromkeys((None, 0, 1, 2), CPU)))
    assert torch.cuda.memory_allocated(gpu) - before < engine.bytes_held / 10
    assert torch.equal(logits_of(engine), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gemma2", "gpt_oss"])
def test_a_layer_runs_on_another_device(folder_of, monkeypatch, name):
    """The processor stands in for a second GPU."""
    model, gpu = opened(folder_of(name)), torch.device("cuda", 0)
    expected = logits_of(TransformersEngine(model, Policy(), gpu), 40)
    set_block(monkeypatch, 16)
    engine = TransformersEngine(model, Policy(), gpu, Spread(gpu, {1: SECOND}))
    devices = set()
    logits = logits_of(engine, 40, lambda op, layer, output: devices.add(output.device) or output)
    assert devices == {gpu}
    torch.testing.assert_close(logits, expected, rtol=1e-3, atol=1e-3)
