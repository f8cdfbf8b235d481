"""The process around the command line."""

import atexit
import gc
import os
import sys
from contextlib import suppress
from typing import NoReturn


def run() -> NoReturn:
    # A full collection walks all that torch has imported, and the default makes dozens of them on the way.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    codes: list[int] = []
    atexit.register(_leave, codes)  # before any library's, so that it runs after them
    from gates.cli import main

    codes.append(main())
    sys.exit(codes[0])


def _leave(codes: list[int]) -> None:
    """Spares the second that Python would spend on taking its modules apart."""
    for code in codes:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            with suppress(OSError, ValueError):
                stream.flush()
        os._exit(code)


if __name__ == "__main__":
    run()
