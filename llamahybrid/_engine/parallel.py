"""Decodes many sequences in the same batches, so that an expert is read once for all of them."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from llamahybrid._engine.sequence import Floats, Logits, TokenSequence, shared_prefix
from llamahybrid._native import ffi, lib, llama
from llamahybrid._settings.load import LoadSettings

USUAL_PARALLEL = 16
EXPECTED_REPLY = 128  # tokens; a reply that outgrows the context waits, and is read again


class Job(Protocol):
    prompt: list[int]
    max_tokens: int

    def start(self, n_reused: int) -> None: ...

    def next_token(self, logits: Logits) -> int | None:
        """None once the job is done."""


def prepare_context(params: Any, settings: LoadSettings, model: Any) -> None:
    """Sequences share the KV cache, but each has its own recurrent state or sliding window."""
    recurrent = llama.llama_model_is_recurrent(model) or llama.llama_model_is_hybrid(model)
    is_free = not recurrent and (params.swa_full or not llama.llama_model_n_swa(model))
    asked = settings.n_parallel or (USUAL_PARALLEL if is_free else 1)
    batch_size = min(params.n_batch, params.n_ubatch)
    if params.embeddings:
        # With mean pooling, llama.cpp aborts unless the sequences divide a batch evenly.
        most = params.n_seq_max if is_free else min(asked, params.n_seq_max)
        params.n_seq_max = max(count for count in range(1, most + 1) if not batch_size % count)
    elif (n_slots := min(asked, batch_size - 1)) > 1:
        params.n_seq_max, params.kv_unified = n_slots + 1, True  # one more, for the shared prefix


def n_slots(sequence: TokenSequence) -> int:
    return max(1, int(llama.llama_n_seq_max(sequence.ctx)) - 1)


class _Slot:
    """A job's sequence. The memory holds `tokens[:n_held]`."""

    def __init__(self, job: Job, sequence: TokenSequence) -> None:
        self.job, self._sequence = job, sequence
        self.tokens = np.zeros(len(job.prompt) + job.max_tokens, np.intc)
        self.length = len(job.prompt)
        self.tokens[: self.length] = job.prompt
        self.n_held = self.last_row = 0

    @property
    def pointer(self) -> Any:
        return self._sequence.pointer

    def row(self, position: int | None = None) -> int:
        return self.last_row

    def logits(self, position: int | None = None) -> Floats:
        return self._sequence.logits_in(self.last_row)


class _Scheduler:
    def __init__(self, sequence: TokenSequence, jobs: Sequence[Job]) -> None:
        """The sequence holds what all the prompts begin with."""
        self._sequence, self._n_shared = sequence, sequence.length
        self._memory = llama.llama_get_memory(sequence.ctx)
        self._unstarted = collections.deque(jobs)
        self._waiting: collections.deque[_Slot] = collections.deque()
        self._running: dict[int, _Slot] = {}  # by sequence id, oldest first
        self._ids = set(range(1, n_slots(sequence) + 1))
        self._n_reused = sequence.n_reused if sequence.length else 0  # by the first job

    def run(self) -> None:
        try:
            while self._admit():
                while not self._fits(list(self._running.values()), 0):
                    self._waiting.appendleft(self._remove(next(reversed(self._running))))
                self._decode()
        finally:
            for number in list(self._running):
                self._remove(number)

    def _fits(self, slots: Sequence[_Slot], growth: int) -> bool:
        sizes = (min(slot.length + growth, len(slot.tokens)) - self._n_shared for slot in slots)
        return len(slots) < 2 or self._n_shared + sum(sizes) <= len(self._sequence.tokens)

    def _admit(self) -> bool:
        """Whether there is anything to decode."""
        while (free := self._ids - self._running.keys()) and (self._waiting or self._unstarted):
            if not self._waiting:
                self._waiting.append(_Slot(self._unstarted.popleft(), self._sequence))
            if not self._fits([*self._running.values(), self._waiting[0]], EXPECTED_REPLY):
                break
            self._running[min(free)] = slot = self._waiting.popleft()
            llama.llama_memory_seq_cp(self._memory, 0, min(free), -1, -1)
            if not slot.n_held:
                slot.job.start(self._n_reused)
            slot.n_held = self._n_reused = self._n_shared
        return bool(self._running)

    def _remove(self, number: int) -> _Slot:
        llama.llama_memory_seq_rm(self._memory, number, -1, -1)
        return self._running.pop(number)

    def _decode(self) -> None:
        entries: list[tuple[int, int, int, bool]] = []
        for number, slot in self._running.items():
            end = min(slot.length, slot.n_held + self._sequence.n_batch - len(entries))
            positions = range(slot.n_held, end)
            entries += [(slot.tokens[at], number, at, at == slot.length - 1) for at in positions]
            slot.n_held, slot.last_row = end, len(entries) - 1
        self._sequence.run(lib.lh_run_entries, ffi.new("struct lh_entry[]", entries), len(entries))
        for number, slot in list(self._running.items()):
            if slot.n_held < slot.length:
                continue
            if (token := slot.job.next_token(slot)) is None:
                self._remove(number)
            else:
                slot.tokens[slot.length] = token
                slot.length += 1


def decode_together(sequence: TokenSequence, jobs: Sequence[Job]) -> None:
    prompts = [sequence.checked(job.prompt) for job in jobs]
    # Each keeps its last token, for logits of its own.
    if n_shared := min(shared_prefix(prompts[0], prompt[:-1]) for prompt in prompts):
        sequence.forget_logits()
        sequence.prefill(prompts[0][:n_shared])
    else:
        sequence.rewind(0)
    sequence.forget_logits()
    try:
        _Scheduler(sequence, jobs).run()
    finally:
        if sequence.recurrent:  # its snapshots have been the other sequences' scratch space
            sequence.rewind(0)
