"""Keeps OmegaConf from reading a prompt's `${...}` as an interpolation.

It checks the grammar of every string that it stores, so prompts are escaped on their way in. They are
taken out again before anything is resolved.
"""

import re


def escape(text: str) -> str:
    # Backslashes are special only right before `${`, where each pair stands for one.
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def unescape(text: str) -> str:
    return re.sub(r"(\\*)\1\\\$\{", r"\1${", text)


def escape_prompts(node: object) -> object:
    """A file's content with every `texts` in it escaped."""
    if not isinstance(node, dict):
        return node
    escaped = {key: escape_prompts(value) for key, value in node.items()}
    if isinstance(texts := node.get("texts"), list):
        escaped["texts"] = [escape(text) if isinstance(text, str) else text for text in texts]
    return escaped
