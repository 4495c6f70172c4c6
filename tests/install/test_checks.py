"""The checks that run on other machines: gpu-check and the workflow."""

import functools
import importlib
import runpy

import pytest
from support import ROOT


def test_the_kit_holds_what_the_build_and_the_package_need():
    project = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())
    requirements = runpy.run_path(str(ROOT / "scripts/gpu_check.py"))["requirements"]
    assert requirements("requires") == project["build-system"]["requires"]
    assert requirements("dependencies") == project["tool"]["dynamic-metadata"][0]["dependencies"]


@pytest.mark.parametrize("fault", [0, 1e-3])
def test_the_exact_rows_see_a_fault_of_a_thousandth(fault, emulate, monkeypatch):
    """Even one that llama.cpp's own cache shares."""
    monkeypatch.syspath_prepend(ROOT / "scripts")
    comparison = importlib.import_module("compare_with_cpu")

    def faulty(logits, path, tokens, **arguments):
        found, stats = logits(path, tokens, **arguments)
        return found * (1 + fault * ("moe_cache_mib" in arguments)), stats

    for name in ("logits", "logits_in_passes"):
        monkeypatch.setattr(comparison, name, functools.partial(faulty, getattr(comparison, name)))
    monkeypatch.setattr(comparison, "F32_MODELS", ["qwen35moe"])
    emulate()
    assert [row["passed"] for row in comparison.check_exactly()["rows"]] == [not fault] * 5


def test_the_quick_tests_exist():
    for line in (ROOT / "tests/quick.txt").read_text().splitlines():
        path, _, name = line.partition("::")
        assert f"def {name or 'test_'}" in (ROOT / path).read_text(encoding="utf-8"), line
