"""What the search may choose from, what each choice saves, and how a mix becomes an engine."""

import dataclasses
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple, cast

from gates.common.errors import InputError
from gates.engines.engine import Engine, ProbedEngine
from gates.export.plan import Planner
from gates.formats.registry import HEAD_ONLY
from gates.results.search import Size, bytes_of
from gates.settings.policy import ROLES, Policy, RoleFormats
from gates.sides.job import Job


class Site(NamedTuple):
    role: str
    layer: int | None


HEAD = Site("head", None)

Changes = dict[Site, str]
"""Where a mix leaves the baseline's formats."""


class Option(NamedTuple):
    format: str
    saved: int
    """Bytes, against the baseline's format."""
    error: float | None
    """The squared relative error of the weights. None for the head, which may be more than its weights."""


def size_of(engine: Engine) -> Size:
    return {"bytes_held": engine.bytes_held, "bytes_read": engine.bytes_read}


def mixed_policy(job: Job, changes: Changes) -> Policy:
    """Formats come from `changes` and the baseline, and all else from `policy=`."""
    weights, layers = {}, cast(dict[int, dict[str, str]], {})
    for role in ROLES:
        formats = [
            changes.get(Site(role, layer), job.baseline.policy.format_of(role, layer))
            for layer in range(job.model.layer_count)
        ]
        weights[role] = Counter(formats).most_common(1)[0][0]
        for layer, name in enumerate(formats):
            if name != weights[role]:
                layers.setdefault(layer, {})[role] = name
    return dataclasses.replace(
        job.candidate.policy,
        name="search_winner",
        weights=RoleFormats(**weights),
        layers=dict(sorted(layers.items())),
        head=changes.get(HEAD, job.baseline.policy.head),
    )


def layer_matrices(job: Job) -> list[Site]:
    return [Site(role, layer) for role in ROLES for layer in range(job.model.layer_count)]


def uniform_changes(job: Job, name: str) -> Changes:
    return dict.fromkeys([HEAD, *(layer_matrices(job) if name not in HEAD_ONLY else [])], name)


def search_formats(job: Job) -> list[str]:
    """Where the winner is to be exported, only those that vLLM can load for some matrix."""
    formats = job.settings.search.formats
    if job.settings.export.path is None:
        return formats
    planner = Planner(dataclasses.replace(job.candidate, policy=mixed_policy(job, {})))
    try:
        planner.plan()
    except InputError as error:
        raise InputError(
            f"{error}. A search starts from the baseline's formats, so set any formats under baseline."
        ) from error
    if not (kept := [name for name in formats if any(planner.takes(site, name) for site in planner.sites)]):
        raise InputError(
            f"vLLM can load none of search.formats for this model with {job.candidate.policy.activations} "
            "activations. List some of row_fp8, int8, int4 and nvfp4, or remove export.path."
        )
    return kept


class Space:
    """It keeps every matrix loaded in every format, so that building a mix's engine loads nothing."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.start = self.engine({})
        self._loaded = {name: self.engine(uniform_changes(job, name)) for name in search_formats(job)}
        self._planner = None if job.settings.export.path is None else Planner(job.candidate)
        self.options = {matrix: self._options(matrix) for matrix in [*layer_matrices(job), HEAD]}

    def engine(self, changes: Changes, **fields: str) -> ProbedEngine:
        policy = dataclasses.replace(mixed_policy(self._job, changes), **fields)  # type: ignore[arg-type]
        engine = dataclasses.replace(self._job.candidate, policy=policy).load()
        assert isinstance(engine, ProbedEngine)
        return engine

    def size(self, engine: Engine) -> int:
        return bytes_of(size_of(engine), self._job.settings.search.minimize)

    def _options(self, matrix: Site) -> list[Option]:
        """Those that save something, as the engine counts it: a lossy tied head is a second copy."""
        options = []
        for name, loaded in self._loaded.items():
            if matrix != HEAD and name in HEAD_ONLY:
                continue
            if self._planner and not self._planner.takes(matrix, name):
                continue
            if (saved := self.size(self.start) - self.size(self.engine({matrix: name}))) > 0:
                options.append(Option(name, saved, None if matrix == HEAD else self._error(loaded, matrix)))
        return options

    def _error(self, loaded: ProbedEngine, matrix: Site) -> float:
        assert matrix.layer is not None
        before, after = (each.values(matrix.role, matrix.layer).float() for each in (self.start, loaded))
        return float((after - before).norm() / before.norm().clamp(min=1e-30)) ** 2


class OutOfBudget(Exception):
    pass


@dataclass
class Budget:
    """The count of evaluations. Whatever runs a policy that the search has made spends one first."""

    limit: int
    spent: int = 0

    @property
    def left(self) -> int:
        return self.limit - self.spent

    def spend(self) -> None:
        if not self.left:
            raise OutOfBudget
        self.spent += 1
