"""A running server as one side."""

import math
from dataclasses import dataclass

from gates.common.errors import InputError, require_one_of

KINDS = ("auto", "vllm", "sglang", "llama_cpp", "openai")


@dataclass
class ServerSettings:
    url: str | None = None
    """A running server to use as this side, with or without `/v1`."""
    model: str | None = None
    """The name that it serves the model by, where it serves several."""
    api_key_env: str | None = None
    """The environment variable that holds its key."""
    kind: str = "auto"
    """`vllm`, `sglang`, `llama_cpp`, or `openai` for a gateway. `auto` asks the server."""
    record: str | None = None
    """A file to record its answers in."""
    top_k: int = 100
    """The logprobs to ask for at each step. A server with a lower cap gives that many."""
    alone_prompts: int | None = None
    """The prompts that are sent again alone, under load and from the prefix cache: 16 by default."""
    connect_seconds: float = 5
    """How long to wait for its port to open."""
    load_seconds: float = 600
    """How long to wait while it says that it is loading."""
    timeout_seconds: float = 600
    """How long one answer may take."""
    retries: int = 6
    """How often to repeat a request after a busy server or a dropped connection."""

    def validate(self, key: str) -> None:
        require_one_of(f"{key}.kind", self.kind, KINDS)
        if self.url is None and self != ServerSettings():
            raise InputError(f"{key} describes a server, but has no URL. Set {key}.url, or remove the rest.")
        least = {"top_k": 2, "alone_prompts": 1, "timeout_seconds": 0.1}
        for name in (*least, "connect_seconds", "load_seconds", "retries"):
            value, low = getattr(self, name), least.get(name, 0)
            if value is not None and not low <= value < math.inf:
                raise InputError(f"{key}.{name}={value} is not valid. Set it to a number, {low} or more.")
