"""Judges whole mixes on the search prompts, by the gate's own figures."""

from collections import Counter

import numpy as np
import pandas as pd
import torch

from gates.common.progress import progress
from gates.compare.logits import Tokens, compare, teacher_force
from gates.compare.quality import quality_metrics, top_k_check
from gates.engines.protocols import Engine
from gates.modes.search.budget import Budget
from gates.modes.search.margin import narrow_metrics, narrow_steps
from gates.modes.search.replay import replaying
from gates.modes.search.space import Changes, Space, size_of
from gates.results.result import Metric
from gates.results.search import Trial
from gates.sides.job import Job


class Trials:
    """`job` holds the search prompts alone, and `answers` are the baseline's to them."""

    def __init__(
        self, job: Job, space: Space, baseline: Engine, answers: Tokens, held_out: int, budget: Budget
    ) -> None:
        self.done: list[Trial] = []
        self.best: tuple[int, Changes] | None = None
        """The smallest accepted mix, with its index in `done`."""
        self._job, self._space, self._answers = job, space, answers
        self._held_out, self._budget = held_out, budget
        self._size_to_beat = space.size(baseline)
        self._steps = sum(map(len, answers))
        self._baseline = replaying(baseline, self._steps * job.model.vocab_size * torch.float32.itemsize)
        self._leads: np.ndarray | None = None

    def accepts(self, changes: Changes) -> bool:
        """A mix that is no smaller than the baseline is let through untried, as a step to smaller ones."""
        engine = self._space.engine(changes)
        size = self._space.size(engine)
        if size >= self._size_to_beat:
            return True
        self._budget.spend()
        settings = self._job.settings
        with progress(f"Trial {len(self.done) + 1}: {size / 2**20:,.1f} MiB", self._steps) as advance:
            comparison = compare(
                self._baseline,
                engine,
                self._job.prompt_tokens,
                self._answers,
                settings.generation.batch_size,
                settings.gate.top_k.k or 1,
                advance,
            )
        metrics = quality_metrics(comparison, settings.gate.quality)
        values = {metric["name"]: metric["value"] for metric in metrics}
        failures = self._failures(comparison, metrics)
        problems = failures or self._too_narrow(comparison, metrics)
        self.done.append(
            {
                **size_of(engine),
                "formats": dict(Counter(each.format for each in engine.placements if each.phase == "decode")),
                "mean_kl": values["mean_kl"],
                "top1_agreement": values["top1_agreement"],
                "within_limits": not failures,
                "accepted": not problems,
                "problems": problems,
            }
        )
        if not problems:
            self.best, self._size_to_beat = (len(self.done) - 1, changes), size
        return not problems

    def _failures(self, comparison: pd.DataFrame, metrics: list[Metric]) -> list[str]:
        gate = self._job.settings.gate
        if not comparison.finite.all():
            return ["logits are not finite"]
        if gate.name == "strict":
            flips = int((comparison.baseline_token != comparison.candidate_token).sum())
            failures = [f"{flips:,} of {len(comparison):,} tokens differ"] if flips else []
        else:
            failures = [
                f"{each['label']} {each['value']:.4g} is past {each['limit']:g}"
                for each in metrics
                if not each["passed"]
            ]
        if gate.top_k.k and not top_k_check(comparison, gate.top_k)["passed"]:
            failures.append(f"the top-{gate.top_k.k} check fails")
        return failures

    def _too_narrow(self, comparison: pd.DataFrame, metrics: list[Metric]) -> list[str]:
        margin = self._job.settings.search.margin
        if self._job.settings.gate.name == "quality":
            return narrow_metrics(metrics, comparison, margin, self._held_out)
        if self._leads is None:
            self._leads = self._read_leads()
        return narrow_steps(comparison, self._leads, margin) if margin else []

    def _read_leads(self) -> np.ndarray:
        """The baseline's best logit less its second best, by prompt and step."""
        prompts, batch_size = self._job.prompt_tokens, self._job.settings.generation.batch_size
        places, best = [], []
        for forced in teacher_force([self._baseline], prompts, self._answers, batch_size):
            places += [(prompt, forced.step) for prompt in forced.prompts]
            best.append(forced.outputs[0].logits.topk(2).values)
        first, second = torch.cat(best).double().cpu().numpy().T
        return (first - second)[sorted(range(len(places)), key=places.__getitem__)]
