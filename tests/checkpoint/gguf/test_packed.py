"""Q8_0 and Q4_0 run as their stored codes."""

import gguf
import pytest
import torch
from support.gguf_writer import write_gguf
from support.planted import run_gate
from support.tiny import edit_json, load_reference, open_path, write_variant

from gates.common.errors import InputError
from gates.engines.native.backend import NativeBackend
from gates.engines.native.engine import NativeEngine
from gates.engines.native.weights import WeightStore
from gates.settings.side import SideSettings


def through(kind, values):
    stored = gguf.GGMLQuantizationType[kind]
    return torch.from_numpy(gguf.dequantize(gguf.quantize(values.detach().numpy(), stored), stored))


@pytest.mark.parametrize(("kind", "variant"), [("Q8_0", "llama_tied"), ("Q4_0", "llama")])
def test_the_engine_holds_the_files_values_in_the_files_bytes(kind, variant, tmp_path, device):
    path = write_gguf(write_variant(tmp_path, variant), tmp_path / "a.gguf", kind)
    reference, checkpoint = load_reference(tmp_path), open_path(path)
    for name, module in reference.named_modules():
        if name.endswith(("_proj", "lm_head", "embed_tokens")):
            assert torch.equal(
                checkpoint.matrix(name, device).dequantize().cpu(), through(kind, module.weight)
            )
    engine = NativeEngine(store := WeightStore(checkpoint, device), SideSettings())
    rows = store.embedding("bf16").pieces[0].rows(torch.arange(301, device=device))
    assert torch.equal(rows.cpu(), through(kind, reference.model.embed_tokens.weight))
    assert not engine.describe().dequantized
    tensors = gguf.GGUFReader(path).tensors
    if device.type == "cpu":
        assert engine.format_bytes == sum(each.n_bytes for each in tensors)
    estimate = NativeBackend().footprint(checkpoint, [SideSettings()], torch.device("cuda"), []).weight_bytes
    assert estimate == sum(each.n_bytes for each in tensors if len(each.shape) == 2)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["gates", "transformers"])
def test_a_version_1_tokens_file_of_packed_weights_is_refused(engine, original, tmp_path):
    path, file = write_gguf(original, tmp_path / "a.gguf", "Q8_0"), tmp_path / "tokens.json"
    given = {"model__path": str(path), "model__engine": engine}
    run_gate(tmp_path, **given, gate__save_baseline_tokens=str(file))
    assert run_gate(tmp_path, **given, gate__baseline_tokens=str(file))["verdict"] == "promote"
    edit_json(file, version=1)
    with pytest.raises(InputError, match=r"rounded to bf16.*save it again"):
        run_gate(tmp_path, **given, gate__baseline_tokens=str(file))
