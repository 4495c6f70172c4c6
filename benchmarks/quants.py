"""Predicted from modelled rates: how the quants of Qwen3.6-35B-A3B run on 16, 32 and 64 GB of RAM."""

import dataclasses
import os
import tempfile
from pathlib import Path

from gguf import GGMLQuantizationType as Type

from devtools import qwen_shape
from llamahybrid._native import devices
from llamahybrid._planning.hardware import Ram
from llamahybrid._planning.machine import Machine
from llamahybrid._planning.plan import load_request, make_plan
from llamahybrid._settings.load import LoadSettings

# The types of gate and up, and of down. The other weights are UD-Q4_K_M's in all of them.
QUANTS = {
    "UD-IQ2_M": (Type.IQ2_XXS, Type.IQ3_XXS),
    "UD-IQ4_XS": (Type.IQ3_S, Type.IQ4_XS),
    "UD-Q4_K_M": (Type.Q4_K, Type.Q5_K),
    "Q6_K": (Type.Q6_K, Type.Q6_K),
    "Q8_0": (Type.Q8_0, Type.Q8_0),
}
IN_USE_GIB, NVME_GBPS, SATA_GBPS = 4, 2.0, 0.5
IN_USE_VRAM_MIB = 900  # which leaves UD-Q4_K_M the cache of the published runs


def speeds(path: Path, gib: int) -> list[float]:
    """With each drive, if experts stay on disk."""
    ram, found = Ram(gib << 30, (gib - IN_USE_GIB) << 30, gib << 30), []
    for gbps in (NVME_GBPS, SATA_GBPS):
        machine = dataclasses.replace(Machine.here(), ram=ram, given_disk_gbps=gbps)
        planned = make_plan(load_request(str(path), LoadSettings()), machine)
        found.append(1 / planned.token_seconds)
    return found if planned.choice.layout.ram_bytes else found[:1]


os.environ[devices.EMULATE] = f"rtx5060ti-pcie3,vram_mib={8192 - IN_USE_VRAM_MIB}"
with tempfile.TemporaryDirectory() as folder:
    (usual,) = speeds(qwen_shape.write_hollow(Path(folder, "usual.gguf")), 64)
    print(f"UD-Q4_K_M in RAM, which is 1.0, is predicted at {usual:.1f} tokens/s.")
    for name, types in QUANTS.items():
        path = qwen_shape.write_hollow(Path(folder, "model.gguf"), *types)
        cells = [name, f"{path.stat().st_size / 1e9:.0f} GB"]
        for gib in (16, 32, 64):
            best, *on_sata = (f"{speed / usual:.2f}" for speed in speeds(path, gib))
            cells.append(f"disk: {best} ({on_sata[0]})" if on_sata else best)
        print(f"| {' | '.join(cells)} |", flush=True)
