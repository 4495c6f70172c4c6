"""gpu-check's check of the hybrid cache on this GPU against the CPU.

In full precision the logits must be the CPU's. With the GPU's usual rounding, they may stray no
further than llama.cpp's own do.
"""

from __future__ import annotations

import dataclasses
import math
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from support import fixtures
from support.probe import EXACT, Probe, mean_kl, pass_facts, random_tokens, relative_error

from devtools.synthetic import write_model
from llamahybrid._native import devices, kernels
from llamahybrid._tools.bench.runs import sample_tokens

CPU = {"n_gpu_layers": 0, "op_offload": False}
# Sizes on both sides of every threshold at which a backend changes its kernels.
SIZES = [70, *[1] * 24, 2, 3, 4, 5, 8, 9, 16, 31, 40, 1, 1]
PASS_SIZES, GROWING_SIZES = [100, 1, 70, 1], [40, 1, 2, 210, 3, 1, 1]
F32_MODELS = ("qwen35moe", "qwen3moe", "gpt-oss", "merged", "scaled")
# ggml-cuda has a TF32 kernel that no variable turns off. It takes only multiples of 32.
ODD_SIZES = {"width": 72, "head_size": 40}
# Relative errors. Without them, a fault that llama.cpp shares would pass.
EXACT_LIMIT, ROUNDED_LIMIT = 5e-5, 0.15


def logits(path: Path, tokens: list[int] | None, **arguments: Any) -> tuple[Any, Any]:
    with Probe(path, **arguments) as llm:
        rest = iter(tokens or sample_tokens(llm, sum(SIZES)))
        batches = [[next(rest) for _ in range(size)] for size in SIZES]
        return np.concatenate([llm.decode(batch) for batch in batches]), llm.cache_stats()


def compare(
    path: Path,
    cache_mib: float,
    *,
    exact: bool,
    tokens: list[int] | None = None,
    limit: float = math.inf,
) -> list[dict[str, Any]]:
    common = EXACT if exact else {"flash_attn": True}
    distance, floor = (relative_error, 1e-5) if exact else (mean_kl, 1e-4)
    with kernels.stock():
        expected, _ = logits(path, tokens, **CPU, **common)
        # A device may round exactly as the CPU does, so a second way of llama.cpp's sets a floor.
        other = expected if exact else logits(path, tokens, **CPU, flash_attn=False)[0]
    common = common | {"moe_cache_mib": cache_mib}
    stock = distance(logits(path, tokens, moe_cache_hybrid=False, **common)[0], expected)
    floor += 2 * distance(other, expected)
    limit = min(limit, 2 * stock + floor)
    rows = []
    for way in ({}, {"use_mmap": True}, {"op_offload": False}):  # for a prompt's experts
        found, stats = logits(path, tokens, moe_cache_hybrid=True, **way, **common)
        hybrid = distance(found, expected)
        passed = hybrid <= limit and stats.hits > 0 and stats.misses > 0
        facts = {"model": path.name, **way, "measure": distance.__name__}
        rows.append(
            facts
            | {
                "hybrid": hybrid,
                "upload_cache": stock,
                "limit": limit,
                "hit_rate": stats.hit_rate,
                "passed": passed,
            }
        )
        print(rows[-1], file=sys.stderr)
    return rows


def logits_in_passes(path: Path, tokens: list[int], **arguments: Any) -> tuple[Any, int]:
    with Probe(path, **EXACT, **arguments) as llm:
        rest = iter(tokens)
        batches = [[next(rest) for _ in range(size)] for size in PASS_SIZES]
        found = np.concatenate([llm.decode(batch, prompt=True) for batch in batches])
        return found, pass_facts(llm).n_passes


def compare_passes(folder: str, sizes: dict[str, int], limit: float) -> list[dict[str, Any]]:
    """Prompts that run layer by layer, each followed by a token from the cache that has lent them its VRAM."""
    path = Path(folder, "in-passes.gguf")
    write_model(path, dataclasses.replace(fixtures.SHAPES["qwen35moe-large-experts"], **sizes))

    tokens = random_tokens(sum(PASS_SIZES))
    with kernels.stock():
        expected, _ = logits_in_passes(path, tokens, **CPU)
    rows = []
    for way in ({}, {"use_mmap": True}):
        found, n_passes = logits_in_passes(path, tokens, **fixtures.IN_PASSES, **way)
        error = relative_error(found, expected)
        facts = {"model": path.name, **way, "measure": relative_error.__name__, "passes": n_passes}
        rows.append(
            facts | {"hybrid": error, "limit": limit, "passed": error <= limit and n_passes > 0}
        )
        print(rows[-1], file=sys.stderr)
    return rows


def compare_kv_loan(folder: str) -> dict[str, Any]:
    """A text that grows into the part of the KV cache where experts were."""
    path = Path(folder, "kv-loan.gguf")
    write_model(path, dataclasses.replace(fixtures.SHAPES["qwen35moe-large-experts"], head_size=64))

    def run(**arguments: Any) -> tuple[Any, int]:
        with Probe(path, flash_attn=True, **arguments) as llm:
            n_slots = llm.cache_stats().slots
            found = [llm.decode(random_tokens(size, size), prompt=True) for size in GROWING_SIZES]
            return found, n_slots - llm.cache_stats().slots

    found, n_given_back = run(moe_cache_mib=fixtures.PASS_CACHE_MIB)
    error = float(np.max(list(map(relative_error, found, run(**CPU)[0]))))
    facts = {"model": path.name, "measure": relative_error.__name__, "slots": n_given_back}
    passed = error <= ROUNDED_LIMIT and n_given_back > 0
    print(
        row := facts | {"hybrid": error, "limit": ROUNDED_LIMIT, "passed": passed}, file=sys.stderr
    )
    return row


def verdict(rows: list[dict[str, Any]]) -> dict[str, Any]:
    names = [gpu.description for gpu in devices.local_gpus()]
    facts = {"kind": devices.kind_of_figures(), "devices": names}
    return facts | {"passed": all(row["passed"] for row in rows), "rows": rows}


def check_exactly() -> dict[str, Any]:
    """In a process that has gpu_check.FULL_PRECISION among its variables."""
    rows, tokens = [], random_tokens(sum(SIZES))
    with tempfile.TemporaryDirectory() as folder:
        for name in F32_MODELS:
            path = Path(folder, f"{name}-exact.gguf")
            write_model(path, dataclasses.replace(fixtures.SHAPES[name], **ODD_SIZES))
            rows += compare(path, 0.8, exact=True, tokens=tokens, limit=EXACT_LIMIT)
        rows += compare_passes(folder, ODD_SIZES, EXACT_LIMIT)
    return verdict(rows)


def check(model: str, cache_mib: float) -> dict[str, Any]:
    rows, tokens = [], random_tokens(sum(SIZES))
    with tempfile.TemporaryDirectory() as folder:
        for name in F32_MODELS:
            path = fixtures.write(name, Path(folder))
            rows += compare(path, 0.7, exact=True, tokens=tokens, limit=ROUNDED_LIMIT)
        rows += compare(fixtures.write("mixed-types", Path(folder)), 6, exact=False, tokens=tokens)
        rows += [*compare_passes(folder, {}, ROUNDED_LIMIT), compare_kv_loan(folder)]
    return verdict(rows + compare(Path(model), cache_mib, exact=False))
