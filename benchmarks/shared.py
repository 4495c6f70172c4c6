"""The models and the quant types that the benchmarks use."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

from platformdirs import user_cache_path

from devtools import qwen_shape
from llamahybrid._formats.tensor_data import Type

QWEN_LAYERS = 12
QWEN_SCALE = QWEN_LAYERS / qwen_shape.FULL_LAYERS  # for sizes in, and speeds out
# The last two layers' experts, which are 17% of all, as the published runs' 3,200 MiB are.
QWEN_EXPERT_MIB = 1000
QWEN_EXPERT_TYPES = {"q4_k_m": (Type.Q4_K, Type.Q5_K), "iq4_xs": (Type.IQ3_S, Type.IQ4_XS)}
WITH_OUR_KERNELS = (
    "Q8_0 Q6_K Q5_K Q4_K Q3_K Q2_K Q5_1 Q4_0 Q2_0 MXFP4 IQ4_NL IQ4_XS IQ3_S IQ3_XXS IQ2_S IQ2_XXS"
)
Q2_0 = 42  # the gguf package lacks it
TYPES = {name: getattr(Type, name, Q2_0) for name in WITH_OUR_KERNELS.split()}


def emulate(machine: str) -> None:
    """The desktop runs the Qwen3.6 shape, whose routing does not depend on a prompt's products."""
    skips = ",skip_prompts=1" if machine.startswith("rtx5060ti") else ""
    os.environ["LLAMAHYBRID_EMULATE"] = machine + skips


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
