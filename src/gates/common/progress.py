"""Progress on stderr: bars on a terminal, and elsewhere a plain line now and then."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rich.console import Console
from rich.progress import BarColumn, Progress, Task, TaskProgressColumn, TextColumn, TimeElapsedColumn

from gates.common.text import one_line, visible

LINE_SECONDS = 30.0

_open: list[Progress] = []
_last_line = [time.monotonic()]


def say(message: str) -> None:
    """Print to stderr. A message may quote a file, whose control characters must not reach the terminal."""
    with suppress(OSError):
        print(visible(message), file=sys.stderr, flush=True)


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
    done = threading.Event()
    _open.append(display)
    try:
        if display.disable:
            threading.Thread(target=_print_lines, args=(display, done), daemon=True).start()
            yield display
        else:
            with display:
                yield display
    finally:
        done.set()
        _open.clear()


def _print_lines(display: Progress, done: threading.Event) -> None:
    """The wait counts from the last line of any step, so that a run of many short steps shows too."""
    while not done.wait(max(_last_line[0] + LINE_SECONDS - time.monotonic(), LINE_SECONDS / 30)):
        if line := "; ".join(map(_state, display.tasks)):
            _last_line[0] = time.monotonic()
            say(one_line(line))


def _state(task: Task) -> str:
    share = f"{task.percentage:.0f}%, " if task.total else ""
    return f"{task.description}: {share}{task.elapsed or 0:.0f} s"
