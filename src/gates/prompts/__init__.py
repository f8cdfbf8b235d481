"""Suites and users' files -> token ids. Nothing here imports torch."""

from gates.prompts.encode import Prompt, encode_prompts

__all__ = ["Prompt", "encode_prompts"]
