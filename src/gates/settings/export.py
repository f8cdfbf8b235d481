"""Settings of the export."""

from dataclasses import dataclass

from gates.common.errors import InputError


@dataclass
class ExportSettings:
    path: str | None = None
    """A new folder. On a promotion, and only then, the candidate is written there as a checkpoint."""

    def validate(self, mode: str) -> None:
        if self.path is None:
            return
        if not self.path.strip():
            raise InputError("export.path is empty. Name a new folder, or set export.path=null.")
        if mode not in ("gate", "search"):
            raise InputError(f"mode={mode} promotes no policy, so it has none to export. Remove export.path.")
