"""Progress bars on stderr. There are none where stderr is not a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

_open: list[Progress] = []


@contextmanager
def progress(description: str, total: int | None = None) -> Iterator[Callable[..., None]]:
    """Yields `advance(count=1)`. With no total the bar pulses. Bars may nest, and vanish when done."""
    with _display() as display:
        task = display.add_task(description, total=total)
        try:
            yield lambda count=1: display.advance(task, count)
        finally:
            display.remove_task(task)


@contextmanager
def _display() -> Iterator[Progress]:
    if _open:
        yield _open[0]
        return
    display = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,  # drawing takes the GIL, and some of the work under a bar is being timed
        disable=not sys.stderr.isatty(),
    )
    _open.append(display)
    try:
        with display:
            yield display
    finally:
        _open.clear()
