"""The artifact check in result.json, and the routing that it finds in a mixture of experts."""

from typing import Literal

from typing_extensions import TypedDict

from gates.results.chat import CHAT_NAMES
from gates.results.check import Check
from gates.results.throughput import Timing

NAMES = (
    *CHAT_NAMES,
    *("unchecked_server_tokenizer", "unchecked_server_template", "unrecorded_ids"),
    *("tokenizer", "start_token", "chat_template", "lost_end_token", "added_end_token"),
    *("missing_tokenizer", "unknown_tokenizer", "truncation", "special_tokens", "detokenizer"),
    *("runtime_template", "unlisted_end_token", "sampling_defaults"),
    *("ignored_scales", "ignored_window", "single_experts", "longrope", "rope_type", "rope_scaling"),
    *("context", "penalties", "max_new_tokens", "float16", "fused_scales", "experts", "token_rows"),
    *("unreached_experts", "baseline_float16", "missing_logprobs", "unrecorded_paths"),
    *("fused_schemes", "model", "sampling"),
    "towers",
    "mtp",
    "unread_requests",
    "logged_requests",
    "exclusions",
    "overlapping_targets",
    "expert_names",
    "activation_order",
    "asymmetric_gptq",
    "zero_points",
    "sparsity_config",
    "unsupported_scheme",
    "missing_key",
    "mxfp4_inputs",
)
"""All that `gate.allow` may hold."""


class ArtifactDifference(TypedDict):
    """Something besides the logits of the run's prompts that can change what users get."""

    name: str
    """What `gate.allow` calls it, such as `chat_template`."""
    summary: str
    """One sentence, with both values."""


class ArtifactCheck(Check):
    differences: list[ArtifactDifference]
    allowed: list[str]
    """The names among them that `gate.allow` accepts."""


class NotRun(TypedDict):
    """In place of a check that the artifact check made needless."""

    passed: None
    decides: Literal[False]
    summary: str


class TokensNotRun(NotRun):
    first_divergence: None
    compared: Literal[0]
    matching_prompts: Literal[0]


class BatchNotRun(NotRun):
    bit_identical: None


class ThroughputNotRun(NotRun):
    timings: list[Timing]
    speedup: None
    notes: list[str]
