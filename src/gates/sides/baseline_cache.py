"""Keeps the baseline's generations between runs, so that N candidates cost N + 1 generations."""

import logging
import os
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import torch

from gates.common.files import read_sealed, write_sealed
from gates.common.hashing import digest
from gates.common.paths import cache_root
from gates.engines.protocols import Generated, Runner, Tokens
from gates.sides import provenance
from gates.sides.job import Job
from gates.sides.logits_cache import Logits, cached_logits
from gates.sides.side import Side
from gates.sides.workload import Workload

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BaselineCache:
    """The cache's entry for one baseline and one workload."""

    baseline: Side
    workload: Workload
    enabled: bool

    @classmethod
    def of(cls, job: Job) -> Self:
        remote = job.baseline.policy.remote  # a URL's model can change
        return cls(job.baseline, job.workload, job.settings.gate.cache_baseline and not remote)

    def generate(self, runner: Runner) -> tuple[list[Generated], bool]:
        """The baseline's sequences, and whether they came from the cache."""
        if (known := self.recall()) is not None:
            return known, True
        generated = self.workload.run(runner.generate, "Generating with the baseline")
        self.remember(generated)
        return generated, False

    def recall(self) -> list[Generated] | None:
        sequences = read_entry(self._key()) if self.enabled else None
        return None if sequences is None else [Generated(tokens) for tokens in sequences]

    def remember(self, generated: list[Generated]) -> None:
        if self.enabled and all(each.finite for each in generated):
            write_entry(self._key(), [each.tokens for each in generated])

    def logits(self, width: int, forced: Tokens | None = None) -> AbstractContextManager[Logits]:
        """Of the baseline at a batch of `width`, as it generates or as it scores `forced`."""
        key = digest([self._key(), width, forced]) if self.enabled else None
        size = self.workload.steps * self.baseline.model.vocab_size * torch.float32.itemsize
        return cached_logits(key, size, self.baseline.device)

    def _key(self) -> str:
        return digest(
            {
                "arithmetic": self.baseline.arithmetic.key(),
                "prompts": self.workload.prompts,
                "generation": asdict(self.workload.settings),
                "end_tokens": sorted(self.workload.end_tokens),
                "machine": provenance.machine(self.baseline.device),
                "versions": provenance.versions(),
                "code": provenance.code_fingerprint(),
            }
        )


def _path(key: str) -> Path:
    return cache_root() / "baselines" / f"{key}.json"


def read_entry(key: str) -> list[list[int]] | None:
    if not os.path.isfile(_path(key)):  # noqa: PTH113 (a folder without rights must not raise)
        return None
    if (sequences := read_sealed(_path(key), key)) is None:
        log.warning("The cached baseline %s is damaged, so it is generated again.", _path(key))
    return sequences


def write_entry(key: str, sequences: list[list[int]]) -> None:
    try:
        write_sealed(_path(key), key, sequences)
    except OSError as error:
        log.warning("The baseline was not cached (%s). Set GATES_CACHE_DIR to a writable folder.", error)
