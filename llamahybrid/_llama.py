"""The public model class."""

from __future__ import annotations

import dataclasses
import os
from typing import Any, Literal

from llamahybrid import _experts, _native
from llamahybrid._files import StrPath
from llamahybrid._hardware import usable_cores
from llamahybrid._llama_cpp import _internals
from llamahybrid._llama_cpp import llama as stock
from llamahybrid._placement import Placement

stock.Llama._Llama__backend_initialized = True  # _native has; the stock way silences stderr


class Llama(stock.Llama):  # type: ignore[misc]
    """llama-cpp-python's `Llama`, with the hybrid expert cache. See docs/cache.md."""

    def __init__(
        self,
        model_path: StrPath,
        *,
        n_cpu_moe: int | None = None,
        moe_cache_mib: float | None = None,
        moe_cache_hybrid: bool | None = None,
        moe_cache_upload_mib: float | None = None,
        moe_cache_cpu_share: float | None = None,
        moe_cache_profile: StrPath | Literal[False] | None = None,
        rpc_servers: str | None = None,
        **kwargs: Any,
    ) -> None:
        self._placement = Placement(
            n_cpu_moe,
            moe_cache_mib,
            moe_cache_hybrid,
            moe_cache_upload_mib,
            moe_cache_cpu_share,
            moe_cache_profile,
            rpc_servers,
        )
        if self._placement.wants_gpu:
            kwargs.setdefault("n_gpu_layers", -1)
        for threads in ("n_threads", "n_threads_batch"):
            kwargs[threads] = kwargs.get(threads) or usable_cores()
        _native.set_verbose(kwargs.get("verbose", True))
        try:
            with _native.explaining(ValueError, RuntimeError):
                super().__init__(os.fspath(model_path), **kwargs)
                context = _native.as_pointer("struct llama_context", self.ctx)
                if self.lora_path and not _native.lib.lh_reserve(context):
                    raise RuntimeError("cannot make room for the LoRA")
        except BaseException:
            self.close()
            raise
        _native.issue_warnings()

    def _new_model(self, *, path_model: str, params: Any, verbose: bool) -> Any:
        self._model_params_memory = _experts.place_weights(self._placement, params)
        # Told to be quiet, it would silence the whole process's stderr.
        return _internals.LlamaModel(path_model=path_model, params=params, verbose=True)

    def _new_context(self, *, model: Any, params: Any, verbose: bool) -> Any:
        with _experts.cache_for_new_context(self._placement, params):
            context = _internals.LlamaContext(model=model, params=params, verbose=verbose)
        handle = _native.as_pointer("struct llama_context", context.ctx)
        pools = _native.lib.lh_attach_thread_pools(handle)
        self._stack.callback(_native.lib.lh_free_thread_pools, pools)
        return context

    def cache_stats(self) -> _experts.CacheStats:
        """The expert cache's counters; all zero without a cache."""
        if self.ctx is None:
            raise RuntimeError("the model has been closed")
        return _experts.cache_stats(self.ctx)

    def close(self) -> None:
        """Frees the model, and saves its profile."""
        if hasattr(self, "_stack"):
            super().close()
            _native.issue_warnings()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), **dataclasses.asdict(self._placement)}
