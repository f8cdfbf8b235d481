import pytest
from support.endpoint import Endpoint


@pytest.fixture
def endpoint(stopped_later):
    """Starts an `Endpoint` with the given changes."""
    return lambda **changes: stopped_later(Endpoint(**changes))
