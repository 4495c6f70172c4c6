"""The build's failures say what to do."""

import os
import shutil
import subprocess
import sys

import pytest
from support import ROOT


@pytest.fixture
def checkout(tmp_path):
    for folder in ("patches", "cmake", "buildsystem"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    (tmp_path / "vendor").mkdir()
    for name in ("vendor/pin.json", "CMakeLists.txt"):
        shutil.copy(ROOT / name, tmp_path / name)
    return tmp_path


def failure_of(command, folder=None, **environment):
    result = subprocess.run(
        command, cwd=folder, env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode != 0
    return result.stderr


def prepare(checkout, source):
    command = [sys.executable, "-m", "buildsystem.upstream", "prepare"]
    return failure_of(command, checkout, LLAMAHYBRID_UPSTREAM_SDIST=str(source))


def test_a_wrong_hash_is_refused(checkout):
    (source := checkout / "other.tar.gz").write_text("something else")
    assert "its SHA-256 is" in prepare(checkout, source)
    assert not (checkout / "vendor/src").exists()


def test_a_patch_that_does_not_apply_is_named(checkout):
    patch = next((checkout / "patches").glob("*-scheduler-host-steps.patch"))
    patch.write_text(patch.read_text().replace("bool need_new_split = false", "bool other = false"))
    message = prepare(checkout, next((ROOT / "vendor").glob("*.tar.gz")))
    assert f"{patch.name} does not apply" in message and "scripts/refresh-patches" in message


def test_a_missing_compiler_says_what_to_install(checkout):
    message = failure_of(
        ["cmake", "-S", checkout, "-B", checkout / "build"], CXX="no-such-compiler"
    )
    assert "apt install build-essential" in message
