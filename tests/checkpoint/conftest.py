import shutil

import pytest
from support.tiny import write_checkpoint


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    """A tiny Llama that no test may change."""
    return write_checkpoint(tmp_path_factory.mktemp("original"))


@pytest.fixture
def copy(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")
