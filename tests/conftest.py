import os

import pytest
import torch
from support.tiny import write_checkpoint

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep the tests out of the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GATES_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def smollm2():
    """A `model.path` for the real SmolLM2-135M-Instruct."""
    return os.environ.get("GATES_TEST_SMOLLM2", SMOLLM2)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A tiny checkpoint of one layer. Copy it before changing it."""
    return write_checkpoint(tmp_path_factory.mktemp("model"), num_hidden_layers=1)


@pytest.fixture
def stopped_later(request):
    """Takes a running stand-in server and returns it. It is stopped when the test ends."""

    def register(server):
        request.addfinalizer(server.stop)
        return server

    return register


@pytest.fixture(scope="session")
def other_weights(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("other"), seed=1, num_hidden_layers=1)
