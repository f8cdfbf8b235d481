"""Suites and users' files -> token ids. Nothing here imports torch."""

from gates.prompts.encode import Prompt, encode_prompts
from gates.prompts.request import Request
from gates.prompts.template import is_templated, rendered, tokens_of

__all__ = ["Prompt", "Request", "encode_prompts", "is_templated", "rendered", "tokens_of"]
