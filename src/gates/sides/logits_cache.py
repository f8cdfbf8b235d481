"""Keeps the logits of the last baseline, so that the next candidate need not run it.

Those from a CPU go to disk. A GPU computes them sooner than a disk delivers them, so its logits are only held
in the host's memory, for the rest of a sweep.
"""

import logging
import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from itertools import count
from pathlib import Path
from zipfile import BadZipFile, ZipFile

import safetensors.torch
import torch
from torch import Tensor

from gates.common.paths import cache_root
from gates.engines.devices import free_bytes
from gates.engines.protocols import Session, Step, Tap, Tokens
from gates.sides.sweep_memory import sweep_memory

log = logging.getLogger(__name__)

DISK_DEVICES = ("cpu",)
MAX_BYTES = 8 * 2**30
"""On disk."""
SHARE_OF_FREE = 0.25
"""The most that one baseline's logits may take of the free disk space or memory."""

_Calls = list[list[tuple[Tensor, torch.device]]]
"""Each call's outputs on the host, with the devices that they came from."""


class Logits:
    """The outputs of one session's calls, by their number. This base keeps none."""

    recalled = False
    """Whether they come from an earlier run of the same calls."""
    sound = True
    """Whether a later run may use them."""

    def through(self, session: Session) -> Session:
        return _CachedSession(session, self)

    def output(self, call: int, compute: Callable[[], Sequence[Tensor]]) -> Sequence[Tensor]:
        return compute()


class _InFile(Logits):
    def __init__(self, file: ZipFile) -> None:
        self.file, self.recalled = file, file.mode == "r"

    def output(self, call: int, compute: Callable[[], Sequence[Tensor]]) -> Sequence[Tensor]:
        if self.recalled:
            return [each for _, each in sorted(safetensors.torch.load(self.file.read(str(call))).items())]
        tensors = compute()
        if self.sound:
            named = {str(index): each.contiguous() for index, each in enumerate(tensors)}
            try:
                self.file.writestr(str(call), safetensors.torch.save(named))
            except OSError as error:
                _warn(error)
                self.sound = False
        return tensors


class _InMemory(Logits):
    def __init__(self, calls: _Calls) -> None:
        self._calls, self.recalled = calls, bool(calls)

    def output(self, call: int, compute: Callable[[], Sequence[Tensor]]) -> Sequence[Tensor]:
        if self.recalled:
            return [each.to(device, copy=True) for each, device in self._calls[call]]
        tensors = compute()
        self._calls.append([(each.to("cpu", copy=True), each.device) for each in tensors])
        return tensors


class _CachedSession(Session):
    def __init__(self, session: Session, logits: Logits) -> None:
        self.graph_replays = session.graph_replays
        self._session, self._logits, self._calls = session, logits, count()

    def prefill(self, slot: int, tokens: Sequence[int], room: int, tap: Tap | None = None) -> Step:
        return self.prefill_many([slot], [tokens], room)

    def prefill_many(self, slots: Sequence[int], prompts: Tokens, room: int, replay: bool = False) -> Step:
        return Step(*self._output(partial(self._session.prefill_many, slots, prompts, room)))

    def decode(self, slots: Sequence[int], tokens: Tensor, tap: Tap | None = None) -> Step:
        return Step(*self._output(partial(self._session.decode, slots, tokens)))

    def routes(self) -> Tensor:
        return self._output(lambda: [self._session.routes()])[0]

    def _output(self, compute: Callable[[], Sequence[Tensor]]) -> Sequence[Tensor]:
        return self._logits.output(next(self._calls), compute)


def cached_logits(key: str | None, size: int, device: torch.device) -> AbstractContextManager[Logits]:
    """`key` names all that decides the calls and their outputs, which take up to `size` bytes."""
    if key is None:
        return nullcontext(Logits())
    return _on_disk(key, size) if device.type in DISK_DEVICES else _in_memory(f"{key} on {device}", size)


@contextmanager
def _in_memory(key: str, size: int) -> Iterator[Logits]:
    held = sweep_memory(key)
    if held:
        yield _InMemory(held[key])
    elif held is None or size > SHARE_OF_FREE * free_bytes(torch.device("cpu")):
        yield Logits()
    else:
        calls: _Calls = []
        yield (logits := _InMemory(calls))
        if logits.sound:
            held[key] = calls


@contextmanager
def _on_disk(key: str, size: int) -> Iterator[Logits]:
    path = cache_root() / "baselines" / f"{key}.logits"
    if kept := _intact(path):
        with kept:
            yield _InFile(kept)
        return
    draft = path.with_stem(uuid.uuid4().hex)
    if (file := _created(draft, size)) is None:
        yield Logits()
        return
    try:
        yield (logits := _InFile(file))
        if logits.sound:
            with suppress(OSError):  # a run beside this one has made room for its own
                file.close()
                draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink(missing_ok=True)
            file.close()


def _intact(path: Path) -> ZipFile | None:
    with suppress(OSError, BadZipFile):
        if (file := ZipFile(path)).testzip() is None:
            return file
        file.close()
    return None


def _created(draft: Path, size: int) -> ZipFile | None:
    """Removes the logits of earlier baselines, and those that a killed run left."""
    if size > MAX_BYTES:
        return None
    try:
        draft.parent.mkdir(parents=True, exist_ok=True)
        for earlier in draft.parent.glob(f"*{draft.suffix}"):
            earlier.unlink(missing_ok=True)
        return ZipFile(draft, "w") if size <= SHARE_OF_FREE * shutil.disk_usage(draft.parent).free else None
    except OSError as error:
        _warn(error)
        return None


def _warn(error: OSError) -> None:
    log.warning("The baseline's logits were not cached (%s). Set GATES_CACHE_DIR to another folder.", error)
