"""Says of a rejection whether its flips are near-ties or damage, and how to look further."""

import shlex
from collections.abc import Sequence

from gates.common.text import counted
from gates.results.quality import ComparedStep
from gates.results.result import Divergence, Explanation, NextStep
from gates.sides.job import Job

Flip = Divergence | ComparedStep


def explain(
    job: Job, flips: Sequence[Flip], broken_at: tuple[int, int] | None, tie_margin: float, measured: bool
) -> Explanation | None:
    """`broken_at` is the prompt and step of the first logits that were not finite."""
    if not flips and broken_at is None:
        return None
    basis = (
        f"{tie_margin:g} (gate.tie_margin, a rule of thumb: no noise floor was measured)"
        if not measured
        else f"{tie_margin:.3g} (the baseline's own noise, measured against fp32)"
    )
    explanation: Explanation = {
        "kind": "unknown",
        "sentence": "The margins of the flips could not be read, so they are not classed.",
        "tie_margin": tie_margin,
        "measured": measured,
        "next_steps": [],
    }
    damage = [flip for flip in flips if flip["kind"] == "damage"]
    widest = max(flips, key=lambda flip: abs(flip["margin"] or 0), default=None)
    point = broken_at
    if broken_at is not None:
        explanation["kind"] = "not_finite"
        explanation["sentence"] = (
            f"This is damage: the logits hold a NaN or an infinity at prompt {broken_at[0]}, "
            f"step {broken_at[1]}."
        )
    elif widest is not None:
        point, margin = (widest["prompt"], widest["step"]), abs(widest["margin"] or 0)
        if damage:
            explanation["kind"] = "damage"
            explanation["sentence"] = (
                f"This looks like damage: {len(damage):,} of {counted(len(flips), 'flip')} overturned a "
                f"margin wider than {basis}, the widest {margin:.3g} at prompt {point[0]}, step {point[1]}."
            )
        elif all(flip["kind"] == "near_tie" for flip in flips):
            explanation["kind"] = "near_tie"
            explanation["sentence"] = (
                f"This looks like a near-tie: the widest margin among {counted(len(flips), 'flip')} is "
                f"{margin:.3g}, within {basis}."
            )
    assert point is not None
    explanation["next_steps"] = _next_steps(job, point, broken_at is None)
    return explanation


def _next_steps(job: Job, point: tuple[int, int], finite: bool) -> list[NextStep]:
    def step(purpose: str, *added: str) -> NextStep:
        # A later run must not write the tokens file again, and only a strict gate can read one.
        dropped = {_key(each) for each in added} | {"expect", "resume", "gate.save_baseline_tokens"}
        if "gate" in dropped:
            dropped |= {"gate.name", "gate.baseline_tokens"}
        kept = [each for each in job.arguments if _key(each) not in dropped]
        return {"purpose": purpose, "command": shlex.join(["python", "-m", "gates", *kept, *added])}

    steps, settings = [], job.settings
    if finite and settings.gate.name == "strict":
        steps.append(step("Judge every step by its logits", "gate=quality"))
    if finite and not settings.gate.noise_floor and job.baseline.backend.name != "transformers":
        steps.append(step("Measure the noise floor", "gate.noise_floor=true"))
    traced = ("mode=trace", f"trace.prompt={point[0]}", f"trace.step={point[1]}", "trace.keep_going=true")
    return [*steps, step("Find the layer and op", *traced)]


def _key(argument: str) -> str:
    return argument.partition("=")[0].lstrip("+")
