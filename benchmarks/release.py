"""The measurements behind `gate=release`. What follows the options is overrides, as for `python -m gates`.

`steps` saves the KL of every step for several candidates, and prints the gate's verdict on each.
`search` runs a search, and writes its reports.
`fault` runs the gate on a candidate whose rotary positions stop advancing at some depth.
"""

import argparse
import dataclasses
import json
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import torch

from benchmarks.common import CONF, parser, read_yaml
from gates import report
from gates.compare.logits import compare_pairs
from gates.config.app import App
from gates.engines.engine import Engine
from gates.engines.native.session import NativeSession
from gates.launch.modes import run
from gates.modes.gate.checks.answers import answer_figures
from gates.modes.gate.checks.release import release_check
from gates.report import outcome
from gates.settings.policy import ROLES
from gates.settings.run import Settings
from gates.sides.job import open_job
from gates.sides.side import Side

MORE_PROMPTS = Path(__file__).with_name("release_prompts.txt")


def settings_of(*overrides: str) -> Settings:
    fixed = ["gate=release", "gate.throughput.enabled=false", "gate.cache_baseline=false"]
    return App().plan([*fixed, *overrides], multirun=False).tasks[0].settings


def overrides_of(candidate: str) -> list[str]:
    """A shipped policy, or a format for all four roles. The head is packed, which changes no logit."""
    if (CONF / f"policy/{candidate}.yaml").is_file():
        return [f"policy={candidate}"]
    return ["policy=lossless", *(f"policy.weights.{role}={candidate}" for role in ROLES)]


def save_steps(candidates: list[str], overrides: list[str], more: list[str], path: Path) -> None:
    settings = settings_of(*(["prompts=large"] if more else []), *overrides)
    in_suite = len(settings.prompts.texts) if more else None
    settings.prompts.texts += more
    job = open_job(settings, path.parent)
    baseline, prompts, frames = job.baseline.engine(), job.prompt_tokens, []
    answers = [each.tokens for each in baseline.generate(prompts, settings.generation, job.model.end_tokens)]
    for name in candidates:
        engine = dataclasses.replace(job.candidate, policy=settings_of(*overrides_of(name)).policy).engine()
        width, ends = settings.generation.batch_size, job.model.end_tokens
        (steps,) = compare_pairs([(baseline, engine)], prompts, answers, width, ends=ends)
        suite = steps[steps.prompt < (in_suite or len(prompts))]
        check = release_check(suite, prompts, settings.gate.release.max_mean_kl or 0, steps.finite.all())
        print(f"{job.model.name} {name}, {engine.bytes_held / 2**20:.1f} MiB: {check['summary']}", flush=True)
        print(*(f"  {each['name']} {each['value']:.2g}" for each in answer_figures(suite, 0)), flush=True)
        frames.append(
            steps[["prompt", "step", "kl", "finite"]].assign(
                flipped=steps.baseline_token != steps.candidate_token,
                prompt_tokens=[len(prompts[index]) for index in steps.prompt],
                model=Path(job.model.name).name,
                suite=settings.prompts.name,
                candidate=name,
                bytes_held=engine.bytes_held,
            )
        )
        pd.concat(frames).to_parquet(path)


def search(overrides: list[str], more: list[str], folder: Path) -> None:
    settings = settings_of("mode=search", *overrides)
    settings.prompts.texts += more
    folder.mkdir(exist_ok=True)
    result = run(settings, folder)
    report.write_run(result, folder)
    print(f"{outcome.outcome(result).text}: {result['summary']}")


def gate_with_fault(depth: int, overrides: list[str], path: Path) -> None:
    load = Side.load

    def faulty(side: Side) -> Engine:
        engine = load(side)
        assert isinstance(engine, Engine)
        open_session = engine.open

        def opening(*arguments: object) -> NativeSession:
            session = open_session(*arguments)  # type: ignore[arg-type]
            assert isinstance(session, NativeSession)
            for table in session.angles.of(0):
                table[depth + 1 :] = table[depth : depth + 1].clone()
            return session

        if side.name == "candidate":
            engine.open = opening  # type: ignore[method-assign, assignment]
        return engine

    with patch.object(Side, "load", faulty):
        result = run(settings_of(*overrides), path.parent)
    print(f"{outcome.outcome(result).text}: {outcome.headline(result)}. {result['summary']}")
    path.write_text(json.dumps(result))


@torch.no_grad()
def main() -> None:
    arguments: argparse.ArgumentParser = parser(__doc__)
    arguments.add_argument("task", choices=["steps", "search", "fault"])
    arguments.add_argument("--name", required=True, help="of the file to write, without its extension")
    arguments.add_argument("--candidates", default="block_fp8,nvfp4", help="policies and formats")
    arguments.add_argument("--more-prompts", action="store_true", help="add 64 prompts to the suite")
    arguments.add_argument("--depth", type=int, default=2000, help="the last position that is right")
    given, overrides = arguments.parse_known_args()
    given.out.mkdir(parents=True, exist_ok=True)
    more = []
    if given.more_prompts:
        more = (
            read_yaml(CONF / "prompts/default.yaml")["texts"] + MORE_PROMPTS.read_text("utf-8").splitlines()
        )
    if given.task == "search":
        search(overrides, more, given.out / given.name)
    elif given.task == "steps":
        path = given.out / f"{given.name}.parquet"
        save_steps(given.candidates.split(","), overrides, more, path)
    else:
        gate_with_fault(given.depth, overrides, given.out / f"{given.name}.json")


if __name__ == "__main__":
    main()
