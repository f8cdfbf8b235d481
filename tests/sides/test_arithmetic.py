"""A side's arithmetic, and what its backend is able to do."""

from dataclasses import dataclass, replace

import pytest
from support.planted import run_gate, settings_for

from gates.common.errors import InputError
from gates.engines.native.backend import NativeBackend
from gates.engines.protocols import Ability
from gates.settings.side import SideSettings
from gates.sides.job import open_job
from gates.sides.side import Side


@dataclass
class LaterPolicy(SideSettings):
    rounding: str = "nearest"


def test_a_field_that_nobody_listed_counts_everywhere(model):
    job = open_job(settings_for(model), model)
    same, other = (
        replace(job, candidate=replace(job.candidate, policy=LaterPolicy(name="x", rounding=rounding)))
        for rounding in ("nearest", "up")
    )
    assert (same.control, other.control) == (True, False)
    before, unchanged, changed = (each.candidate.arithmetic for each in (job, same, other))
    assert before.key() == unchanged.key() != changed.key()
    assert before.definition() == unchanged.definition() != changed.definition()


def test_stored_tokens_hold_across_kernels_and_backends(model):
    ours = open_job(settings_for(model), model).baseline
    for other in (replace(ours, policy=SideSettings(kernels="vendor")), ours.in_transformers(SideSettings())):
        assert other.arithmetic.definition() == ours.arithmetic.definition()
        assert other.arithmetic.key() != ours.arithmetic.key()


def test_a_check_that_a_backend_cannot_serve_is_refused_before_loading(model, monkeypatch):
    monkeypatch.setattr(NativeBackend, "abilities", frozenset({Ability.SESSIONS}))
    assert run_gate(model)["verdict"] == "promote"
    monkeypatch.setattr(Side, "load", lambda _: pytest.fail("weights were loaded"))
    with pytest.raises(InputError, match="gate=quality needs a side that gives all its logits"):
        run_gate(model, gate__name="quality")
