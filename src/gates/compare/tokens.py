"""The tokens check: both sides generate as many sequences, of equal length, with equal ids."""

from collections.abc import Sequence

import pandas as pd

from gates.common.text import counted
from gates.compare.flips import Texts, flip_kind
from gates.compare.logits import Advance, teacher_force
from gates.engines.generation import Generated
from gates.engines.protocols import Engine
from gates.results.result import Divergence, TokensCheck


def first_difference(baseline: Generated, candidate: Generated) -> int | None:
    """The first step at which the tokens differ, one side has ended, or logits are not finite."""
    for step, (first, second) in enumerate(zip(baseline.tokens, candidate.tokens, strict=False)):
        if first != second:
            return step
    if len(baseline.tokens) == len(candidate.tokens) and baseline.finite and candidate.finite:
        return None
    return min(len(baseline.tokens), len(candidate.tokens))


def find_divergences(
    baseline: Sequence[Generated], candidate: Sequence[Generated], texts: Texts
) -> list[Divergence | None]:
    """One entry for each prompt, without margins. Raises ValueError if a side lacks a sequence."""
    found: list[Divergence | None] = []
    for prompt, (_, *sides) in enumerate(zip(texts.prompts, baseline, candidate, strict=True)):
        if (step := first_difference(*sides)) is None:
            found.append(None)
            continue
        first, second = (side.tokens[step] if step < len(side.tokens) else None for side in sides)
        broke = any(not side.finite and len(side.tokens) == step for side in sides)
        found.append(
            {
                "prompt": prompt,
                "step": step,
                "reason": "not_finite" if broke else "length" if None in (first, second) else "token",
                "baseline_token": first,
                "candidate_token": second,
                "baseline_text": texts.token(first),
                "candidate_text": texts.token(second),
                "context": texts.context(prompt, step),
                "margin": None,
                "candidate_margin": None,
                "kind": None,
            }
        )
    return found


def flipped(divergences: Sequence[Divergence | None]) -> list[Divergence]:
    return [each for each in divergences if each and each["reason"] == "token"]


def margins_from_comparison(flips: Sequence[Divergence], comparison: pd.DataFrame, tie_margin: float) -> None:
    """Complete those of `flips` whose two tokens the comparison saw too."""
    steps = comparison.set_index(["prompt", "step"])
    for flip in flips:
        row = steps.loc[flip["prompt"], flip["step"]]
        seen = (row.baseline_token, row.candidate_token) == (flip["baseline_token"], flip["candidate_token"])
        if seen and row.finite:
            _set_margins(flip, float(row.margin), float(row.candidate_margin), tie_margin)


def add_margins(
    flips: Sequence[Divergence],
    engines: Sequence[Engine],
    texts: Texts,
    batch_size: int,
    tie_margin: float,
    on_progress: Advance,
) -> None:
    """Replay both sides up to each flip, and read there the logits of its two tokens."""
    prompts = [texts.prompts[flip["prompt"]] for flip in flips]
    sequences = [texts.sequences[flip["prompt"]][: flip["step"] + 1] for flip in flips]
    for forced in teacher_force(engines, prompts, sequences, batch_size):
        on_progress(len(forced.prompts))
        for row, flip in enumerate(flips[index] for index in forced.prompts):
            if flip["step"] != forced.step:
                continue
            own, other = flip["baseline_token"], flip["candidate_token"]
            baseline, candidate = (output.logits[row].double() for output in forced.outputs)
            if baseline.isfinite().all() and candidate.isfinite().all():
                margins = float(baseline[own] - baseline[other]), float(candidate[other] - candidate[own])
                _set_margins(flip, *margins, tie_margin)


def _set_margins(flip: Divergence, margin: float, candidate_margin: float, tie_margin: float) -> None:
    flip["margin"], flip["candidate_margin"] = margin, candidate_margin
    flip["kind"] = flip_kind(margin, tie_margin)


def compared_steps(baseline: Sequence[Generated], divergences: Sequence[Divergence | None]) -> list[int]:
    """For each prompt, the steps that both sides took from the same history."""
    return [
        len(generated.tokens) if each is None else each["step"] + (each["reason"] == "token")
        for generated, each in zip(baseline, divergences, strict=True)
    ]


def tokens_check(
    baseline: Sequence[Generated], divergences: Sequence[Divergence | None], decides: bool
) -> TokensCheck:
    found = [each for each in divergences if each]
    compared = sum(compared_steps(baseline, divergences))
    prompts = counted(len(divergences), "prompt")
    if found:
        summary = f"Tokens differ on {len(found)} of {prompts}; {describe(found[0])}."
    else:
        summary = f"Both sides generate the same {counted(compared, 'token')} on {prompts}."
    return {
        "passed": not found and compared > 0,
        "decides": decides,
        "summary": summary,
        "first_divergence": found[0] if found else None,
        "compared": compared,
        "matching_prompts": len(divergences) - len(found),
    }


def describe(divergence: Divergence) -> str:
    where = f"at prompt {divergence['prompt']}, step {divergence['step']}"
    if divergence["reason"] == "not_finite":
        return f"{where}, the logits are not finite"
    if divergence["reason"] == "length":
        ended = "baseline" if divergence["baseline_token"] is None else "candidate"
        return f"{where}, only the {ended} has ended"
    margin = "" if divergence["margin"] is None else f" (margin {divergence['margin']:.3g})"
    return f"{where}, {divergence['baseline_text']!r} becomes {divergence['candidate_text']!r}{margin}"
