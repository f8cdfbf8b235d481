"""What decides the verdict."""

from dataclasses import dataclass

from gates.errors import require_one_of


@dataclass
class GateSettings:
    name: str = "strict"
    """`strict` decides by tokens and batch, `quality` by quality and batch."""

    def validate(self) -> None:
        require_one_of("gate.name", self.name, ("strict", "quality"))
