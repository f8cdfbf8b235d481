"""Settings of `mode=trace`."""

from dataclasses import dataclass


@dataclass
class TraceSettings:
    def validate(self) -> None:
        pass
