"""One side of a run: a policy, a model and a device, with the backend that will run them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch

from gates.checkpoint import Model
from gates.common.errors import InputError
from gates.common.progress import progress
from gates.engines.engine import Engine
from gates.engines.protocols import Ability, Backend, Runner
from gates.engines.registry import make_backend
from gates.settings.side import SideSettings
from gates.sides.arithmetic import Arithmetic, arithmetic_of


@dataclass(frozen=True)
class Side:
    name: str
    """`baseline`, `candidate`, or what else it is to the run."""
    key: str
    """Its section of the config, `baseline`, `policy` or `incumbent`."""
    policy: SideSettings
    model: Model
    device: torch.device
    backend: Backend

    @cached_property
    def arithmetic(self) -> Arithmetic:
        return arithmetic_of(self.policy, self.model, self.backend.name)

    def require(self, ability: Ability, what: str, remedy: str) -> None:
        if ability not in self.backend.abilities:
            raise InputError(
                f"{what} needs a side that {ability.value}, and the {self.name}'s backend, "
                f"{self.backend.name}, is none. {remedy}"
            )

    def in_transformers(self, policy: SideSettings) -> Self:
        """The same weights, run by transformers in fp32."""
        return replace(self, policy=policy, backend=make_backend("transformers"))

    def load(self) -> Runner:
        with progress(f"Loading the {self.name}"):
            return self.backend.build(self.model, self.policy, self.device)

    def engine(self) -> Engine:
        """`load`, for a side with `Ability.SESSIONS`."""
        runner = self.load()
        assert isinstance(runner, Engine)
        return runner
