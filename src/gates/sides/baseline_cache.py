"""Keeps the baseline's generations between runs, so that N candidates cost N + 1 generations."""

import logging
import os
from dataclasses import asdict
from pathlib import Path

from gates.common.files import read_sealed, write_sealed
from gates.common.hashing import digest
from gates.common.paths import cache_root
from gates.engines.protocols import Advance, Generated, Runner
from gates.sides import provenance
from gates.sides.job import Job

log = logging.getLogger(__name__)


def baseline_generation(
    job: Job, runner: Runner, on_progress: Advance | None = None
) -> tuple[list[Generated], bool]:
    """The baseline's sequences, and whether they came from the cache."""
    if (known := recall(job)) is not None:
        return known, True
    generated = runner.generate(job.prompt_tokens, job.settings.generation, job.model.end_tokens, on_progress)
    remember(job, generated)
    return generated, False


def recall(job: Job) -> list[Generated] | None:
    sequences = read_entry(_key(job)) if _caches(job) else None
    return None if sequences is None else [Generated(tokens) for tokens in sequences]


def remember(job: Job, generated: list[Generated]) -> None:
    if _caches(job) and all(each.finite for each in generated):
        write_entry(_key(job), [each.tokens for each in generated])


def _caches(job: Job) -> bool:
    return job.settings.gate.cache_baseline and not job.baseline.policy.remote  # a URL's model can change


def _key(job: Job) -> str:
    return digest(
        {
            "arithmetic": job.baseline.arithmetic.key(),
            "prompts": job.prompt_tokens,
            "generation": asdict(job.settings.generation),
            "end_tokens": sorted(job.model.end_tokens),
            "machine": provenance.machine(job.baseline.device),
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
