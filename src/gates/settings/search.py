"""Settings of `mode=search`."""

from dataclasses import dataclass


@dataclass
class SearchSettings:
    def validate(self) -> None:
        pass
