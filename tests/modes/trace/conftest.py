import pytest
from support.tiny import write_checkpoint


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"))
