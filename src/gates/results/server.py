"""A side that is a server, in result.json."""

from typing_extensions import TypedDict

Setting = str | bool | int | float


class ServerResult(TypedDict):
    """All but `url` and `recording` is as the server reports it."""

    kind: str
    """`vllm`, `sglang`, `llama_cpp` or `openai`."""
    version: str | None
    model: str
    """The name that it serves the model by."""
    source: str | None
    """The path or hub id that it loaded."""
    context: int | None
    """The most tokens of one request, prompt and answer together."""
    settings: dict[str, Setting]
    """The settings that it reports, under its own names."""
    top_k: int
    """The logprobs that it gave at each step."""
    url: str
    """Without a user or password."""
    recording: str | None
    """The file that stood in for it."""
