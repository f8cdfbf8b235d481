"""Keeps the baseline's logits from one teacher-forced pass, so that the trials need not run it again."""

from collections.abc import Callable, Iterator, Sequence
from typing import cast

from torch import Tensor

from gates.engines.protocols import Engine, Session, Step
from gates.sides.loading import free_bytes

MOST_BYTES = 4 * 2**30


def replaying(engine: Engine, logit_bytes: int) -> Engine:
    """For `teacher_force` alone, always with the same arguments. If they would not fit, `engine` itself."""
    if logit_bytes > min(MOST_BYTES, free_bytes(engine.device) // 4):
        return engine
    return cast(Engine, _Recorder(engine))


class _Recorder:
    def __init__(self, engine: Engine) -> None:
        self.device, self._engine = engine.device, engine
        self._steps: list[Step] = []

    def open(self, lengths: Sequence[int]) -> "_Recording | _Replay":
        if self._steps:
            return _Replay(iter(self._steps))
        return _Recording(self._engine.open(lengths), self._steps.append)


class _Recording:
    def __init__(self, session: Session, keep: Callable[[Step], None]) -> None:
        self._session, self._keep = session, keep

    def prefill(self, slot: int, tokens: Sequence[int], room: int) -> Step:
        return self._kept(self._session.prefill(slot, tokens, room))

    def decode(self, slots: Sequence[int], tokens: Tensor) -> Step:
        return self._kept(self._session.decode(slots, tokens))

    def _kept(self, step: Step) -> Step:
        self._keep(Step(step.logits.clone(), step.tokens.clone()))
        return step


class _Replay:
    def __init__(self, steps: Iterator[Step]) -> None:
        self._steps = steps

    def prefill(self, slot: int, tokens: Sequence[int], room: int) -> Step:
        return next(self._steps)

    def decode(self, slots: Sequence[int], tokens: Tensor) -> Step:
        return next(self._steps)
