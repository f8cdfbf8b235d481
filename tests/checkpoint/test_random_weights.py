import math
from pathlib import Path

import pytest
import torch
import yaml
from support.driving import same_bits
from support.tiny import DEFAULTS

from gates.checkpoint import open_checkpoint
from gates.checkpoint.architecture import matrix_shapes, vector_sizes
from gates.common.errors import InputError
from gates.settings.model import ModelSettings

CPU = torch.device("cpu")
UP = "model.layers.1.mlp.up_proj"
EXPERT = "model.layers.1.mlp.experts.3.up_proj"


def preset(name, **changes):
    keys = yaml.safe_load((Path(__file__).parents[2] / "conf" / "model" / f"{name}.yaml").read_text())
    return open_checkpoint(ModelSettings(**keys | changes))


def small(**changes):
    return open_checkpoint(ModelSettings(random=DEFAULTS | {"model_type": "llama"} | changes))


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("random_llama_1b", 1_235_814_400),
        ("random_llama_8b", 8_030_261_248),
        ("random_qwen3_30b_a3b", 30_532_122_624),
    ],
)
def test_presets_have_the_published_sizes_and_say_that_they_are_random(name, parameters):
    model = preset(name)
    matrices = sum(rows * columns for rows, columns in matrix_shapes(model.spec).values())
    assert matrices + sum(vector_sizes(model.spec).values()) == parameters
    assert model.random
    assert "random" in model.notes[0]
    assert model.tokenizer() is None


def test_the_random_gemma_has_its_sizes_and_nvfp4_experts_alone(device):
    model = preset("random_gemma4_26b_a4b")
    assert round(sum(map(math.prod, matrix_shapes(model.spec).values())) / 1e9, 1) == 25.2
    assert [(each.window, each.head_dim) for each in model.spec.attention] == 5 * (
        [(1024, 256)] * 5 + [(None, 512)]
    )
    found = {(each.site[0], each.format, each.inputs.name) for each in model.quant_config.matrices.values()}
    assert found == {("expert_gate_up", "nvfp4", "nvfp4"), ("expert_down", "nvfp4", "nvfp4")}
    assert model.quant_config.fp8_cache
    assert model.matrix(UP, device).label == "bf16"
    weight = model.matrix(EXPERT, CPU).dequantize()
    assert same_bits(model.matrix(EXPERT, device).dequantize(), weight)
    assert torch.linalg.matrix_norm(weight, 2).item() == pytest.approx(
        0.02 * (704**0.5 + 2816**0.5), rel=0.05
    )


def test_random_experts_of_another_format_are_refused():
    with pytest.raises(InputError, match="bf16 or NVFP4 only"):
        small(model_type="mixtral", quantization_config={"quant_algo": "FP8"})


def test_a_path_wins_over_a_random_preset(original):
    model = preset("random_llama_8b", path=str(original))
    assert (model.random, model.name, model.layer_count) == (False, str(original), 3)


def test_weights_depend_on_neither_order_nor_device(device):
    first, second = small(intermediate_size=999), small(intermediate_size=999)
    other = second.matrix("model.layers.1.mlp.gate_proj", device).values.cpu()
    assert torch.equal(first.matrix(UP, CPU).values, second.matrix(UP, device).values.cpu())
    assert not torch.equal(first.matrix(UP, CPU).values, other)
    assert torch.equal(
        first.vector("model.norm.weight", CPU), second.vector("model.norm.weight", device).cpu()
    )
    assert first.fingerprint() == second.fingerprint() != small().fingerprint()


def test_weights_have_the_spectrum_of_independent_noise():
    weight = small().matrix(UP, CPU).dequantize()
    assert weight.std().item() == pytest.approx(0.02, rel=0.02)
    assert torch.linalg.svdvals(weight)[0].item() == pytest.approx(0.02 * (224**0.5 + 192**0.5), rel=0.05)
