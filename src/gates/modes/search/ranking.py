"""Orders all changes by harm for each byte saved, and finds how far down that order a mix can go."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from gates.modes.search.space import Changes, Site

# Each further try is another chance to fit the search prompts by luck.
MOST_SKIPS = 3


class Choice(NamedTuple):
    format: str
    saved: int
    harm: float
    """The KL that it is estimated to add. 0 only where it changes no value."""


class Move(NamedTuple):
    cost: float
    """Harm for each byte, both counted from the matrix's last move."""
    matrix: Site
    format: str


def rank_moves(choices: Mapping[Site, Sequence[Choice]]) -> list[Move]:
    """Each matrix moves along the lower convex hull of its choices, so its moves stay in their order."""
    moves = []
    for matrix, options in choices.items():
        saved, harm, cost = 0, 0.0, 0.0
        while steps := [
            ((each.harm - harm) / (each.saved - saved), -each.saved, each)
            for each in options
            if each.saved > saved
        ]:
            slope, _, (name, saved, harm) = min(steps)
            cost = max(cost, slope)
            moves.append(Move(cost, matrix, name))
    return sorted(moves, key=lambda move: move.cost)


def descend(moves: Sequence[Move], accepts: Callable[[Changes], bool]) -> None:
    """Offer mixes to `accepts`. Each that it accepts is smaller than the one before.

    The moves that change no value come first, as one. Then a bisection finds the first move that breaks the
    gate. That matrix is left as it is, and the search goes on with the others.
    """
    taken = [move for move in moves if move.cost == 0]
    rest = [move for move in moves if move.cost > 0]
    if not accepts(_changes(taken)):
        return
    for skips in range(MOST_SKIPS + 1):
        count = _longest_prefix(taken, rest, accepts, from_start=skips > 0)
        if count == len(rest):
            return
        taken += rest[:count]
        rest = [move for move in rest[count:] if move.matrix != rest[count].matrix]


def _longest_prefix(
    taken: list[Move], rest: list[Move], accepts: Callable[[Changes], bool], from_start: bool
) -> int:
    """`from_start` tries 1, 3, 7... moves first, which is quicker where few will fit."""
    good, bad = 0, len(rest) + 1
    while bad - good > 1:
        count = min(2 * good + 1, len(rest)) if from_start and bad > len(rest) else (good + bad) // 2
        if accepts(_changes(taken + rest[:count])):
            good = count
        else:
            bad = count
    return good


def _changes(moves: Sequence[Move]) -> Changes:
    return {move.matrix: move.format for move in moves}
