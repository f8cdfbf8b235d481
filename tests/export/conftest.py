import pytest
from support.tiny import write_checkpoint

SIZES = {"hidden_size": 256, "intermediate_size": 192, "num_attention_heads": 4, "num_hidden_layers": 2}


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("untied"), "qwen2", **SIZES)


@pytest.fixture(scope="package")
def tied(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True, **SIZES)
