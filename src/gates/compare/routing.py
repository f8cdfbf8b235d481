"""Which experts the compared steps reached, and how often the two sides chose other ones."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gates.common.text import counted
from gates.engines.generation import PromptStep
from gates.engines.protocols import Session, Tokens
from gates.results.routing import Routing
from gates.sides.side import Side


class RouteLog:
    """The experts that a generation took, so that no second pass need find them."""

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


class Choices(NamedTuple):
    """By routed layer: the candidate's experts that ran, and the tokens for which the sides chose others."""

    reached: dict[int, set[int]]
    differing: dict[int, int]
    tokens: int
    """0 where an engine cannot tell its choices."""


def compare_choices(
    ours: Sequence[Tensor] | None,
    theirs: Sequence[Tensor] | None,
    prompts: Tokens,
    layers: Sequence[int],
    candidate: Side,
) -> Choices:
    """From the baseline's and the candidate's `Engine.routes`. `layers` are the routed ones, in order."""
    if ours is None or theirs is None or not any(map(len, theirs)):
        return Choices({layer: set() for layer in layers}, dict.fromkeys(layers, 0), 0)
    first, second = (torch.cat(list(routes)).sort(dim=2).values for routes in (ours, theirs))
    differing = (first != second).any(dim=2).sum(dim=0).tolist()
    # Each token's position, counted from its prompt's last.
    offsets = torch.cat(
        [torch.arange(len(routes)) + 1 - len(prompt) for prompt, routes in zip(prompts, theirs, strict=True)]
    )
    reached = {
        layer: set(ids[_counted(candidate, layer, offsets)].unique().tolist())
        for layer, ids in zip(layers, second.unbind(dim=1), strict=True)
    }
    return Choices(reached, dict(zip(layers, differing, strict=True)), len(second))


def _counted(candidate: Side, layer: int, offsets: Tensor) -> Tensor:
    """The tokens whose experts, in the candidate's formats, bear on a compared step."""
    if candidate.policy.prefill == "bf16":
        return offsets > 0
    # What the last layer makes of a prompt's earlier tokens is never read.
    return (offsets >= 0) | (layer < candidate.model.layer_count - 1)


def routing_of(choices: Choices, experts: Mapping[int, int], weighed: int) -> Routing:
    """`experts` is their number in each layer, and `weighed` that of those judged by their weights alone."""
    total, reached = sum(experts.values()), sum(map(len, choices.reached.values()))
    count, differing = choices.tokens * len(experts), sum(choices.differing.values())
    if count:
        summary = f"The compared steps reached {reached:,} of the candidate's {total:,} experts."
    else:
        summary = f"Which of the candidate's {total:,} experts ran is not known, so none counts as reached."
    if weighed:
        summary += f" Of the rest, {weighed:,} differ from the baseline's, and were judged by their weights."
    elif reached < total:
        summary += " The rest have the baseline's weights."
    if differing:
        summary += (
            f" The sides chose other experts for {differing / count:.2%} of the tokens in a layer "
            f"({differing:,} of {counted(count, 'choice')})."
        )
    elif count:
        summary += f" The sides chose the same experts in all {counted(count, 'choice')}."
    return {
        "experts": total,
        "reached": reached,
        "judged_by_weights": weighed,
        "choices": count,
        "differing": differing,
        "differing_share": differing / count if count else None,
        "by_layer": [
            {
                "layer": layer,
                "reached": len(choices.reached[layer]),
                "differing_share": choices.differing[layer] / choices.tokens if count else None,
            }
            for layer in experts
        ],
        "summary": summary,
    }
