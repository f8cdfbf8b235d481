import pytest
import torch
from support import tiny
from support.driving import everywhere, forced_logits, open_store, random_tokens, same_bits
from support.tiny_quantized import edit_tensors

from gates.common.errors import InputError
from gates.engines.devices import resolve_device
from gates.engines.native.engine import NativeEngine
from gates.engines.native.memory import cache_bytes, weight_bytes
from gates.settings.policy import Policy, RoleFormats


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return tiny.write_variant(tmp_path_factory.mktemp("model"), "llama_tied")


def test_two_sides_read_each_tensor_once_and_share_what_is_unchanged(tied, device, monkeypatch):
    store, read = open_store(tied, device), []
    matrix = store.checkpoint.matrix
    monkeypatch.setattr(store.checkpoint, "matrix", lambda name, to: read.append(name) or matrix(name, to))
    baseline = NativeEngine(store, Policy())
    candidate = NativeEngine(
        store, Policy(weights=RoleFormats(gate_up="fp8_int4"), layers={1: {"gate_up": "bf16"}})
    )
    assert len(read) == len(set(read)) == 1 + 3 * 7
    pairs = list(zip(baseline.decoder.layers, candidate.decoder.layers, strict=True))
    assert all(ours.down.pieces is theirs.down.pieces for ours, theirs in pairs)
    assert [ours.gate_up.pieces is theirs.gate_up.pieces for ours, theirs in pairs] == [False, True, False]


def test_a_quantized_tied_head_leaves_the_embedding_alone_and_its_copy_is_counted(tied, device):
    store = open_store(tied, device)
    baseline, candidate = NativeEngine(store, Policy()), NativeEngine(store, Policy(head="row_fp8"))
    reference = tiny.load_reference(tied)
    assert torch.equal(
        candidate.decoder.embedding.to_bf16().cpu().float(), reference.model.embed_tokens.weight
    )
    assert baseline.bytes_held == pytest.approx(2 * reference.num_parameters(), rel=0.03)
    assert candidate.bytes_held - baseline.bytes_held == pytest.approx(301 * (192 + 4), rel=0.02)


def test_a_lossless_tied_head_is_stored_once(tied, device):
    store, tokens = open_store(tied, device), [random_tokens(20)]
    lossless = NativeEngine(store, everywhere("lossless12"))
    assert lossless.decoder.embedding is lossless.decoder.head.pieces[0]
    baseline = NativeEngine(store, Policy())
    assert lossless.bytes_held - lossless.bytes_read == baseline.bytes_held - baseline.bytes_read
    assert same_bits(forced_logits(lossless, tokens, 3), forced_logits(baseline, tokens, 3))


def test_bf16_prefill_changes_decode_alone(tied, device):
    store, tokens = open_store(tied, device), [random_tokens(20)]
    baseline, candidate = (
        NativeEngine(store, Policy()),
        NativeEngine(store, everywhere("block_fp8", prefill="bf16")),
    )
    expected, logits = forced_logits(baseline, tokens, 1)[0], forced_logits(candidate, tokens, 1)[0]
    assert same_bits(logits[0], expected[0])
    assert (logits[1] != expected[1]).all()
    assert candidate.bytes_held > baseline.bytes_held > 1.8 * candidate.bytes_read


def test_a_matrix_of_many_zeros_stays_bf16_and_says_so(tmp_path):
    sparse = {
        "model.layers.1.mlp.down_proj.weight": lambda weight: weight * (torch.arange(224) % 2).to(weight)
    }
    edit_tensors(tiny.write_checkpoint(tmp_path), sparse)
    engine = NativeEngine(open_store(tmp_path, "cpu"), everywhere("lossless12"))
    kept = [placement for placement in engine.placements if placement.format == "bf16"]
    assert {(placement.role, placement.layer) for placement in kept} == {("down", 1)}
    assert all("stays bf16" in placement.note for placement in kept)


@pytest.mark.gpu
def test_the_estimate_is_near_what_a_gpu_holds(tmp_path):
    store = open_store(tiny.write_checkpoint(tmp_path, hidden_size=768, intermediate_size=1024), "cuda:0")
    policies = [Policy(), everywhere("fp8_int4", head="certified_fp8")]
    before = torch.cuda.memory_stats().get("requested_bytes.all.current", 0)
    engines = [NativeEngine(store, policy) for policy in policies]
    held = torch.cuda.memory_stats()["requested_bytes.all.current"] - before
    assert held == pytest.approx(weight_bytes(store.checkpoint, policies, store.device), rel=0.02)
    assert engines[0].open([17, 40]).cache.pool.nbytes == cache_bytes(store.spec, [17, 40], store.device)


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:99", "mps"])
def test_a_device_that_is_not_there_is_refused(name):
    with pytest.raises(InputError, match=name):
        resolve_device(name)
