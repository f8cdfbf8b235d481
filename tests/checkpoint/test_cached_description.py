import pytest

from gates.checkpoint import random_weights
from gates.checkpoint.random_weights import cached_description
from gates.common.errors import InputError

CONFIG = {"model_type": "qwen2", "num_hidden_layers": 2, "rope_theta": 12345.6}


def test_a_description_is_made_once_for_each_config_and_again_if_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("GATES_CACHE_DIR", str(tmp_path))
    describe, calls = random_weights.describe, []
    monkeypatch.setattr(random_weights, "describe", lambda *given: calls.append(given) or describe(*given))
    expected = describe(CONFIG, "it")
    assert [cached_description(CONFIG, "it") for _ in range(2)] == [expected] * 2
    assert len(calls) == 1
    (path,) = tmp_path.glob("descriptions/*")
    path.write_text(path.read_text().replace('"layers": 2', '"layers": 3'))
    assert cached_description(CONFIG, "it") == expected
    assert cached_description(CONFIG | {"num_hidden_layers": 5}, "it")[0].layers == 5
    with pytest.raises(InputError, match="not valid"):
        cached_description(CONFIG | {"num_hidden_layers": 0}, "it")
