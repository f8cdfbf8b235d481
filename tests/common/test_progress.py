import queue
import re
import sys
from types import SimpleNamespace

from gates.common import progress


def test_a_pipe_gets_plain_lines(monkeypatch):
    written = queue.Queue()
    pipe = SimpleNamespace(write=written.put, flush=lambda: None, isatty=lambda: False)
    monkeypatch.setattr(sys, "stderr", pipe)
    monkeypatch.setattr(progress, "LINE_SECONDS", 0.01)
    with progress.progress("Searching"), progress.progress("Trial 1", 4) as advance:
        advance()
        line = next(line for line in iter(lambda: written.get(timeout=60), None) if "25%" in line)
    assert re.fullmatch(r"Searching: \d+ s; Trial 1: 25%, \d+ s", line)
