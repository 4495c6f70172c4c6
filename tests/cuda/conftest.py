"""These tests run on ggml-cuda's own kernels, which scripts/check-cuda-kernels builds for the CPU."""

import dataclasses
import os

import pytest

from llamahybrid._native import devices
from llamahybrid._planning.machine import Machine
from llamahybrid._store import measurements


@pytest.fixture(autouse=True)
def cuda_on_cpu(plain_environment, known_rates, monkeypatch):
    """F32 stays F32. The planner's probe would take hours here, so every process finds rates."""
    assert [gpu.description for gpu in devices.local_gpus()] == ["CUDA on the CPU"]
    monkeypatch.setenv("CUDA_ON_CPU", "exact")
    monkeypatch.setenv("GGML_CUDA_CUBLAS_COMPUTE_TYPE", "f32")
    machine = Machine.here()
    measurements.remember("rates", machine.identity, dataclasses.asdict(machine.rates))


@pytest.fixture
def take_trace(monkeypatch, tmp_path):
    """take_trace() gives the lines of what the device was asked to do since the last call."""
    path = tmp_path / "trace"
    monkeypatch.setenv("CUDA_ON_CPU_TRACE", os.fspath(path))

    def take():
        lines = path.read_text().splitlines() if path.exists() else []
        path.unlink(missing_ok=True)
        return lines

    return take
