"""Judges whole mixes on the search prompts, by the gate's own figures."""

from collections import Counter
from collections.abc import Iterator
from typing import cast

import numpy as np
import pandas as pd
import torch

from gates.common.progress import progress
from gates.common.text import MIB
from gates.compare.divergence import Texts, find_divergences, flipped, margins_from_comparison
from gates.compare.logits import compare_pairs
from gates.engines.devices import free_bytes
from gates.engines.engine import Engine
from gates.engines.protocols import Generated, Scored, Scorer, Tokens
from gates.modes.gate.checks import judge_outputs
from gates.modes.gate.observations import Outputs
from gates.modes.search.margin import narrow_metrics, narrow_release, narrow_steps
from gates.modes.search.space import Budget, Changes, Space, size_of
from gates.results.quality import QualityCheck
from gates.results.result import Gates, failures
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
        gate, batch_size = self._job.settings.gate, self._job.settings.generation.batch_size
        with progress(f"Trial {len(self.done) + 1}: {size / MIB:,.1f} MiB", self._steps) as advance:
            pair, prompts = (self._baseline, engine), self._job.prompt_tokens
            (comparison,) = compare_pairs(
                [pair],
                prompts,
                self._answers,
                batch_size,
                gate.top_k.k or 1,
                advance,
                self._job.model.end_tokens,
            )
        gates = judge_outputs(self._outputs(comparison), gate)
        quality, failed = cast(QualityCheck, gates["quality"]), failures(gates)
        problems = failed or self._too_narrow(comparison, gates)
        self.done.append(
            {
                **size_of(engine),
                "formats": dict(Counter(each.format for each in engine.placements if each.phase == "decode")),
                "mean_kl": quality["mean_kl"],
                "top1_agreement": quality["top1_agreement"],
                "within_limits": not failed,
                "accepted": not problems,
                "problems": problems,
            }
        )
        if not problems:
            self.best, self._size_to_beat = (len(self.done) - 1, changes), size
        return not problems

    def _outputs(self, comparison: pd.DataFrame) -> Outputs:
        """Up to its first flip, a forced sequence is the one that the mix would generate."""
        baseline = [Generated(list(tokens)) for tokens in self._answers]
        finite = comparison[comparison.groupby("prompt").finite.cummin()]
        chosen = finite.groupby("prompt").candidate_token.agg(list).to_dict()
        forced = [chosen.get(prompt, []) for prompt in range(len(baseline))]
        candidate = [
            Generated(own, len(own) == len(given)) for own, given in zip(forced, self._answers, strict=True)
        ]
        texts = Texts(self._job.prompt_tokens, self._answers, self._job.text)
        divergences, tie_margin = (
            find_divergences(baseline, candidate, texts),
            self._job.settings.gate.tie_margin,
        )
        margins_from_comparison(flipped(divergences), comparison, tie_margin)
        return Outputs(baseline, candidate, texts, divergences, comparison, tie_margin)

    def _too_narrow(self, comparison: pd.DataFrame, gates: Gates) -> list[str]:
        margin = self._job.settings.search.margin
        if "release" in gates:
            return narrow_release(gates["release"], margin, self._held_out)
        if self._job.settings.gate.teacher_forced:
            metrics = cast(QualityCheck, gates["quality"])["metrics"]
            return narrow_metrics(metrics, comparison, margin, self._held_out)
        if self._leads is None:
            self._leads = self._read_leads()
        return narrow_steps(comparison, self._leads, margin) if margin else []

    def _read_leads(self) -> np.ndarray:
        """The baseline's best logit less its second best, by prompt and step."""
        prompts, batch_size = self._job.prompt_tokens, self._job.settings.generation.batch_size
        places, best = [], []
        for step, live, output in self._baseline.score(prompts, self._answers, batch_size):
            places += [(prompt, step) for prompt in live]
            best.append(output.logits.topk(2).values)
        first, second = torch.cat(best).double().cpu().numpy().T
        return (first - second)[sorted(range(len(places)), key=places.__getitem__)]


MOST_BYTES = 4 * 2**30


def replaying(engine: Engine, logit_bytes: int) -> Scorer:
    """It keeps the logits of its first call for all later ones. If they would not fit, `engine` itself."""
    return engine if logit_bytes > min(MOST_BYTES, free_bytes(engine.device) // 4) else _Replay(engine)


class _Replay:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._scored: list[Scored] = []

    def score(self, prompts: Tokens, sequences: Tokens, batch_size: int) -> Iterator[Scored]:
        self._scored = self._scored or list(self._engine.score(prompts, sequences, batch_size))
        return iter(self._scored)
