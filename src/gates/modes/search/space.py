"""What the search may choose from, what each choice saves, and how a mix becomes an engine."""

import dataclasses
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch

from gates.common.errors import InputError
from gates.engines.engine import Engine, ProbedEngine
from gates.export.plan import Planner
from gates.formats.base import slabs
from gates.formats.registry import HEAD_ONLY
from gates.results.search import Size, bytes_of
from gates.settings.policy import EXPERT_ROLES, RoleFormats
from gates.settings.side import SideSettings
from gates.sides.job import Job


class Site(NamedTuple):
    role: str
    layer: int | None

    @property
    def roles(self) -> tuple[str, ...]:
        return tuple(EXPERT_ROLES) if self.role == BOTH_EXPERT_ROLES else (self.role,)


HEAD = Site("head", None)
BOTH_EXPERT_ROLES = "experts"
"""The role of a site for both, where the winner is exported: vLLM takes one scheme for a layer's experts."""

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


def mixed_policy(job: Job, changes: Changes) -> SideSettings:
    """Formats come from `changes` and the baseline, and all else from `policy=`."""
    model, changed = (
        job.candidate.model,
        {(role, site.layer): name for site, name in changes.items() for role in site.roles},
    )
    by_role: dict[str, dict[int, str]] = defaultdict(dict)
    for role, layer in model.sites:
        assert layer is not None
        by_role[role][layer] = changed.get((role, layer)) or model.quant_config.format_of(
            job.baseline.policy, role, layer
        )
    weights, layers = {}, cast(dict[int, dict[str, str]], {})
    for role, formats in by_role.items():
        weights[role] = Counter(formats.values()).most_common(1)[0][0]
        for layer, name in formats.items():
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
    """Role by role. Routers stay as the baseline has them: they have few bytes, and decide much."""
    sites = [Site(*site) for site in job.candidate.model.sites if site[0] != "router"]
    if job.settings.export.path is not None:
        sites = [Site(BOTH_EXPERT_ROLES, each.layer) if each.role in EXPERT_ROLES else each for each in sites]
    roles = list(dict.fromkeys(each.role for each in sites))
    return sorted(dict.fromkeys(sites), key=lambda each: roles.index(each.role))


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
            if self._planner and not self._planner.takes((matrix.roles[0], matrix.layer), name):
                continue
            if (saved := self.size(self.start) - self.size(self.engine({matrix: name}))) > 0:
                options.append(Option(name, saved, None if matrix == HEAD else self._error(loaded, matrix)))
        return options

    def _error(self, loaded: ProbedEngine, matrix: Site) -> float:
        assert matrix.layer is not None
        gaps, sizes = [], []
        for role in matrix.roles:
            # In slabs, since a layer's experts would take gigabytes in fp32.
            values = (slabs(each.values(role, matrix.layer)) for each in (self.start, loaded))
            for before, after in zip(*values, strict=True):
                gaps.append((after.float() - before).norm())
                sizes.append(before.float().norm())
        return float(torch.stack(gaps).norm() / torch.stack(sizes).norm().clamp(min=1e-30)) ** 2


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
