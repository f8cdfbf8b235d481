"""The count of evaluations. Whatever runs a policy that the search has made spends one first."""

from dataclasses import dataclass


class OutOfBudget(Exception):
    pass


@dataclass
class Budget:
    limit: int
    spent: int = 0

    @property
    def left(self) -> int:
        return self.limit - self.spent

    def spend(self) -> None:
        if not self.left:
            raise OutOfBudget
        self.spent += 1
