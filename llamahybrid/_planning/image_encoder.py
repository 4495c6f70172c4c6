"""Where a vision file's encoder runs. It gets only VRAM that the model has no use for."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path

from llamahybrid._native import bridge
from llamahybrid._planning.costs import ALL_GPU, MIB
from llamahybrid._planning.dry_run import LoadRequest
from llamahybrid._planning.fitting import margin
from llamahybrid._planning.plan import Planned, make_plan


def plan_with_encoder(request: LoadRequest, path: str) -> Planned:
    """`planner.request.encoder_on_gpu` has the answer."""
    if not Path(path).is_file():
        raise ValueError(f"mmproj does not exist: {path}")
    if not (size := bridge.lh_encoder_size(os.fsencode(path))):
        raise ValueError(f"{path} is not a vision file (mmproj) that llama.cpp can load")
    planned = make_plan(request := dataclasses.replace(request, encoder_bytes=size))
    machine, place = planned.planner.machine, "on the CPU"
    if planned.plan.placement == ALL_GPU and (gpu := machine.gpus[0]).is_local:
        spare = gpu.free_bytes - margin(gpu) - planned.choice.needs.gpus[0].total
        if spare >= size:
            planned = make_plan(dataclasses.replace(request, encoder_on_gpu=True), machine)
            place = f"on {gpu.name}"
    reason = f"{planned.plan.reason}; images are encoded {place}, in {size / MIB:,.0f} MiB"
    return dataclasses.replace(planned, plan=dataclasses.replace(planned.plan, reason=reason))
