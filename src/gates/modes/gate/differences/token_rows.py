"""Rows of the embedding and the head that no prompt reaches are judged by their weights."""

import re
from collections.abc import Iterator

import torch
from torch import Tensor

from gates.common.progress import progress
from gates.common.text import counted, quoted
from gates.compare.divergence import Texts
from gates.modes.gate.observations import SideRecord
from gates.results.artifact import ArtifactDifference

FAR = 5
"""Times the error that nine in ten of the reached rows stay within."""
LEAST_ERROR = 0.05
"""No smaller error is a fault, even where the reached rows are exact."""
OTHER_BASIS = 0.5
"""Reached rows that are this far off still give good logits only if all rows were rotated or rescaled."""
EMPTY = 0.1
"""A row with less than this share of the norm that it should have holds nothing."""
_PLACEHOLDER = re.compile(r"[<\[].*(reserved|unused|pad).*[>\]]", re.IGNORECASE)
_SLAB = 4096


def row_differences(
    baseline: SideRecord, candidate: SideRecord, texts: Texts
) -> Iterator[ArtifactDifference]:
    original, changed = baseline.side.model, candidate.side.model
    if changed is original:
        return
    width = min(original.vocab_size, changed.vocab_size)
    reached = {token for tokens in (*texts.prompts, *texts.sequences) for token in tokens}
    names = {token: name for name, token in original.vocabulary().items()}
    # Rows of padding have no token, and converters are free to fill them and the placeholders otherwise.
    used = [token in names and not _PLACEHOLDER.fullmatch(names[token]) for token in range(width)]
    trained = torch.tensor(used) if names else torch.ones(width, dtype=torch.bool)
    known = torch.tensor(sorted(token for token in reached if token < width))
    with progress("Comparing the embeddings"):
        for table, ours, theirs in zip(
            ("embedding", "head"), baseline.engine.token_rows(), candidate.engine.token_rows(), strict=True
        ):
            norms = _norms(ours[:width])
            # A token that the embedding never learned has no row worth keeping in the head either.
            trained &= norms > EMPTY * norms.median()
            wrong = (wrong_rows(ours[:width], theirs[:width], known) & trained).nonzero().flatten().tolist()
            if wrong:
                first = f"{wrong[0]} {quoted(names[wrong[0]])}" if names else wrong[0]
                yield {
                    "name": "token_rows",
                    "summary": f"The candidate's {table} is far from the baseline's for "
                    f"{counted(len(wrong), 'token')}, first {first}, where the prompts' tokens are close.",
                }
                return


def wrong_rows(ours: Tensor, theirs: Tensor, reached: Tensor) -> Tensor:
    """[rows] bool: the rows that are out of line with the `reached` ones, which the logits vouch for."""
    norms, other_norms = _norms(ours), _norms(theirs)
    sizes = norms.clamp(min=norms.median())  # a small row may share its scale with the others
    gaps = [
        (a.float() - b.float()).norm(dim=1)
        for a, b in zip(ours.split(_SLAB), theirs.split(_SLAB), strict=True)
    ]
    errors, least = torch.cat(gaps) / sizes, LEAST_ERROR
    scaled = other_norms / (other_norms / norms)[reached].nanmedian()
    if errors[reached].median() > OTHER_BASIS:  # a folded rotation changes every row, but not its norm
        errors, least = (scaled - norms).abs() / sizes, OTHER_BASIS
    limit = max(FAR * float(errors[reached].quantile(0.9)), least)
    return (errors > limit) | (scaled < EMPTY * norms)


def _norms(rows: Tensor) -> Tensor:
    return torch.cat([slab.float().norm(dim=1) for slab in rows.split(_SLAB)])
