"""Text and numbers as every report prints them."""

import re

MIB, GIB = 2**20, 2**30
MISSING = "-"

# Controls but tab and newline, the marks that reorder or break a line, surrogates, and what XML forbids.
_UNSAFE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufeff\ufffe\uffff]"
)


def visible(text: str) -> str:
    """Spell out each character that a terminal would obey, or that a file format cannot hold."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def one_line(text: str) -> str:
    return visible(text).replace("\n", "\\n").replace("\t", "\\t")


def quoted(text: str) -> str:
    """In quotes, so that a token's spaces show, and so that public reports can leave the text out."""
    return '"' + one_line(text.replace("\\", "\\\\").replace('"', '\\"')) + '"'


def tail(text: str, length: int) -> str:
    return text if len(text) <= length else "…" + text[-length:]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def number(value: float | None) -> str:
    if value is None:
        return MISSING
    if abs(value) >= 1000:
        return f"{value:,.0f}" if abs(value) < 1e7 else f"{value:.2e}"
    return f"{value:.2e}" if 0 < abs(value) < 0.01 else f"{value:.3g}".replace("1e+03", "1,000")


def percent(share: float | None, digits: int = 2) -> str:
    return MISSING if share is None else f"{share:.{digits}%}"


def times(ratio: float | None) -> str:
    return MISSING if ratio is None else f"{ratio:.2f}×"


def size(count: int | None) -> str:
    if count is None:
        return MISSING
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count >= 2**power:
            return f"{count / 2**power:.{2 if unit == 'GiB' else 1}f} {unit}"
    return f"{count} B"


def ranges(indices: list[int]) -> str:
    """`[0, 1, 2, 5]` -> `0-2, 5`."""
    runs: list[list[int]] = []
    for index in sorted(indices):
        if runs and index == runs[-1][-1] + 1:
            runs[-1].append(index)
        else:
            runs.append([index])
    return ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
