"""The experts that a generation took, so that no second pass need find them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gates.engines.generation import PromptStep
from gates.engines.protocols import Session, Tokens


class RouteLog:
    def __init__(self, prompts: Tokens) -> None:
        self._lengths = list(map(len, prompts))
        self._routes: list[Tensor] = []  # on the device, so that the host never waits
        self._owners: list[int] = []  # the prompt of each of their rows

    def add(self, places: Sequence[PromptStep], session: Session) -> None:
        self._routes.append(session.routes().short())
        for prompt, step in places:
            self._owners += [prompt] * (1 if step else self._lengths[prompt])

    def routes(self, sequences: Tokens) -> list[Tensor]:
        """What `Engine.routes` gives for `sequences`, with each of which the logged one begins."""
        owners = torch.tensor(self._owners)
        ordered = torch.cat([each.cpu() for each in self._routes])[owners.argsort(stable=True)].int()
        by_prompt = ordered.split(owners.bincount().tolist())
        return [
            routes[: length + len(sequence) - 1 if sequence else 0]
            for routes, length, sequence in zip(by_prompt, self._lengths, sequences, strict=True)
        ]
