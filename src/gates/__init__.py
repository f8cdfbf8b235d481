"""Decides whether a cheaper way to store or multiply an LLM's weights may ship."""

__version__ = "0.1.0"
