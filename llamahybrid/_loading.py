"""From a plan to a loaded model and its engine."""

from __future__ import annotations

import contextlib
import dataclasses
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from llamahybrid._compat.state_origin import origin_of
from llamahybrid._drafting.drafters import Drafters
from llamahybrid._drafting.network import Target
from llamahybrid._engine.engine import Engine
from llamahybrid._engine.images import Encoder
from llamahybrid._engine.prompt_cache import PromptCache
from llamahybrid._engine.runner import Runner
from llamahybrid._formats.gguf_facts import read_facts
from llamahybrid._native import as_pointer, ffi, forking, lib, llama
from llamahybrid._native.model import Model
from llamahybrid._planning.dry_run import LoadRequest
from llamahybrid._planning.image_encoder import plan_with_encoder
from llamahybrid._planning.plan import Plan, make_plan
from llamahybrid._store import prompt_files
from llamahybrid._store.fingerprints import UNKNOWN, Weights


class Loader:
    """llama-cpp-python's constructor calls `new_model` and `new_context`; `finish` follows it."""

    def __init__(
        self, request: LoadRequest, mmproj: str | None, progress: Callable[[float], object] | None
    ) -> None:
        self._request, self.facts = request, request.facts
        self._mmproj, self._progress = mmproj, progress
        if mmproj and (request.settings.vocab_only or request.settings.embedding):
            raise ValueError("mmproj is for chats: it cannot go with vocab_only or embedding")
        planned = None
        if not request.settings.vocab_only:
            planned = plan_with_encoder(request, mmproj) if mmproj else make_plan(request)
        on_gpu = planned and planned.planner.request.encoder_on_gpu
        self._encoders_gpu = planned.planner.machine.gpus[0].handle if planned and on_gpu else None
        self.plan = planned.plan if planned else Plan("none", "only the vocabulary is loaded")
        self.settings = planned.settings if planned else request.settings
        self._rates = planned.prefill_rates if planned else None
        self._drafter = planned.drafter if planned else None

    def new_model(self, params: Any) -> Model:
        progress, self._progress = self._progress, None
        with _reporting(params, progress) if progress else contextlib.nullcontext():
            return self._request.load_model(params, self.settings, self._drafter, self._rates)

    def new_context(
        self, model: Model, params: Any, lifetime: contextlib.ExitStack, *, verbose: bool
    ) -> Any:
        context = self._request.new_context(model, params, self.settings, self._drafter, verbose)
        self._thread_pools = lib.lh_attach_thread_pools(
            as_pointer("struct llama_context", context.ctx)
        )
        lifetime.callback(lib.lh_free_thread_pools, self._thread_pools)
        return context

    def finish(self, context: Any, model_params: Any, lifetime: contextlib.ExitStack) -> None:
        config, runner = self._request.draft_config, Runner(context)
        if self._request.drafter and not self._drafter:  # there is no room for it
            config = dataclasses.replace(config, source=None)
        target = Target(context, model_params, self._thread_pools, lifetime)
        self.drafters = drafters = Drafters(self.facts, target, config, self._drafter)
        if runner.has_memory and not lib.lh_reserve(runner.pointer):
            raise RuntimeError("cannot make room for the LoRA or the drafter")
        lib.lh_warn_if_vram_is_full(runner.pointer)
        self.origin = origin_of(self.facts, self.settings, context)
        lifetime.callback((cache := self._new_prompt_cache(runner)).close)
        if drafters.setup:
            drafters.setup.is_in_prompt_cache = cache.keeps_drafter

        self.encoder = self._new_encoder(context, cache, self._mmproj) if self._mmproj else None
        if self.encoder:
            lifetime.callback(self.encoder.close)

        on_gpu = self.plan.placement not in ("cpu", "none")
        self.engine = Engine(
            runner, cache, drafters.speculator, n_parallel=self.settings.n_parallel, on_gpu=on_gpu
        )
        lifetime.callback(self.engine.flush)
        has_threads = bool(self.settings.ram_bytes) or cache.is_on_disk
        self.engine.lock.fork_obstacle = forking.prepare(
            lifetime, on_gpu=on_gpu, has_readers=has_threads
        )
        drafter = str(drafters.source) if drafters.source else None
        self.plan = dataclasses.replace(self.plan, drafter=drafter, features=drafters.features)
        del self._request  # which may lead back to the model's subclass, and so keep it alive

    def _new_encoder(self, context: Any, cache: PromptCache, path: str) -> Encoder:
        identity = str(Weights(read_facts(path))) if cache.is_on_disk else UNKNOWN
        return Encoder(
            path,
            context.model.model,
            n_threads=context.params.n_threads_batch,
            gpu=self._encoders_gpu,
            identity=identity or uuid.uuid4().hex,
        )

    def _new_prompt_cache(self, runner: Runner) -> PromptCache:
        drafter = self.drafters.context_with_kv
        if not (self.settings.prompt_cache_disk_mib and runner.has_memory):
            return PromptCache(runner, drafter)
        if not (place := prompt_files.place_for(self.origin)):
            return PromptCache(runner, drafter)
        weights = f"{place.weights} {drafter and self.drafters.source}"
        return PromptCache(runner, drafter, place.folder, weights)


@contextlib.contextmanager
def _reporting(params: Any, progress: Callable[[float], object]) -> Iterator[None]:
    """An exception in the callback stops the load, and is raised in place of llama.cpp's error."""
    raised: list[BaseException] = []

    def report(share: float, _: object) -> bool:
        progress(share)
        return True

    # Unlike a `try` in the function, this also gets a Ctrl+C that was waiting when it began.
    callback = ffi.callback(
        "bool(float, void *)", report, False, lambda _kind, error, _trace: raised.append(error)
    )
    params.progress_callback = llama.llama_progress_callback(int(ffi.cast("uintptr_t", callback)))
    try:
        yield
    finally:
        params.progress_callback = llama.llama_progress_callback()  # a drafter copies these
        if raised:
            raise raised.pop() from None


def at_exit(engine: Engine) -> Callable[[], None]:
    """For a model that the program never closes."""

    def flush() -> None:
        with contextlib.suppress(RuntimeError), engine.lock.hold():  # it is closed, or forked
            engine.flush()

    return flush
