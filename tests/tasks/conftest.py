import pytest
from support.endpoint import Endpoint


@pytest.fixture
def endpoint():
    """Starts an `Endpoint` with the given changes."""
    started = []

    def start(**changes):
        started.append(Endpoint(**changes))
        return started[-1]

    yield start
    for each in started:
        each.stop()
