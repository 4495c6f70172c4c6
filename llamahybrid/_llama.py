"""The public model class: loading, stats and lifetime. Its calls are in the classes it derives from."""

from __future__ import annotations

import dataclasses
import inspect
import sys
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn

from typing_extensions import Self, Unpack

from llamahybrid._compat import advice, aliases
from llamahybrid._compat.disk_cache import LlamaDiskCache
from llamahybrid._compat.handlers import Handlers
from llamahybrid._compat.options import Draft, Json, RetiredOptions
from llamahybrid._compat.replies import arguments_in
from llamahybrid._compat.state_origin import origin_of
from llamahybrid._concurrent import Concurrent
from llamahybrid._drafting import drafters
from llamahybrid._drafting.network import Target
from llamahybrid._drafting.speculation import DraftStats
from llamahybrid._engine import expert_cache, loading, parallel
from llamahybrid._engine.expert_cache import CacheStats
from llamahybrid._engine.model_lock import ModelLock
from llamahybrid._engine.sequence import TokenSequence
from llamahybrid._formats.escaping import printable
from llamahybrid._formats.files import StrPath
from llamahybrid._llama_cpp import llama_cache
from llamahybrid._llama_cpp.llama import Llama as Stock
from llamahybrid._llama_cpp.llama import LlamaState
from llamahybrid._llama_cpp.llama_chat_format import LlamaChatCompletionHandler
from llamahybrid._llama_cpp.llama_speculative import LlamaDraftModel
from llamahybrid._llama_cpp.llama_tokenizer import BaseLlamaTokenizer
from llamahybrid._native import (
    as_pointer,
    forking,
    issue_warnings,
    lib,
    set_verbose,
    with_native_errors,
)
from llamahybrid._native.model import CLOSED, Model
from llamahybrid._planning.plan import Plan, load_request, make_plan
from llamahybrid._settings import sampling
from llamahybrid._settings.draft_config import AUTO
from llamahybrid._settings.limits import check_number, checked_mapping, checked_path
from llamahybrid._settings.load import SETTINGS, LoadSettings
from llamahybrid._store import hub

LEFT_TO_STOCK = "no_perf last_n_tokens_size lora_base chat_format chat_handler tokenizer spm_infill"

Stock._Llama__backend_initialized = True  # _native has; the stock way silences stderr


class _Closed:
    """Takes the place of the native objects, so that no inherited method reaches freed memory."""

    def __getattr__(self, name: str) -> NoReturn:
        raise RuntimeError(CLOSED)


