"""Checks a wider or a teacher-forced pass against an engine's first steps at `generation.batch_size`."""

from collections.abc import Sequence
from itertools import accumulate

from torch import Tensor

from gates.compare.measures import same_bits
from gates.engines.engine import Engine, slot_lengths
from gates.engines.generation import PromptStep
from gates.engines.protocols import Generated, Step, Tokens
from gates.modes.gate.checks.batch import CPU_ROWS
from gates.settings.generation import GenerationSettings

STEPS = 4
"""Prefill, a plain decode step, one that captures a graph, and a replay."""
TOKENS = 4096
"""Once it has read this many, the other rows only fill the batch."""


class SpotCheck:
    """On a GPU it runs the longest prompts, so that it allocates what generation would. On the CPU, a few."""

    def __init__(self, engine: Engine, prompts: Tokens, settings: GenerationSettings) -> None:
        order = sorted(range(len(prompts)), key=lambda prompt: len(prompts[prompt]))
        count = settings.batch_size
        chosen = order[::-1][:count] if engine.device.type == "cuda" else order[: min(count, CPU_ROWS)]
        rows, slots = [prompts[prompt] for prompt in chosen], list(range(len(chosen)))
        session = engine.open(slot_lengths(rows, settings))
        whole = 1 + sum(total < TOKENS for total in accumulate(map(len, rows)))
        rows[whole:] = [row[:1] for row in rows[whole:]]
        self._rows = dict(zip(chosen[:whole], slots, strict=False))
        self._steps: list[Step] = []
        self._equal: dict[PromptStep, Tensor] = {}
        step = session.prefill_many(slots, rows, settings.max_new_tokens - 1)
        for index in range(min(STEPS, settings.max_new_tokens)):
            step = session.decode(slots, step.tokens) if index else step
            self._steps.append(Step(*(part.to("cpu", copy=True) for part in step)))  # out of the peak

    def watch(self, places: Sequence[PromptStep], step: Step) -> None:
        for row, (prompt, index) in enumerate(places):
            if index < len(self._steps) and prompt in self._rows:
                logits, token = (
                    part[self._rows[prompt]].to(step.logits.device) for part in self._steps[index]
                )
                same = same_bits(logits[None], step.logits[row : row + 1])
                self._equal[prompt, index] = same & (token == step.tokens[row])

    def agrees(self, fed: Sequence[Generated]) -> bool:
        """Whether the watched pass, along `fed`, had the same bits wherever it had the same history."""
        for prompt, row in self._rows.items():
            for index, (step, token) in enumerate(zip(self._steps, fed[prompt].tokens, strict=False)):
                if not self._equal[prompt, index]:
                    return False
                if step.tokens[row] != token:
                    break
        return True
