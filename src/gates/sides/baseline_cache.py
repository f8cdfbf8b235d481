"""Keeps the baseline's generations between runs, so that N candidates cost N + 1 generations.

An entry is written whole under another name and then renamed, and it carries a hash of its key and its
tokens. So a killed or racing writer needs no lock: a reader finds a sound entry, or generates again.
"""

import dataclasses
import json
import logging
from collections.abc import Callable
from pathlib import Path

from gates.common.files import write_atomically
from gates.common.hashing import digest
from gates.common.paths import cache_root
from gates.engines.generation import Generated, generate
from gates.engines.protocols import Engine
from gates.sides import provenance
from gates.sides.job import Job

log = logging.getLogger(__name__)


def baseline_generation(
    job: Job, engine: Engine, on_progress: Callable[[int], None] | None = None
) -> tuple[list[Generated], bool]:
    """The baseline's sequences, and whether they came from the cache."""
    key = _key(job) if job.settings.gate.cache_baseline else None
    if key and (sequences := _read(key)) is not None:
        return [Generated(tokens) for tokens in sequences], True
    generated = generate(
        engine, job.prompt_tokens, job.settings.generation, job.model.end_tokens, on_progress
    )
    if key and all(each.finite for each in generated):
        _write(key, [each.tokens for each in generated])
    return generated, False


def _key(job: Job) -> str:
    side = job.baseline
    policy = dataclasses.replace(side.policy, name="", checkpoint=None, device=None)
    return digest(
        {
            "weights": side.model.fingerprint(),
            "engine": job.settings.model.engine,
            "policy": dataclasses.asdict(policy),
            "prompts": job.prompt_tokens,
            "generation": dataclasses.asdict(job.settings.generation),
            "end_tokens": sorted(job.model.end_tokens),
            "machine": provenance.machine(side.device),
            "versions": provenance.versions(),
            "code": provenance.code_fingerprint(),
        }
    )


def _path(key: str) -> Path:
    return cache_root() / "baselines" / f"{key}.json"


def _read(key: str) -> list[list[int]] | None:
    try:
        entry = json.loads(_path(key).read_bytes())
        if entry["checksum"] == digest([key, entry["sequences"]]):
            return list(entry["sequences"])
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        pass
    log.warning("The cached baseline %s is damaged, so it is generated again.", _path(key))
    return None


def _write(key: str, sequences: list[list[int]]) -> None:
    entry = {"checksum": digest([key, sequences]), "sequences": sequences}
    try:
        write_atomically(_path(key), json.dumps(entry))
    except OSError as error:
        log.warning("The baseline was not cached (%s). Set GATES_CACHE_DIR to a writable folder.", error)
