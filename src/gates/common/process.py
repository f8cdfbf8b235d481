"""A process that starts and ends without needless work."""

import atexit
import gc
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn


def run_process(main: Callable[[], int]) -> NoReturn:
    """`main` gives the exit code, and should import the large libraries itself."""
    # A full collection walks all that torch has imported, and the default makes many of them on the way.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    codes: list[int] = []
    atexit.register(_leave, codes)  # before any library's, so that it runs after them
    codes.append(main())
    sys.exit(codes[0])


def _leave(codes: list[int]) -> None:
    """Spares the second that Python would spend on taking its modules apart."""
    for code in codes:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            with suppress(OSError, ValueError):
                stream.flush()
        os._exit(code)
