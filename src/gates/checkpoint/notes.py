"""What a report must say about how a checkpoint's weights run."""

from collections import Counter
from collections.abc import Iterable, Iterator


def _count(labels: Iterable[str]) -> str:
    return ", ".join(f"{count} in {label}" for label, count in Counter(labels).most_common())


def storage_notes(
    source: str, *, rounded: Iterable[str] = (), kept: Iterable[str] = (), dequantized: Iterable[str] = ()
) -> Iterator[str]:
    """Each argument has the stored format of each such matrix."""
    if text := _count(rounded):
        yield f"{source}: matrices are rounded to bf16 ({text})."
    if text := _count(kept):
        yield f"{source}: stored codes and scales ({text}) are kept where no policy changes them."
    if text := _count(dequantized):
        yield f"{source}: matrices run dequantized to bf16 ({text}), so speed and memory are bf16's."


def not_emulated_note(source: str, what: str) -> str:
    return (
        f"{source} is meant to run with {what} quantized too. "
        "Here only the weights are, so it may do worse in use."
    )
