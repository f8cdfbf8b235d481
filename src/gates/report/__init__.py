"""Results -> terminal, JSON, CSV, JUnit, Markdown and HTML. Nothing here imports torch."""

from gates.report.progress import progress

__all__ = ["progress"]