class Llama(Concurrent):
    """llama-cpp-python's `Llama`, with the hybrid expert cache and drafting."""

    def __init__(
        self,
        model_path: StrPath,
        *,
        n_gpu_layers: int | None = None,
        n_cpu_moe: int | None = None,
        moe_cache_mib: float | None = None,
        moe_cache_hybrid: bool | None = None,
        moe_cache_cpu_share: float | None = None,
        moe_cache_upload_mib: float | None = None,
        moe_cache_profile: StrPath | Literal[False] | None = None,
        moe_ram_mib: float | None = None,
        moe_pinned_mib: float | None = None,
        n_ctx: int | None = None,
        n_batch: int | None = None,
        n_ubatch: int | None = None,
        n_parallel: int | None = None,
        n_threads: int | None = None,
        n_threads_batch: int | None = None,
        flash_attn: bool | None = None,
        op_offload: bool | None = None,
        use_mmap: bool | None = None,
        rpc_servers: str | None = None,
        type_k: int | str | None = None,
        type_v: int | str | None = None,
        offload_kqv: bool = True,
        swa_full: bool | None = None,
        tensor_split: Sequence[float] | None = None,
        lora_path: StrPath | None = None,
        lora_scale: float = 1.0,
        split_mode: int = 1,
        main_gpu: int = 0,
        use_mlock: bool = False,
        numa: bool | int = False,
        vocab_only: bool = False,
        embedding: bool = False,
        pooling_type: int = -1,
        attention_type: int = -1,
        kv_overrides: Mapping[str, bool | int | float | str] | None = None,
        rope_scaling_type: int | None = -1,
        rope_freq_base: float = 0.0,
        rope_freq_scale: float = 0.0,
        yarn_ext_factor: float = -1.0,
        yarn_attn_factor: float = 1.0,
        yarn_beta_fast: float = 32.0,
        yarn_beta_slow: float = 1.0,
        yarn_orig_ctx: int = 0,
        draft: Draft = AUTO,
        draft_model: LlamaDraftModel | None = None,
        seed: int | None = None,
        logits_all: bool = False,
        last_n_tokens_size: int = 64,
        chat_format: str | None = None,
        chat_handler: LlamaChatCompletionHandler | None = None,
        chat_template_kwargs: Json | None = None,
        tokenizer: BaseLlamaTokenizer | None = None,
        spm_infill: bool = False,
        lora_base: str | None = None,
        no_perf: bool = False,
        verbose: bool | None = None,
        **kwargs: Unpack[RetiredOptions],
    ) -> None:
        """Loads a GGUF. A size or a placement that is None is planned; `plan` says how.

        The manual's page on settings describes each argument. A wrong one, or a file that
        cannot be loaded, raises ValueError or TypeError with the cause. The plan is printed,
        unless `verbose` is False; True adds llama.cpp's log.
        """
        self._given = given = {**arguments_in(locals()), **kwargs}
        self._lock, self._handlers = ModelLock(), Handlers()
        advice.warn_of_unknown(kwargs, _KNOWN)
        check_number("seed", seed, 1 << 64, least=-(1 << 64), whole=True)
        check_number("last_n_tokens_size", last_n_tokens_size, 1 << 24, least=-1, whole=True)
        if last_n_tokens_size is None:
            raise TypeError("last_n_tokens_size must be a number, not None")
        variables = checked_mapping("chat_template_kwargs", chat_template_kwargs or {})
        asked = advice.without_langchain_rope(LoadSettings.among(given), kwargs)
        if asked.lora_path and not Path(asked.lora_path).is_file():
            raise ValueError(f"lora_path does not exist: {asked.lora_path}")
        request = load_request(
            checked_path("model_path", model_path),
            asked,
            draft_model=draft_model,
            prepare_context=self._prepare_context,
            other_files=[getattr(chat_handler, "clip_model_path", None)],
        )
        self._facts, self._draft_config = request.facts, request.draft_config
        set_verbose(False)
        planned = None if vocab_only else make_plan(request)
        plan = planned.plan if planned else Plan("none", "only the vocabulary is loaded")
        self._settings = planned.settings if planned else asked
        self._prefill_rates = planned.prefill_rates if planned else None
        self._draft_source = planned.drafter if planned else None
        if request.drafter and not self._draft_source:  # there is no room for it
            self._draft_config = dataclasses.replace(self._draft_config, source=None)

        set_verbose(bool(verbose))
        try:
            with with_native_errors(ValueError, RuntimeError):
                others = {name: given[name] for name in LEFT_TO_STOCK.split()}
                super().__init__(
                    request.path,
                    **self._settings.arguments(),
                    **others,
                    verbose=bool(verbose),
                )
                self._finish_loading()
        except BaseException:
            self.close()
            raise
        # Given either of these, the stock constructor would reserve all the scores.
        self._logits_all, self.draft_model = bool(logits_all), draft_model
        self._lock.fork_obstacle = forking.prepare(
            self._stack,
            on_gpu=plan.placement not in ("cpu", "none"),
            has_readers=bool(self._settings.ram_bytes),
        )
        self.set_seed(seed)
        self.chat_template_kwargs = variables
        self._guessed_format = None if chat_format else self.chat_format
        drafter = str(self._drafters.source) if self._drafters.source else None
        self.plan = dataclasses.replace(plan, drafter=drafter, features=self._drafters.features)
        if planned and (verbose is None or verbose):
            print(printable(dataclasses.replace(self.plan, notes=())), file=sys.stderr)
        for note in plan.notes:
            warnings.warn(note, RuntimeWarning, stacklevel=2)
        advice.warn_of_harm(asked, self.metadata)
        issue_warnings()

    def _new_model(self, *, path_model: str, params: Any, verbose: bool) -> Model:
        drafters.prepare_model(params, self._draft_source)
        return loading.load_model(path_model, params, self._settings, self._prefill_rates)

    def _new_context(self, *, model: Model, params: Any, verbose: bool) -> Any:
        drafters.prepare_context(params, self._draft_source, self._draft_config)
        parallel.prepare_context(params, self._settings, model.model)
        self._prepare_context(params)
        context = loading.new_context(model, params, self._settings, verbose=verbose)
        self._thread_pools = lib.lh_attach_thread_pools(
            as_pointer("struct llama_context", context.ctx)
        )
        self._stack.callback(lib.lh_free_thread_pools, self._thread_pools)
        self._sequence = TokenSequence(context)
        return context

    def _finish_loading(self) -> None:
        self._origin = origin_of(self._facts, self._settings, self._ctx)
        target = Target(self._ctx, self.model_params, self._thread_pools, self._stack)
        self._drafters = drafters.Drafters(
            self._facts, self._sequence, target, self._draft_config, self._draft_source
        )
        if self._ctx.memory and not lib.lh_reserve(self._sequence.pointer):
            raise RuntimeError("cannot make room for the LoRA or the drafter")
        lib.lh_warn_if_vram_is_full(self._sequence.pointer)

    def _prepare_context(self, params: Any) -> None:
        """For subclasses that need more of llama.cpp's parameters."""

    @classmethod
    def from_pretrained(
        cls,
        repo_id: str,
        filename: str | None,
        additional_files: list[str] | None = None,
        local_dir: StrPath | None = None,
        local_dir_use_symlinks: bool | str = "auto",
        cache_dir: StrPath | None = None,
        *,
        revision: str | None = None,
        token: str | bool | None = None,
        local_files_only: bool = False,
        **kwargs: Any,
    ) -> Self:
        """Loads the model on the Hugging Face hub that the glob `filename` matches.

        With None, it is the quant that has been downloaded, or else Q4_K_M. `revision` is a branch,
        a tag or a commit; without it, a kept model is not replaced by a newer upload.
        """
        folders = {"local_dir": local_dir, "cache_dir": cache_dir}
        access = {"revision": revision, "token": token, "offline": local_files_only}
        path = hub.download(repo_id, filename, additional_files or (), **folders, **access)
        return cls(model_path=path, **kwargs)

    def close(self) -> None:
        """Frees the model, and saves its profile."""
        if hasattr(self, "_stack"):
            with self._lock.mutex, self._lock.lifetime:
                self._lock.closed = True
                self._model = self._ctx = self._batch = _Closed()
                super().close()
            lib.lh_trim_heap()
            issue_warnings()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        changeable = ["chat_handler", "draft_model", "chat_template_kwargs", "model_path"]
        changeable += ["chat_format"] * (self.chat_format != self._guessed_format)
        state = {name: value for name, value in self._given.items() if name in _KNOWN}
        state |= {name: getattr(self._settings, name) for name in advice.LANGCHAIN_ROPE}
        return state | {name: getattr(self, name) for name in changeable} | {"seed": self._seed}

    @property
    def recommended_sampling(self) -> dict[str, Any]:
        """What the GGUF recommends, as a call's arguments: `llm(text, **llm.recommended_sampling)`."""
        return sampling.recommended(self._facts.metadata)

    def cache_stats(self) -> CacheStats:
        """The expert cache's counters, also during a reply; all zero without a cache."""
        with self._lock.lifetime:
            return expert_cache.cache_stats(self.ctx)

    def draft_stats(self) -> DraftStats:
        """The drafters' counters, also during a reply; all zero without one."""
        return self._drafters.counter.stats()


_KNOWN = {*SETTINGS, *inspect.signature(Llama.__init__).parameters}
# Pickles name the public module, and the rest of llama-cpp-python's layer uses these classes.
Llama.__module__ = LlamaState.__module__ = LlamaDiskCache.__module__ = "llamahybrid"
llama_cache.LlamaDiskCache = LlamaDiskCache
for _module in (aliases.LAYER, Stock.__module__):
    vars(sys.modules[_module]).update(Llama=Llama, LlamaDiskCache=LlamaDiskCache)
