"""Parts the prompts into those that the search sees and those that confirm its winner."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gates.common.errors import InputError

# Fewer give no sampling error to set a margin by.
LEAST_SEARCHED = 2


class Split(NamedTuple):
    """Indices into the prompts."""

    searched: list[int]
    held_out: list[int]


def split_prompts(texts: Sequence[str], share: float) -> Split:
    """Held-out prompts are evenly spaced. Of those that differ only in case or spaces, the first is kept."""
    distinct: dict[str, int] = {}
    for index, text in enumerate(texts):
        distinct.setdefault("".join(text.casefold().split()), index)
    split = Split([], [])
    for place, index in enumerate(distinct.values()):
        held_out = math.floor((place + 1) * share) > math.floor(place * share)
        (split.held_out if held_out else split.searched).append(index)
    if len(split.searched) < LEAST_SEARCHED or not split.held_out:
        raise InputError(
            f"A search needs {LEAST_SEARCHED} distinct prompts to search on and 1 to confirm on, but "
            f"search.held_out={share:g} leaves {len(split.searched)} and {len(split.held_out)}. "
            "Give more prompts, as with prompts=large."
        )
    return split
