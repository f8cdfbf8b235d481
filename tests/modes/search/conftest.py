import pytest
from support.searches import SENSITIVE_LAYER
from support.tiny import write_checkpoint
from support.tiny_quantized import edit_tensors


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    """Only one layer's MLP adds much to the residual, so only its two matrices are sensitive."""
    folder = write_checkpoint(tmp_path_factory.mktemp("model"), num_hidden_layers=2, tie_word_embeddings=True)
    gains = {(layer, part): 0.01 for layer in range(2) for part in ("self_attn.o_proj", "mlp.down_proj")}
    gains[SENSITIVE_LAYER, "mlp.down_proj"] = 3
    return edit_tensors(
        folder,
        {
            f"model.layers.{layer}.{part}.weight": lambda weight, gain=gain: weight * gain
            for (layer, part), gain in gains.items()
        },
    )
