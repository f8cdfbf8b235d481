"""Experts that no compared step reached are judged by their weights, against those that were reached."""

import math
import operator
from collections.abc import Collection, Mapping
from statistics import median_low
from typing import NamedTuple

import torch
from torch import Tensor

from gates.common.progress import progress
from gates.compare.routing import compare_choices, routing_of
from gates.engines.protocols import ByExpert
from gates.modes.gate.observations import Observations
from gates.results.artifact import ArtifactDifference
from gates.results.routing import Routing
from gates.sides.loading import batch_width

FAR = 3
"""Times the median error. One format gives the experts of a layer nearly the same error: in
granite-3.1-1b-a400m-instruct, the worst had 1.26 times the median in `int4`, and a router's row 1.77."""
ROUNDING = 2**-8
"""The most that rounding to bf16 gives."""
DESTROYED = 0.5
"""Past this, an expert that ran is not excused either: a few steps weigh little in a mean."""


class ExpertFindings(NamedTuple):
    differences: list[ArtifactDifference]
    routing: Routing | None
    """None for a model without experts."""


class _Outlier(NamedTuple):
    error: float
    usual: float
    layer: int
    expert: int
    tensor: str


def compare_experts(seen: Observations) -> ExpertFindings:
    engines = [record.engine for record in seen.records]
    originals, experts = (engine.experts() for engine in engines)
    if not experts:
        return ExpertFindings([], None)
    prompts, width = seen.outputs.texts.prompts, batch_width(seen.job, engines)
    compared = [
        tokens[:count] for tokens, count in zip(seen.outputs.texts.sequences, seen.steps, strict=True)
    ]
    with progress("Comparing the routing"):
        ours, theirs = (
            each.routes.routes(compared) if each.routes else each.engine.routes(prompts, compared, width)
            for each in seen.records
        )
    choices = compare_choices(ours, theirs, prompts, sorted(experts), seen.job.candidate)
    with progress("Comparing the experts' weights"):
        errors = {
            (layer, name): relative_errors(originals[layer][name], stack)
            for layer, stacks in experts.items()
            for name, stack in stacks.items()
            if not _shared(originals[layer][name], stack)
        }
        differences, weighed = judge_experts(errors, choices.reached)
    counts = {layer: len(next(iter(experts[layer].values()))) for layer in sorted(experts)}
    return ExpertFindings(differences, routing_of(choices, counts, weighed))


def judge_experts(
    errors: Mapping[tuple[int, str], Tensor], reached: Mapping[int, Collection[int]]
) -> tuple[list[ArtifactDifference], int]:
    """What is wrong, and the number of experts that differ but never ran. `errors` is by layer and tensor."""
    outliers, weighed, blind = [], set(), set()
    for (layer, name), on_device in errors.items():
        found, ran = on_device.tolist(), reached[layer]
        usual = median_low(error for expert, error in enumerate(found) if expert in ran or not ran)
        limit = max(FAR * usual, ROUNDING)
        for expert, error in enumerate(found):
            if error > (max(limit, DESTROYED) if expert in ran else limit):
                outliers.append(_Outlier(error, usual, layer, expert, name))
            if error and expert not in ran:
                weighed.add((layer, expert))
                if limit >= 1:  # Zeros in its place would pass.
                    blind.add((layer, expert))
    differences = [_far_off(outliers)] if outliers else []
    if blind:
        summary = (
            f"No compared step reached {len(blind)} of the experts, and the weights of all differ too much "
            "from the baseline's to tell a broken one. Use more prompts, of more kinds."
        )
        differences.append({"name": "unreached_experts", "summary": summary})
    return differences, len(weighed)


def _shared(originals: ByExpert, stack: ByExpert) -> bool:
    """Sequences that widen an expert on demand are equal where they read the same weights."""
    if isinstance(originals, list) and isinstance(stack, list):
        return all(map(operator.is_, originals, stack))
    return originals is stack if isinstance(originals, Tensor) else originals == stack


def relative_errors(originals: ByExpert, stack: ByExpert) -> Tensor:
    """Each expert's relative L2, on the candidate's device, so that the host never waits.

    A nearly empty expert is measured by the usual size, since it may share their scale.
    """
    norms = []
    for expert in range(len(stack)):
        other = stack[expert]
        one = originals[expert].to(other.device, torch.float32)
        norms += [(other - one).norm(), one.norm()]
    distances, sizes = torch.stack(norms).view(-1, 2).T
    errors = torch.where(distances == 0, 0, distances / sizes.clamp(min=sizes.median()))
    return errors.nan_to_num(math.inf, math.inf)


def _far_off(outliers: list[_Outlier]) -> ArtifactDifference:
    worst, count = max(outliers), len({(each.layer, each.expert) for each in outliers})
    others = f", and {count - 1} more of the experts are as far out of line" if count > 1 else ""
    return {
        "name": "experts",
        "summary": f"Expert {worst.expert} of layer {worst.layer} is {worst.error:.1%} from the baseline's "
        f"in {worst.tensor}, against {worst.usual:.1%} for the experts that the prompts reached{others}.",
    }
