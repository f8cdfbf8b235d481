"""Turns Ctrl-C and SIGTERM into an exception, so that what has finished can still be reported."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_received: list[str] = []


class Stopped(KeyboardInterrupt):
    """Raised on Ctrl-C or SIGTERM, with the signal's name as its argument."""


def raise_if_stopped() -> None:
    """Raise `Stopped` again after a signal, since a library may have swallowed or replaced the first."""
    if _received:
        raise Stopped(_received[0])


@contextmanager
def stopping_on_signals() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def stop(number: int, _frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)  # a second one ends the process at once
        if not _received:
            _received.append(signal.Signals(number).name)
            raise_if_stopped()

    previous = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        _received.clear()
        for number, handler in previous.items():
            signal.signal(number, handler)
