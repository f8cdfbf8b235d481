"""How to serve what a run promoted: a checkpoint that it wrote, or the model itself through the plug-in."""

from typing_extensions import TypedDict

RECORD_FILE = "gates_verdict.json"


class ServeCommands(TypedDict):
    serve_command: str
    gate_command: str
    """Both are whole command lines, quoted for a POSIX shell."""


class Export(ServeCommands):
    path: str
    fingerprint: str
    """The one that a run on the folder records for that side."""
    bytes: int
    """Of its tensors."""
    formats: dict[str, int]
    """The number of matrices in each format, as the policy counts them."""
