"""Keeps the baseline's logits from one teacher-forced pass, so that the trials need not run it again."""

from collections.abc import Iterator

from gates.engines.devices import free_bytes
from gates.engines.engine import Engine
from gates.engines.protocols import Scored, Scorer, Tokens

MOST_BYTES = 4 * 2**30


def replaying(engine: Engine, logit_bytes: int) -> Scorer:
    """For calls that always have the same arguments. If the logits would not fit, `engine` itself."""
    return engine if logit_bytes > min(MOST_BYTES, free_bytes(engine.device) // 4) else _Replay(engine)


class _Replay:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._scored: list[Scored] = []

    def score(self, prompts: Tokens, sequences: Tokens, batch_size: int) -> Iterator[Scored]:
        self._scored = self._scored or list(self._engine.score(prompts, sequences, batch_size))
        return iter(self._scored)
