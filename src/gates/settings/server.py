"""A running server as one side."""

from dataclasses import dataclass

from gates.common.errors import InputError, require_one_of

KINDS = ("auto", "vllm", "sglang", "llama_cpp", "openai")


@dataclass
class ServerSettings:
    url: str | None = None
    model: str | None = None
    """The name that it serves the model by, where it serves several."""
    api_key_env: str | None = None
    """The environment variable that holds its key."""
    kind: str = "auto"
    record: str | None = None
    """A file to save its generations and logprobs in."""

    def validate(self, key: str) -> None:
        require_one_of(f"{key}.kind", self.kind, KINDS)
        if self.url is None and self != ServerSettings():
            raise InputError(f"{key} describes a server, but has no URL. Set {key}.url, or remove the rest.")
