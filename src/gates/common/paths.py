"""Where the project keeps what lasts between runs."""

import os
from pathlib import Path


def cache_root() -> Path:
    if chosen := os.environ.get("GATES_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gates"
