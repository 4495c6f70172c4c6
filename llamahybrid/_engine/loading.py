"""The one way from load settings into the C++ engine: a model, and its context."""

from __future__ import annotations

import ctypes
import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llamahybrid._llama_cpp import _internals
from llamahybrid._native import as_pointer, devices, ffi, lib, text
from llamahybrid._native.model import Model
from llamahybrid._settings.load import SETTINGS, LoadSettings

UNPLANNED = -1


@dataclass(frozen=True)
class PrefillRates:
    """See `lh_prefill_rates`."""

    pcie_gbps: float
    read_gbps: float
    batch_gbps: float
    tflops: float


class Options:
    """`lh_options`. Each field that has a load setting's name takes that setting's value."""

    def __init__(self, settings: LoadSettings, rates: PrefillRates | None = None) -> None:
        self.record = ffi.new("struct lh_options *", lib.lh_default_options())
        self._texts: list[Any] = []  # that the record points into
        resolved = {"moe_cache_hybrid": settings.hybrid, "moe_cache_profile": settings.profile_path}
        for name in SETTINGS.keys() & dir(self.record):
            value = resolved.get(name, getattr(settings, name))
            if isinstance(value, str | Path):
                self._texts.append(value := ffi.new("char[]", os.fsencode(value)))
            if value is not None:
                setattr(self.record, name, value)
        if rates:
            self.record.prefill_rates = dataclasses.asdict(rates)


def check(given: LoadSettings) -> None:
    """Refuses settings that do not go together, before the rest are planned."""
    options = Options(given)
    cache_mib = UNPLANNED if given.moe_cache_mib is None else given.moe_cache_mib
    if cache_mib == UNPLANNED and given.moe_cache_hybrid is None:
        options.record.moe_cache_hybrid = given.moe_cache_cpu_share is None  # the plan may have one
    cpu_share = given.moe_cache_cpu_share or 0
    if problem := lib.lh_check_options(options.record, cache_mib, cpu_share, False):
        raise ValueError(text(problem))


def load_model(
    path: str, params: Any, settings: LoadSettings, rates: PrefillRates | None = None
) -> Model:
    """Completes llama.cpp's `params` from the settings. The model's contexts follow its options."""
    memory = _place_weights(params, settings)
    options = Options(settings, rates)
    return Model(path, params, options.record, keeps=memory)


def new_context(model: Model, params: Any, settings: LoadSettings, *, verbose: bool = False) -> Any:
    """The context that has the expert cache. A drafter's needs no settings."""
    params.moe_cache_size = settings.cache_bytes
    params.moe_cache_cpu_share = settings.moe_cache_cpu_share or 0
    return _internals.LlamaContext(model=model, params=params, verbose=verbose)


def _place_weights(params: Any, settings: LoadSettings) -> list[object]:
    """Returns the memory that `params` then points into."""
    memory: list[object] = []
    gpus = devices.gpus(settings.rpc_servers)
    if settings.rpc_servers or devices.emulation():
        handles = [gpu.handle for gpu in gpus]
        memory.append(listed := (ctypes.c_void_p * (len(handles) + 1))(*handles))
        params.devices = ctypes.addressof(listed)
    if pattern := settings.host_tensor_pattern:
        memory += (override := [ffi.new("char[]", pattern.encode()), ffi.new("void *[4]")])
        lib.lh_keep_in_host_memory(as_pointer("struct llama_model_params", params), *override)
    if settings.cache_bytes:
        params.use_extra_bufts = False  # experts repacked for the CPU cannot be cached
    return memory
