"""Experts that no compared step reached are judged by their weights, against those that were reached."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from gates.engines.engine import Engine
from gates.engines.protocols import ByExpert, Tokens
from gates.results.artifact import UNCHECKED, ArtifactDifference

FAR = 3
"""Times the median error. One format gives the experts of a layer nearly the same error."""
ROUNDING = 2**-8
"""The most that rounding to bf16 gives."""
DESTROYED = 0.5
"""Past this, an expert that ran is not excused either: a few steps weigh little in a mean."""


class ExpertFindings(NamedTuple):
    differences: list[ArtifactDifference]
    notes: list[str]


class _Outlier(NamedTuple):
    error: float
    usual: float
    layer: int
    expert: int
    tensor: str


def compare_experts(
    baseline: Engine, candidate: Engine, prompts: Tokens, sequences: Tokens
) -> ExpertFindings:
    """`sequences` holds each prompt's compared tokens."""
    originals, experts = baseline.experts(), candidate.experts()
    errors = {
        (layer, name): _errors(originals[layer][name], stack)
        for layer, stacks in experts.items()
        for name, stack in stacks.items()
    }
    if not any(each.any() for each in errors.values()):
        return ExpertFindings([], [])
    reached = candidate.reached_experts(prompts, sequences)
    outliers, unreached, blind = [], set(), set()
    for (layer, name), found in errors.items():
        ran: Collection[int] = reached.get(layer, ())
        usual = found[[expert for expert in range(len(found)) if expert in ran or not ran]].median().item()
        limit = max(FAR * usual, ROUNDING)
        for expert, error in enumerate(found.tolist()):
            if error > (max(limit, DESTROYED) if expert in ran else limit):
                outliers.append(_Outlier(error, usual, layer, expert, name))
            if expert not in ran:
                unreached.add((layer, expert))
                if limit >= 1:  # Zeros in its place would pass.
                    blind.add((layer, expert))
    total = len({(layer, expert) for (layer, _), found in errors.items() for expert in range(len(found))})
    note = f"The compared steps reached {total - len(unreached)} of the candidate's {total} experts."
    if unreached:
        note += f" The other {len(unreached)} were compared by their weights alone."
    differences = [_far_off(outliers)] if outliers else []
    if blind:
        summary = (
            f"No compared step reached {len(blind)} of the experts, and the weights of all differ too much "
            "from the baseline's to tell a broken one. Use more prompts, of more kinds."
        )
        differences.append({"name": UNCHECKED, "summary": summary})
    return ExpertFindings(differences, [note])


def _errors(originals: ByExpert, stack: ByExpert) -> Tensor:
    """Relative L2. A nearly empty expert is measured by the usual size, since it may share their scale."""
    pairs = ((originals[each], stack[each]) for each in range(len(stack)))
    distances = torch.stack([torch.dist(one.to(other.device), other) for one, other in pairs]).cpu()
    sizes = torch.stack([originals[each].norm() for each in range(len(stack))]).cpu()
    return torch.where(distances > 0, distances / sizes.clamp(min=sizes.median()), 0)


def _far_off(outliers: list[_Outlier]) -> ArtifactDifference:
    worst, count = max(outliers), len({(each.layer, each.expert) for each in outliers})
    others = f", and {count - 1} more of the experts are as far out of line" if count > 1 else ""
    return {
        "name": "experts",
        "summary": f"Expert {worst.expert} of layer {worst.layer} is {worst.error:.1%} from the baseline's "
        f"in {worst.tensor}, against {worst.usual:.1%} for the experts that the prompts reached{others}.",
    }
