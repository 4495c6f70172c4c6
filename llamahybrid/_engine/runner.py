"""One call of llama_decode, and its logits."""

from __future__ import annotations

import concurrent.futures
import contextlib
import contextvars
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import numpy.typing as npt

from llamahybrid._engine.cancellation import check_cancellation
from llamahybrid._native import as_pointer, ffi, lib, llama, text, with_native_errors
from llamahybrid._native.model import CLOSED

Tokens = npt.NDArray[np.intc]
Floats = npt.NDArray[np.float32]
Entry = tuple[int, int, int, bool]  # a token, its sequence and position, and if it gives logits
NO_ROOM = 1  # llama_decode's status
LAST_ROW = -1


class ContextFullError(RuntimeError):
    """The sequences of a batch do not fit the KV cache together."""


def decode_error(context: Any, otherwise: str) -> Exception:
    failure = text(lib.lh_disk_failure(context))
    return OSError(failure) if failure else RuntimeError(otherwise)


def shared_prefix(a: npt.ArrayLike, b: npt.ArrayLike) -> int:
    a, b = np.asarray(a), np.asarray(b)
    size = min(len(a), len(b))
    return int(np.append(a[:size] != b[:size], True).argmax())


class Runner:
    def __init__(self, context: Any) -> None:
        self._context, model, params = context, context.model.model, context.params
        self.has_memory = bool(context.memory)
        self.n_vocab: int = context.model.n_vocab()
        self.n_ctx: int = llama.llama_n_ctx_seq(self.ctx)  # for one sequence
        self.n_batch: int = llama.llama_n_batch(self.ctx) if self.has_memory else 1
        self.n_ubatch: int = min(self.n_batch, llama.llama_n_ubatch(self.ctx))
        self.has_expert_cache = bool(params.moe_cache_size)
        reserved = lib.LH_RESERVED_OUTPUTS if self.has_expert_cache else self.n_batch
        self.most_outputs: int = min(self.n_batch, reserved)
        self.is_recurrent = bool(
            llama.llama_model_is_recurrent(model) or llama.llama_model_is_hybrid(model)
        )
        self.shares_cells = bool(params.kv_unified) or params.n_seq_max == 1
        self.has_logits = False
        self._thread: ThreadPoolExecutor | None = None
        self.share_done = 0.0  # of the batch that is running, if it runs layer by layer
        self._is_awaited = False
        self.before_next_batch: list[Callable[[], None]] = []
        # Frees cells that are not these sequences', and says whether there were any.
        self.make_room: Callable[[Collection[int]], bool] = lambda _: False

    @property
    def ctx(self) -> Any:
        if self._context.ctx is None:
            raise RuntimeError(CLOSED)
        return self._context.ctx

    @property
    def pointer(self) -> Any:
        return as_pointer("struct llama_context", self.ctx)

    @property
    def memory(self) -> Any:
        if self.share_done:
            raise RuntimeError(
                "a callback cannot use the model's memory while a prompt is being read"
            )
        if not (memory := llama.llama_get_memory(self.ctx)):
            raise RuntimeError("this model cannot generate: it is an encoder, or vocab_only")
        return memory

    def checked(self, tokens: Iterable[int], *, after: int = 0) -> Tokens:
        given = np.array(list(tokens))
        if given.size and (given.ndim != 1 or given.dtype.kind not in "iu"):
            raise TypeError("tokens must be a flat list of integers")
        if (wrong := given[(given < 0) | (given >= self.n_vocab)]).size:
            raise ValueError(f"{wrong[0]} is not a token: the vocabulary has {self.n_vocab}")
        if (length := after + len(given)) > self.n_ctx:
            raise ValueError(f"Requested tokens ({length}) exceed context window of {self.n_ctx}")
        return given.astype(np.intc)

    def end_batch(self) -> None:
        """Lets the sequences of the last batch take what they still need of it."""
        while self.before_next_batch:
            self.before_next_batch.pop()()

    def decode(
        self, entries: Sequence[Entry], check: Callable[[], None] = check_cancellation
    ) -> None:
        """`check` is called during a long batch. If it raises, as Ctrl+C does, the batch is undone."""
        self.end_batch()
        self.has_logits, array = False, ffi.new("struct lh_entry[]", entries)
        run = functools.partial(lib.lh_run_entries, self.pointer, array, len(array))
        is_long = len(entries) > self.n_ubatch
        with self._watched(len(entries), check) if is_long else contextlib.nullcontext():
            while not self._on_steady_thread(run):
                if not self.make_room({entry[1] for entry in entries}):
                    raise ContextFullError("the KV cache has no room for this batch")
        self.has_logits = any(entry[3] for entry in reversed(entries))

    def decode_with(self, run: Callable[[], int]) -> None:
        """For batches that llama.cpp makes itself, and that give no logits. `run` returns the status."""
        self.end_batch()
        self.has_logits = False
        if not self._on_steady_thread(run):
            raise ContextFullError("the KV cache has no room for this image")

    @contextlib.contextmanager
    def _watched(self, n_tokens: int, check: Callable[[], None]) -> Iterator[None]:
        raised: list[BaseException] = []

        def go_on(_: Any, n_done: int) -> bool:
            self.share_done = n_done / n_tokens
            check()
            return self._is_awaited

        # A signal's handler runs in the callback too, perhaps before its first line.
        self._watcher = ffi.callback(
            "bool(void *, int)", go_on, False, lambda _, error, __: raised.append(error)
        )
        self._is_awaited = True
        try:
            lib.lh_watch_passes(self.pointer, ffi.new("struct lh_pass_watcher *", [self._watcher]))
            yield
        except RuntimeError:
            if raised:
                raise raised.pop() from None
            raise
        finally:
            lib.lh_watch_passes(self.pointer, ffi.NULL)
            self.share_done = 0.0

    def keep_to_one_thread(self, *, wanted: bool) -> None:
        """OpenMP starts a team for each thread that decodes, and changing teams at every token is slow."""
        if wanted and not self._thread:
            self._thread = ThreadPoolExecutor(1, "llamahybrid-decode")
        elif self._thread and not wanted:
            self._thread.shutdown()
            self._thread = None

    def _on_steady_thread(self, run: Callable[[], int]) -> bool:
        if not self._thread:
            return self._try_to_decode(run)
        result = self._thread.submit(contextvars.copy_context().run, self._try_to_decode, run)
        try:
            return result.result()
        except BaseException:
            self._is_awaited = False
            raise
        finally:
            concurrent.futures.wait([result])  # after a Ctrl+C too, as it is using the context

    def _try_to_decode(self, run: Callable[[], int]) -> bool:
        with with_native_errors(RuntimeError):
            if (status := run()) in (0, NO_ROOM):
                return not status
            raise decode_error(self.pointer, f"llama_decode returned {status}")

    def logits(self, row: int) -> Floats:
        """llama.cpp's own array for an entry of the last batch, valid until the next."""
        if not (values := llama.llama_get_logits_ith(self.ctx, row)):
            raise ValueError("this model gives no logits")
        return np.ctypeslib.as_array(values, (self.n_vocab,))
