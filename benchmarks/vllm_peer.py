"""vLLM in a process of its own. Its start takes minutes, so it starts early and waits to be asked."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

START_SECONDS = 900
ANSWER_SECONDS = 60


class Vllm:
    def __init__(
        self,
        config: dict[str, Any],
        cases: Sequence[tuple[int, int]],
        folder: Path,
        python: str = sys.executable,
        options: dict[str, Any] | None = None,
    ) -> None:
        """`cases` are (batch, length), and `options` are arguments of `vllm.LLM`. `folder` gets its log."""
        folder.mkdir(parents=True, exist_ok=True)
        self.options, self.log = options or {}, folder / "vllm.log"
        self.deadline = time.monotonic() + START_SECONDS
        self._version = ""
        self._pipe, other_end = Pipe()
        with other_end, self.log.open("w") as log:
            self._process = subprocess.Popen(
                [python, "-m", "benchmarks.vllm_worker", str(other_end.fileno())],
                cwd=Path(__file__).parent.parent,
                stdout=log,
                stderr=log,
                pass_fds=[other_end.fileno()],
                start_new_session=True,
            )
        self._pipe.send((config, list(cases), str(folder.resolve()), self.options))

    def version(self) -> str:
        """Waits until it has started."""
        if not self._version:
            self._version = self._answer(self.deadline - time.monotonic())
        return self._version

    def ask(self, method: str, *arguments: int) -> float:
        """A method of `vllm_worker.Worker`."""
        self.version()
        self._pipe.send((method, arguments))
        return self._answer(ANSWER_SECONDS)

    def send_signal(self, number: signal.Signals) -> None:
        if self._process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)

    def close(self) -> None:
        self.send_signal(signal.SIGKILL)
        self._process.wait()

    def _answer(self, seconds: float) -> Any:
        if not self._pipe.poll(max(seconds, 0)):
            raise TimeoutError(f"vLLM gave no answer in time. See {self.log}.")
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionResetError):
            raise RuntimeError(f"vLLM failed. See {self.log}.") from None


@contextmanager
def paused(peers: Iterable[Vllm]) -> Iterator[None]:
    """A peer that is still starting would take the GPU and the host from what is being timed."""
    with ExitStack() as stack:
        for peer in peers:
            peer.send_signal(signal.SIGSTOP)
            stack.callback(peer.send_signal, signal.SIGCONT)
        yield
