"""`device=auto` on machines where torch finds no GPU."""

import pytest
import torch
from support.planted import run_gate

from gates.common.errors import InputError
from gates.engines import devices
from gates.engines.devices import HOST, resolve_device

OLD_DRIVER, BROKEN_DRIVER = "echo 'NVIDIA A100, 470.57'", "echo 'version mismatch'; exit 18"
NVIDIA, INTEL = "0x10de", "0x8086"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def set_up(nvidia_smi=None, vendor=NVIDIA, device_file="nvidiactl"):
        if nvidia_smi:
            (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{nvidia_smi}\n")
            (tmp_path / "nvidia-smi").chmod(0o755)
        (tmp_path / "0000").mkdir()
        (tmp_path / "0000/vendor").write_text(f"{vendor}\n")
        (tmp_path / device_file).touch()

    monkeypatch.setenv("PATH", str(tmp_path))
    for name in ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(devices, "_PCI_DEVICES", tmp_path)
    monkeypatch.setattr(devices, "_DEVICE_FILES", tmp_path)
    return set_up


@pytest.mark.parametrize(
    ("state", "words"),
    [
        ({"nvidia_smi": OLD_DRIVER}, "NVIDIA A100"),
        ({"nvidia_smi": BROKEN_DRIVER}, "version mismatch"),
        ({"device_file": "nvidia0"}, "nvidia0"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_bad_input(state, words, machine):
    machine(**state)
    for name in ("auto", "cuda"):
        with pytest.raises(InputError, match=f"{words}.*device=cpu"):
            resolve_device(name)
    assert resolve_device("cpu") == HOST


@pytest.mark.parametrize("state", [{}, {"nvidia_smi": BROKEN_DRIVER, "vendor": INTEL}])
def test_a_machine_without_a_gpu_takes_the_cpu(state, machine):
    machine(**state)
    assert resolve_device("auto") == HOST


@pytest.mark.parametrize(
    ("variable", "value"),
    [*(("CUDA", value) for value in ("", "-1", "NoDevFiles")), ("NVIDIA", "none")],
)
def test_gpus_that_are_hidden_on_purpose_raise_no_alarm(variable, value, machine, monkeypatch):
    machine(OLD_DRIVER)
    monkeypatch.setenv(f"{variable}_VISIBLE_DEVICES", value)
    assert resolve_device("auto") == HOST


def test_a_run_stops_where_a_listed_gpu_is_unusable(machine, model, monkeypatch):
    machine(OLD_DRIVER)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    with pytest.raises(InputError, match="NVIDIA A100"):
        run_gate(model, device="auto")
