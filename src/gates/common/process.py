"""The process: a quick start and exit, and an environment that a run leaves as it was."""

import atexit
import gc
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn


@contextmanager
def restoring_environment() -> Iterator[None]:
    """Undo what the block sets in the environment: concealed secrets, and what libraries add on import."""
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before.items() - os.environ.items())


def run_process(main: Callable[[], int]) -> NoReturn:
    """`main` gives the exit code, and should import the large libraries itself."""
    # A full collection walks all that torch has imported, and the default makes many of them on the way.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    codes: list[int] = []
    atexit.register(_leave, codes)  # before any library's, so that it runs after them
    codes.append(main())
    sys.exit(codes[0])


def _leave(codes: list[int]) -> None:
    """Exit at once, which saves the second that Python would spend unloading its modules."""
    for code in codes:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            with suppress(OSError, ValueError):
                stream.flush()
        os._exit(code)
