"""Keeps the logits of the last baseline that ran on the CPU, so that the next candidate need not run it.

A GPU computes a step's logits sooner than a disk delivers them, so nothing is kept there.
"""

import logging
import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path
from zipfile import BadZipFile, ZipFile

import safetensors.torch
from torch import Tensor

from gates.common.paths import cache_root
from gates.engines.protocols import Session, Step, Tap, Tokens

log = logging.getLogger(__name__)

MAX_BYTES = 8 * 2**30
SHARE_OF_DISK = 0.25
"""The most that one baseline's logits may take of the free space."""


class CachedSession(Session):
    """A session whose outputs go into a file, or come from one that the same calls have filled."""

    def __init__(self, session: Session, file: ZipFile | None) -> None:
        self.graph_replays = session.graph_replays
        self.recalled = file is not None and file.mode == "r"
        self.file = file
        """None once nothing more can be written."""
        self._session, self._calls = session, count()

    def prefill(self, slot: int, tokens: Sequence[int], room: int, tap: Tap | None = None) -> Step:
        return self.prefill_many([slot], [tokens], room)

    def prefill_many(self, slots: Sequence[int], prompts: Tokens, room: int, replay: bool = False) -> Step:
        return Step(*self._output(partial(self._session.prefill_many, slots, prompts, room)))

    def decode(self, slots: Sequence[int], tokens: Tensor, tap: Tap | None = None) -> Step:
        return Step(*self._output(partial(self._session.decode, slots, tokens)))

    def routes(self) -> Tensor:
        return self._output(lambda: [self._session.routes()])[0]

    def _output(self, compute: Callable[[], Sequence[Tensor]]) -> Sequence[Tensor]:
        name = str(next(self._calls))
        if self.file and self.recalled:
            return [each for _, each in sorted(safetensors.torch.load(self.file.read(name)).items())]
        tensors = compute()
        if self.file:
            named = {str(index): each.contiguous() for index, each in enumerate(tensors)}
            try:
                self.file.writestr(name, safetensors.torch.save(named))
            except OSError as error:
                _warn(error)
                self.file = None
        return tensors


@contextmanager
def cached_session(session: Session, key: str | None, size: int) -> Iterator[CachedSession]:
    """`key` names all that decides the calls and their outputs, which take up to `size` bytes."""
    path = cache_root() / "baselines" / f"{key}.logits"
    if key and (kept := _intact(path)):
        with kept:
            yield CachedSession(session, kept)
        return
    draft = path.with_stem(uuid.uuid4().hex)
    file = _created(draft, size) if key else None
    cached = CachedSession(session, file)
    try:
        yield cached
        if cached.file:
            with suppress(OSError):  # a run beside this one has made room for its own
                cached.file.close()
                draft.replace(path)
    finally:
        if file:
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
        return ZipFile(draft, "w") if size <= SHARE_OF_DISK * shutil.disk_usage(draft.parent).free else None
    except OSError as error:
        _warn(error)
        return None


def _warn(error: OSError) -> None:
    log.warning("The baseline's logits were not cached (%s). Set GATES_CACHE_DIR to another folder.", error)
