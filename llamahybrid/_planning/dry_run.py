"""What a set of arguments would take, by llama.cpp's own dry run: no weights are read."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from llamahybrid._drafting import drafters, network
from llamahybrid._drafting.source import Source
from llamahybrid._engine import engine, loading
from llamahybrid._formats.gguf_facts import ModelFacts
from llamahybrid._llama_cpp import _internals
from llamahybrid._llama_cpp.llama import Llama as Stock
from llamahybrid._native import as_pointer, devices, lib, llama, text, with_native_errors
from llamahybrid._native.model import Model
from llamahybrid._settings.draft_config import DraftConfig
from llamahybrid._settings.load import LoadSettings

PAGE = 4096


@dataclass(frozen=True)
class Memory:
    """Bytes on one device."""

    weights: int = 0
    context: int = 0  # KV cache, recurrent state and its snapshots, and any expert cache
    compute: int = 0
    extras: int = 0  # the drafter, a LoRA, a vision projector

    @property
    def total(self) -> int:
        return self.weights + self.context + self.compute + self.extras


@dataclass(frozen=True)
class MemoryUse:
    gpus: list[Memory]
    host: Memory
    flash_attn: bool
    why_cache_is_idle: str = ""
    cache_slots: int = 0
    reads_from_disk: bool = False
    table_bytes: int = (
        0  # among the host's weights: the pages of an n-gram table that a batch reads
    )
    checkpoint_bytes: int = 0  # of one sequence's recurrent state and sliding window
    sequence_bytes: int = 0  # that one more sequence would take, with its snapshots for drafts
    runs_in_passes: bool = False  # a batch of more than `n_ubatch` tokens goes layer by layer

    @property
    def vram(self) -> int:
        return sum(gpu.total for gpu in self.gpus)


@dataclass(frozen=True)
class LoadRequest:
    """What is to be loaded."""

    path: str
    facts: ModelFacts
    settings: LoadSettings  # only what the user has set
    draft_config: DraftConfig
    drafter: Source | None
    prepare_context: Callable[[Any], None] = lambda _: None
    other_files: Sequence[str] = ()  # that go to the GPU whole
    encoder_bytes: int = 0  # of our own encoder for images
    encoder_on_gpu: bool = False

    def load_model(
        self,
        params: Any,
        planned: LoadSettings,
        drafter: Source | None,
        rates: loading.PrefillRates | None = None,
    ) -> Model:
        drafters.prepare_model(params, drafter)
        return loading.load_model(self.path, params, planned, rates)

    def new_context(
        self,
        model: Model,
        params: Any,
        planned: LoadSettings,
        drafter: Source | None,
        verbose: bool = False,
    ) -> Any:
        drafters.prepare_context(params, drafter, self.draft_config)
        engine.prepare_context(params, planned, model.model)
        self.prepare_context(params)
        return loading.new_context(model, params, planned, verbose=verbose)


class _MeasuredError(Exception):
    """Leaves llama-cpp-python's constructor, which has made the parameters for us."""


class _DryRun(Stock):  # type: ignore[misc]
    def __init__(
        self,
        request: LoadRequest,
        settings: LoadSettings,
        gpus: Sequence[devices.Gpu],
        overrides: Mapping[str, Any],
    ) -> None:
        self._request, self._gpus = request, gpus
        self._settings = settings.but(moe_cache_profile=False)
        self._drafter = request.drafter if settings.draft else None
        kv_overrides = {**overrides, **(settings.kv_overrides or {})} or None
        arguments = settings.but(numa=False, kv_overrides=kv_overrides).arguments()
        try:
            with contextlib.suppress(_MeasuredError), with_native_errors(ValueError):
                super().__init__(request.path, **arguments, verbose=False)
        finally:
            self.close()

    def _new_model(self, *, path_model: str, params: Any, verbose: bool) -> Model:
        params.no_alloc, params.load_mode = True, llama.LLAMA_LOAD_MODE_NONE
        return self._request.load_model(params, self._settings, self._drafter)

    def _new_context(self, *, model: Model, params: Any, verbose: bool) -> NoReturn:
        if self._settings.flash_attn is None:
            params.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_AUTO
        context = self._request.new_context(model, params, self._settings, self._drafter)
        extras = self._drafters_bytes(context)
        extras[0] += sum(
            Path(path).stat().st_size for path in self._request.other_files if Path(path).is_file()
        )
        extras[0 if self._request.encoder_on_gpu else -1] += self._request.encoder_bytes
        *gpus, host = (
            Memory(own.weights, own.context, own.compute, extra)
            for own, extra in zip(self._by_device(context), extras, strict=True)
        )
        table = self._request.facts.table
        read = min(table.size, params.n_ubatch * table.rows_per_token * PAGE)
        pointer = as_pointer("struct llama_context", context.ctx)
        self.needs = MemoryUse(
            gpus,
            dataclasses.replace(host, weights=max(0, host.weights - table.size) + read),
            lib.lh_uses_flash_attention(pointer),
            text(lib.lh_why_cache_is_idle(pointer)),
            lib.lh_get_cache_totals(pointer).slots,
            lib.lh_reads_from_disk(pointer),
            read,
            checkpoint := lib.lh_checkpoint_size(pointer),
            checkpoint * (1 + llama.llama_n_rs_seq(context.ctx)),
            lib.lh_get_pass_facts(pointer).are_possible,
        )
        raise _MeasuredError

    def _by_device(self, context: Any) -> list[Any]:
        pointer = as_pointer("struct llama_context", context.ctx)
        return [
            lib.lh_get_memory(pointer, as_pointer("void", handle))
            for handle in (*(gpu.handle for gpu in self._gpus), 0)
        ]

    def _drafters_bytes(self, target: Any) -> list[int]:
        if not (
            (source := self._drafter)
            and source.has_weights
            and drafters.can_run(source, target.ctx)
        ):
            return [0] * (len(self._gpus) + 1)
        with contextlib.ExitStack() as stack:
            model = target.model
            if source.path:
                model = Model(
                    os.fspath(source.path), network.model_params(source, self.model_params)
                )
                stack.callback(model.close)
            context = _internals.LlamaContext(
                model=model, params=network.context_params(source, target.params, target.ctx)
            )
            stack.callback(context.close)
            return [
                each.weights * bool(source.path) + each.context + each.compute
                for each in self._by_device(context)
            ]


def needs(request: LoadRequest, settings: LoadSettings, gpus: Sequence[devices.Gpu]) -> MemoryUse:
    """Without `flash_attn`, it finds out whether the devices have it."""
    facts = request.facts
    # Building the tokenizer would take most of the time.
    no_tokenizer = {
        "tokenizer.ggml.model": "none",
        f"{facts.architecture}.vocab_size": facts.n_vocab,
    }
    try:
        return _DryRun(request, settings, gpus, no_tokenizer).needs
    except ValueError:
        return _DryRun(request, settings, gpus, {}).needs
