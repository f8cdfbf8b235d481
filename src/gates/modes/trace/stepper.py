"""Runs a side as a coroutine that stops at each breakpoint.

A side calls a tap from deep inside its forward pass, so it gets a thread. Only one thread runs at a time.
"""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Collection
from queue import SimpleQueue
from typing import NamedTuple, Self

import torch
from torch import Tensor

from gates.common.errors import InputError
from gates.engines.devices import synchronize
from gates.modes.trace.sides import Script, Traceable
from gates.results.trace import OpLocation, OpTiming, TracedSide

LAST_ROW_OPS = ("final_norm", "logits")


class Output(NamedTuple):
    op: str
    layer: int | None
    step: int
    position: int
    """Of the first row."""
    values: Tensor  # [rows, width] fp32, a copy on the CPU

    @property
    def place(self) -> OpLocation:
        return {"op": self.op, "layer": self.layer, "step": self.step}


class _Stopped(BaseException):
    """Unwinds a side's pass. It is no `Exception`, which a user's code might catch."""


class Stepper:
    def __init__(
        self,
        side: Traceable,
        script: Script,
        ops: Collection[str],
        chunk: int | None,
        logits: int | None = None,
    ) -> None:
        """`logits` is the number of them to compare. None is all."""
        self._logits = logits
        self._side, self._script, self._ops, self._chunk = side, script, ops, chunk
        self._orders: SimpleQueue[Tensor | _Stopped | None] = SimpleQueue()
        self._replies: SimpleQueue[Output | BaseException | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, name=f"trace {side.name}", daemon=True)
        self._seconds: dict[str, list[float]] = defaultdict(list)
        self._rows_seen: Counter[tuple[str, int | None]] = Counter()
        self._step, self._resumed = 0, 0.0

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._orders.put(_Stopped())
        self._thread.join()

    def advance(self, replacement: Tensor | None = None) -> Output | None:
        """Run to the next breakpoint, with `replacement` in place of the last. None ends a step."""
        self._orders.put(replacement)
        reply = self._replies.get()
        if isinstance(reply, BaseException):
            raise reply
        return reply

    def report(self) -> TracedSide:
        total = sum(map(sum, self._seconds.values()))
        timings: list[OpTiming] = [
            {"op": op, "count": len(each), "mean_us": 1e6 * sum(each) / len(each), "share": sum(each) / total}
            for op, each in self._seconds.items()
        ]
        return {"name": self._side.name, "device": str(self._side.device), "timings": timings}

    def _work(self) -> None:
        try:
            self._wait()
            # Both the current GPU and the gradient mode belong to a thread.
            if self._side.device.type == "cuda":
                torch.cuda.set_device(self._side.device)
            with torch.no_grad():
                self._run_steps()
        except _Stopped:
            pass
        except BaseException as error:
            self._replies.put(error)

    def _run_steps(self) -> None:
        forward = self._side.start(self._script.last_step, self._chunk)
        for step in range(self._script.last_step + 1):
            self._step, span = step, self._script.span(step)
            self._rows_seen.clear()
            self._start_clock()
            forward(list(self._script.tokens[span.start : span.stop]), span.start, self._tap)
            self._replies.put(None)
            self._wait()

    def _wait(self) -> Tensor | None:
        order = self._orders.get()
        if isinstance(order, _Stopped):
            raise order
        return order

    def _start_clock(self) -> None:
        synchronize(self._side.device)
        self._resumed = time.perf_counter()

    def _tap(self, op: str, layer: int | None, output: Tensor) -> Tensor:
        if threading.current_thread() is not self._thread:
            raise InputError(
                f"A breakpoint of {self._side.name} was reached outside its own pass, as when both sides "
                "are one module. Give one side a copy.deepcopy of it."
            )
        synchronize(self._side.device)
        self._seconds[op].append(time.perf_counter() - self._resumed)
        # An op that the side never declared is passed on too, so that it shows as a mismatch.
        if op in self._ops or op not in self._side.ops:
            output = self._exchange(op, layer, output)
        self._start_clock()
        return output

    def _exchange(self, op: str, layer: int | None, output: Tensor) -> Tensor:
        span = self._script.span(self._step)
        rows = output.reshape(-1, output.shape[-1])
        count, position = len(rows), span.start + self._rows_seen[op, layer]
        if op in LAST_ROW_OPS and count in (1, len(span), span.stop):
            count, position = 1, span.stop - 1
        elif count == span.stop:  # A side without a cache computes the earlier positions again.
            count = len(span)
        self._rows_seen[op, layer] += count
        width = self._logits if op == "logits" else None
        values = rows[len(rows) - count :, :width].detach().to("cpu", torch.float32, copy=True).contiguous()
        self._replies.put(Output(op, layer, self._step, position, values))
        replacement = self._wait()
        if replacement is None:
            return output
        rows = rows.clone()
        rows[-count:, :width] = replacement
        return rows.view(output.shape)
