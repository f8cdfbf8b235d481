import pytest
import torch
from support.stand_in import Vllm
from support.tiny import write_checkpoint

from gates.engines.server.backend import ServerBackend
from gates.settings.model import ModelSettings
from gates.settings.server import ServerSettings
from gates.settings.side import SideSettings


@pytest.fixture(scope="session")
def served_model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("served"), num_hidden_layers=1)


@pytest.fixture
def serve(served_model, stopped_later):
    return lambda kind=Vllm, folder=served_model, **changes: stopped_later(kind(folder, **changes))


@pytest.fixture(scope="session")
def connect(served_model):
    backend = ServerBackend()
    model = backend.open(ModelSettings(path=str(served_model)))

    def build(url=None, recording=None, **settings):
        policy = SideSettings(server=ServerSettings(url=url, **settings), recording=recording)
        return backend.build(model, policy, torch.device("cpu"))

    return build
