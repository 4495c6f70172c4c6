"""The models and the quant types that the benchmarks use."""

from __future__ import annotations

import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from platformdirs import user_cache_path

from devtools import qwen_shape
from llamahybrid._formats.tensor_data import Type
from llamahybrid._native import LIBRARY_FOLDER, kernels, lib

QWEN_LAYERS = 12
QWEN_SCALE = QWEN_LAYERS / qwen_shape.FULL_LAYERS  # for sizes in, and speeds out
# The last two layers' experts, which are 17% of all, as the published runs' 3,200 MiB are.
QWEN_EXPERT_MIB = 1000
QWEN_EXPERT_TYPES = {"q4_k_m": (Type.Q4_K, Type.Q5_K), "iq4_xs": (Type.IQ3_S, Type.IQ4_XS)}
WITH_OUR_KERNELS = """Q8_0 Q6_K Q5_K Q4_K Q3_K Q2_K Q5_1 Q4_0 Q2_0 MXFP4 IQ4_NL IQ4_XS
IQ3_S IQ3_XXS IQ2_S IQ2_XS IQ2_XXS IQ1_M IQ1_S"""
WITHOUT_AVX512 = ("avx2", "avx-vnni")
Q2_0 = 42  # the gguf package lacks it
TYPES = {name: getattr(Type, name, Q2_0) for name in WITH_OUR_KERNELS.split()}


def emulate(machine: str, *, is_qwen: bool = True) -> None:
    """The routing of the Qwen3.6 shape does not depend on a prompt's products, so those are skipped."""
    os.environ["LLAMAHYBRID_EMULATE"] = machine + ",skip_prompts=1" * is_qwen


def avoid_avx512(our_kernels: str) -> None:
    """llama.cpp's kernels then use AVX2, as they do in our build on a processor without AVX-512."""
    os.environ[kernels.VARIABLE] = our_kernels
    lib.lh_unload_backend(b"CPU")
    assert lib.lh_load_gpu_backend(os.fsencode(next(LIBRARY_FOLDER.glob("*ggml-cpu-haswell.*"))))


def granite(name: str = "granite") -> str:
    command = [
        sys.executable,
        str(Path(__file__).parents[1] / "scripts/public_models.py"),
        name,
    ]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def qwen(quant: str = "q4_k_m") -> str:
    path = user_cache_path("llamahybrid") / f"models/qwen3.6-ud-{quant}-shape-{QWEN_LAYERS}.gguf"
    if not path.exists():
        print(f"Writing {path} (up to 7 GB)", file=sys.stderr)
        qwen_shape.write(path, QWEN_LAYERS, *QWEN_EXPERT_TYPES[quant])
    return str(path)


@functools.cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()


@functools.cache
def whole_qwen() -> str:
    """All 40 layers, without their weights, for dry runs."""
    return str(qwen_shape.write_hollow(Path(_folder().name, "whole.gguf")))
