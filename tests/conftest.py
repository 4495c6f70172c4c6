import contextlib
import functools
import os
import subprocess
import sys

import pytest
from filelock import FileLock
from hypothesis import settings
from support import ROOT, fixtures
from support.probe import EXACT

from llamahybrid import Llama
from llamahybrid._planning.costs import Rates
from llamahybrid._planning.machine import Machine

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch, tmp_path_factory):
    for name in [
        name
        for name in os.environ
        if name.startswith(("LLAMAHYBRID_", "LLAMA_ARG_")) and "_LIB" not in name
    ]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("LLAMAHYBRID_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def emulate(monkeypatch):
    """emulate(order="mixed") makes the models loaded from then on use the emulated device."""

    def choose(machine="rtx4060-laptop", **keys):
        spec = ",".join([machine, *(f"{key}={value}" for key, value in keys.items())])
        monkeypatch.setenv("LLAMAHYBRID_EMULATE", spec)

    return choose


@pytest.fixture
def known_rates(monkeypatch):
    rates = Rates(29, 26, 18, 80, 7, 7, 448, 30, 1, 40, hand_over_us=130)
    monkeypatch.setattr(Machine, "probe", lambda _: rates)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny("gpt-oss") is the path of a small model with random weights."""
    folder = tmp_path_factory.mktemp("models")
    return lambda name: fixtures.write(name, folder)


@pytest.fixture
def load(tiny):
    """load("qwen3moe") is a quiet Llama that closes with the test. It takes a path too."""
    with contextlib.ExitStack() as stack:

        def open_model(model, **arguments):
            path = model if str(model).endswith(".gguf") else tiny(model)
            return stack.enter_context(
                Llama(path, **{"verbose": False, "n_ctx": 1024} | EXACT | arguments)
            )

        yield open_model


@functools.cache
def public_model(name):
    command = [sys.executable, ROOT / "scripts/public_models.py", name]
    with FileLock(ROOT / f"build/{name}.lock"):  # or two workers would both convert it
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


@pytest.fixture(scope="session")
def public():
    """public("smolvlm") is the path of a model that scripts/public_models.py knows."""
    return public_model


@pytest.fixture(scope="session")
def granite():
    return public_model("granite")


@pytest.fixture(scope="session")
def smollm2():
    return public_model("smollm2")
