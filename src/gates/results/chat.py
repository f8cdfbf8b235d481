"""The check of a server's chat endpoint in result.json."""

from typing_extensions import TypedDict

from gates.results.check import Check

CHAT_NAMES = (
    *("chat_refused", "tools_refused", "schema_refused", "stream_refused"),
    *("added_text", "lost_text", "stop_strings", "reasoning_parser", "reasoning_field"),
    *("stream_text", "stream_tool_calls", "stream_finish"),
    *("temperature", "top_k", "top_p", "hidden_cut", "hidden_penalty", "seed", "tail"),
    *("sampling_defaults", "length_cap", "default_length"),
    *("tool_parser", "tool_calls", "tool_arguments", "response_format"),
    *("unchecked_chat_ids", "unchecked_length", "unrecorded_chat"),
)
"""The names of its differences, for `gate.allow`. It shares `penalties` with the artifact check."""


class ChatDifference(TypedDict):
    name: str
    """What `gate.allow` calls it."""
    summary: str
    command: str | None
    """A curl command that repeats the request. Its body is in a private file, and its key in a variable."""


class ChatStatistic(TypedDict):
    """One statistical test."""

    name: str
    estimate: float
    """A ratio to what was expected, or a share of the samples."""
    samples: int
    score: float
    """A healthy server reaches this score with a probability of at most exp(-score)."""
    limit: float


class ChatRate(TypedDict):
    """How often the requests with tools or a schema had one outcome."""

    name: str
    requests: int
    candidate: int
    baseline: int | None


class ChatCheck(Check):
    differences: list[ChatDifference]
    allowed: list[str]
    """The names among them that `gate.allow` accepts."""
    not_exercised: list[str]
    """What no request could show, and neither the run's requests nor the baseline need."""
    requests: int
    """The number sent to the candidate."""
    length_tried: int | None
    """The tokens of the longest answer that was asked for."""
    statistics: list[ChatStatistic]
    rates: list[ChatRate]
