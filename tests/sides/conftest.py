import pytest
from tiny import write_checkpoint


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), num_hidden_layers=1)


@pytest.fixture(scope="package")
def other_weights(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("other"), seed=1, num_hidden_layers=1)
