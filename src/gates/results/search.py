"""The `search` section of result.json, and the policy file of its winner."""

from dataclasses import asdict
from typing import Literal, NotRequired, cast

import yaml
from typing_extensions import TypedDict

from gates.results.quality import NoiseFloor
from gates.results.result import Explanation, Gates, PromptResult, Verdict
from gates.results.routing import Routing
from gates.settings.policy import ROUTED_ROLES
from gates.settings.side import SideSettings

Outcome = Literal["found", "failed_confirmation", "nothing_smaller"]


class Size(TypedDict):
    bytes_held: int
    bytes_read: int
    """In one decode step."""


class Probe(TypedDict):
    """One evaluation: a role in some layers, or the head, changed alone."""

    role: str
    layers: list[int]
    """Empty for the head."""
    formats: list[str]
    """One for each layer, or the head's."""
    mean_kl: float | None
    """With the rounding floor still in it. None where logits were not finite."""


class Trial(Size):
    """One evaluation: a whole mix, on all search prompts."""

    formats: dict[str, int]
    """The number of matrices in each format."""
    mean_kl: float | None
    top1_agreement: float | None
    within_limits: bool
    accepted: bool
    """It is within the limits by the margin."""
    problems: list[str]


class FoundPolicy(TypedDict):
    """The keys of a policy file."""

    weights: dict[str, str]
    layers: dict[str, dict[str, str]]
    head: str
    kernels: str
    prefill: str
    activations: NotRequired[str]
    kv_cache: NotRequired[str]
    for_export: NotRequired[bool]
    checkpoint: str | None
    device: str | None


class Confirmation(TypedDict):
    """A gate run's keys. Its prompt i is the input's prompt `held_out_prompts[i]`."""

    verdict: Verdict
    summary: str
    gates: Gates
    prompts: list[PromptResult]
    tokens_compared: int
    explanation: NotRequired[Explanation]
    noise_floor: NotRequired[NoiseFloor]
    routing: NotRequired[Routing]


class Winner(Size):
    policy: FoundPolicy
    trial: int
    """Its index in `trials`."""
    path: str
    """Of its policy file, in the run's folder."""


class Search(TypedDict):
    outcome: Outcome
    minimize: str
    budget: int
    evaluations: int
    out_of_budget: bool
    """The search would have gone on."""
    search_prompts: list[int]
    """Indices into the input. A repeated prompt is in neither list."""
    held_out_prompts: list[int]
    baseline: Size
    rounding_floor: float | None
    """The mean KL that any change of bits brings. It took one evaluation, unless it is None."""
    probes: list[Probe]
    trials: list[Trial]
    winner: Winner | None
    confirmation: Confirmation | None


POLICY_FILE = "search_policy.yaml"
REJECTED_FILE = "search_rejected.yaml"
PLOT_FILE = "search.svg"
SEARCH_FILES = (POLICY_FILE, REJECTED_FILE, PLOT_FILE)


def found_policy(side: SideSettings) -> FoundPolicy:
    """The settings of `side` that a policy file holds."""
    keys = {key: value for key, value in asdict(side).items() if key in FoundPolicy.__annotations__}
    if not side.for_export:
        del keys["for_export"]
    if side.weights.expert_down is None:  # the model has no experts
        keys["weights"] = {role: name for role, name in keys["weights"].items() if role not in ROUTED_ROLES}
    return cast(FoundPolicy, keys | {"layers": {str(layer): each for layer, each in side.layers.items()}})


def policy_yaml(policy: FoundPolicy) -> str:
    keys = {key: value for key, value in policy.items() if value is not None}
    keys["layers"] = {int(layer): roles for layer, roles in policy["layers"].items()}
    return yaml.safe_dump(keys, sort_keys=False, default_flow_style=None, width=110)


def bytes_of(size: Size, minimize: str) -> int:
    return size["bytes_held"] if minimize == "held" else size["bytes_read"]
