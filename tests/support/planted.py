"""Gate runs on a tiny checkpoint, with faults planted in the engines that they load."""

import json
from collections import Counter

import torch

from gates.engines.protocols import NOT_FINITE, Step
from gates.launch.modes import run
from gates.settings.run import Settings
from gates.sides.side import Side

PROMPTS = ["Name a river.", "What is 17 times 3, and why?", "def add(a, b):"]


def settings_for(folder, **overrides):
    """`policy__weights__down="row_fp8"` stands for `policy.weights.down=row_fp8`."""
    settings = Settings(device="cpu")
    defaults = {
        "model__path": str(folder),
        "prompts__texts": PROMPTS,
        "prompts__chat": False,
        "generation__max_new_tokens": 6,
        "gate__throughput__enabled": False,
        "gate__chat__enabled": False,
        "gate__cache_baseline": False,
    }
    for key, value in (defaults | overrides).items():
        *sections, name = key.split("__")
        section = settings
        for each in sections:
            section = getattr(section, each)
        assert hasattr(section, name), key
        setattr(section, name, value)
    return settings


def run_gate(folder, arguments=(), **overrides):
    result = run(settings_for(folder, **overrides), folder, arguments)
    assert json.loads(json.dumps(result, allow_nan=False)) == result
    return result


def plant(monkeypatch, change, *sides):
    """Call `change(engine)` on each engine that is loaded for one of `sides`."""
    load = Side.load

    def loading(side):
        engine = load(side)
        if side.name in (sides or ["candidate"]):
            change(engine)
        return engine

    monkeypatch.setattr(Side, "load", loading)


def with_logits(edit):
    """A change for `plant`. `edit(logits, positions, phase)` alters [rows, vocab] before the sampler."""

    def sample(step, positions, phase):
        logits = step.logits.clone()
        edit(logits, torch.tensor(positions, device=logits.device), phase)
        return Step(logits, torch.where(logits.isfinite().all(1), logits.argmax(1), NOT_FINITE))

    return with_steps(sample)


def with_steps(edit):
    """A change for `plant`. `edit(step, positions, phase)` returns the step that the session gives."""

    def change(engine):
        open_session = engine.open
        engine.open = lambda *arguments: _Session(open_session(*arguments), edit)

    return change


class _Session:
    def __init__(self, session, edit):
        self.graph_replays, self.routes = session.graph_replays, session.routes
        self._session, self._edit, self._lengths = session, edit, Counter()

    def prefill(self, slot, tokens, room, tap=None):
        self._lengths[slot] = len(tokens)
        return self._edit(self._session.prefill(slot, tokens, room, tap), [len(tokens) - 1], "prefill")

    def prefill_many(self, slots, prompts, room, replay=False):
        """Edited row by row, as if each prompt had been alone."""
        step, rows = self._session.prefill_many(slots, prompts, room, replay), []
        for slot, tokens, *row in zip(
            slots, prompts, step.logits.split(1), step.tokens.split(1), strict=True
        ):
            self._lengths[slot] = len(tokens)
            rows.append(self._edit(Step(*row), [len(tokens) - 1], "prefill"))
        return Step(*map(torch.cat, zip(*rows, strict=True)))

    def decode(self, slots, tokens, tap=None):
        positions = [self._lengths[slot] for slot in slots]
        self._lengths.update(slots)
        return self._edit(self._session.decode(slots, tokens, tap), positions, "decode")
