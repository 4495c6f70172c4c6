"""The tokens in a context's memory: decoding more of them, and going back."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, Protocol

import numpy as np
import numpy.typing as npt

from llamahybrid._engine.cancellation import check_cancellation
from llamahybrid._engine.checkpoints import Checkpoint, Checkpoints
from llamahybrid._native import as_pointer, ffi, lib, llama, text, with_native_errors
from llamahybrid._native.model import CLOSED
from llamahybrid._settings.limits import OFFLOAD_BATCH

Tokens = npt.NDArray[np.intc]
Floats = npt.NDArray[np.float32]
Outputs = Literal["none", "last", "all"]
CHECKPOINT_INTERVAL = 2048


class Follower(Protocol):
    """Keeps a state of its own in step with a sequence."""

    def decoded(self, position: int, tokens: Tokens) -> None: ...

    def rewound(self, position: int) -> None: ...


class Logits(Protocol):
    """What a token is drawn from: `tokens[:length]`, and the model's logits after them."""

    tokens: Tokens
    length: int

    @property
    def pointer(self) -> Any: ...

    def row(self, position: int | None = None) -> int: ...

    def logits(self, position: int | None = None) -> Floats: ...


def shared_prefix(a: npt.ArrayLike, b: npt.ArrayLike) -> int:
    a, b = np.asarray(a), np.asarray(b)
    size = min(len(a), len(b))
    return int(np.append(a[:size] != b[:size], True).argmax())


class TokenSequence:
    """`tokens[:length]` is the truth. The memory may hold more, such as a rejected draft, until
    the next decode. So an exception, or an abandoned stream, leaves nothing to repair."""

    def __init__(self, context: Any) -> None:
        self._context, model = context, context.model.model
        self.n_vocab: int = context.model.n_vocab()
        self.tokens: Tokens = np.zeros(context.n_ctx(), np.intc)
        self.length = 0
        self.version = 0  # changes with the memory or the logits
        self.embedded_until = 0  # before this, someone else has decoded images
        self.scores: Floats | None = None  # if set, it gets the logits of every position
        self.followers: list[Follower] = []
        self.checkpoints = Checkpoints()
        self.n_batch: int = llama.llama_n_batch(self.ctx) if context.memory else 1
        self.recurrent: bool = llama.llama_model_is_recurrent(model) or llama.llama_model_is_hybrid(
            model
        )
        self._window: int = 0 if context.params.swa_full else llama.llama_model_n_swa(model)
        self._most_outputs: int = (
            lib.LH_RESERVED_OUTPUTS if context.params.moe_cache_size else self.n_batch
        )
        self.prompt_length = 0  # of the last prompt, to show progress by
        self.n_reused = 0  # of its tokens
        self.least_length = 0  # since its reader last set it
        self._batch_start = 0
        self._with_logits = range(0)  # positions

    @property
    def ctx(self) -> Any:
        if self._context.ctx is None:
            raise RuntimeError(CLOSED)
        return self._context.ctx

    @property
    def pointer(self) -> Any:
        return as_pointer("struct llama_context", self.ctx)

    def checked(self, tokens: Iterable[int], *, after: int = 0) -> Tokens:
        given = np.array(list(tokens))
        if given.size and (given.ndim != 1 or given.dtype.kind not in "iu"):
            raise TypeError("tokens must be a flat list of integers")
        if (wrong := given[(given < 0) | (given >= self.n_vocab)]).size:
            raise ValueError(f"{wrong[0]} is not a token: the vocabulary has {self.n_vocab}")
        self._check_room(after + len(given))
        return given.astype(np.intc)

    def _check_room(self, length: int) -> None:
        if length > len(self.tokens):
            raise ValueError(
                f"Requested tokens ({length}) exceed context window of {len(self.tokens)}"
            )

    def has_logits(self, position: int) -> bool:
        return position in self._with_logits

    def row(self, position: int | None = None) -> int:
        """Where llama.cpp has the logits that follow this position; by default, the last."""
        position = self.length - 1 if position is None else position
        if position not in self._with_logits:
            raise ValueError(f"there are no logits for position {position}")
        return position - self._batch_start

    def logits(self, position: int | None = None) -> Floats:
        """llama.cpp's own array, valid until the next decode."""
        return self.logits_in(self.row(position))

    def logits_in(self, row: int) -> Floats:
        if not (values := llama.llama_get_logits_ith(self.ctx, row)):
            raise ValueError("this model gives no logits")
        return np.ctypeslib.as_array(values, (self.n_vocab,))

    def forget_logits(self) -> None:
        self._with_logits = range(0)
        self.version += 1

    def set_length(self, length: int) -> None:
        """For programs that cut the sequence short, or have added to the memory themselves."""
        self.least_length = min(self.least_length, length)
        if length != self.length:
            self.embedded_until = (
                length if length > self.length else min(length, self.embedded_until)
            )
            self.length, self._with_logits = length, range(0)
            self.version += 1
            self.checkpoints.newest_within(length)

    def prefill(self, prompt: Sequence[int] | Tokens, marks: Iterable[int] = ()) -> None:
        """Runs only what is not there already. A later prompt is likely to diverge at a mark."""
        shared = shared_prefix(self.tokens[: self.length], prompt)
        if (
            shared == len(prompt) == self.length
            and self.has_logits(shared - 1)
            and self._n_held() >= shared
        ):
            self.n_reused = shared
            return
        self.checked(prompt[shared:], after=shared)
        self.prompt_length = len(prompt)
        self.rewind(min(shared, len(prompt) - 1))
        self.n_reused = self.length
        if self.recurrent or self._window:
            # Counted from here, so that they cut no batch in two.
            interval = max(CHECKPOINT_INTERVAL, self.n_batch)
            regular = range(self.length + interval, len(prompt) - OFFLOAD_BATCH, interval)
            newest = self.checkpoints.newest_within(self.length)
            for mark in sorted({*marks, *regular}):
                if self.length <= mark < len(prompt) and mark > (newest.position if newest else 0):
                    self.extend(prompt[self.length : mark], "none")
                    self.checkpoints.add(Checkpoint.take(self.ctx, mark))
        self.extend(prompt[self.length :], "last")

    def extend(
        self,
        tokens: Sequence[int] | Tokens,
        outputs: Outputs,
        after_batch: Callable[[range], None] | None = None,
    ) -> None:
        added = self.checked(tokens, after=self.length)
        every_logit = outputs == "all" or self.scores is not None
        size = min(self.n_batch, self._most_outputs) if every_logit else self.n_batch
        for start in range(0, len(added), size):
            self.sync_memory()
            batch = added[start : start + size]
            last = start + len(batch) == len(added)
            self._decode(batch, outputs if last or outputs == "all" else "none")
            self.length += len(batch)
            if after_batch:
                after_batch(range(self.length - len(batch), self.length))

    def step(self, token: int, draft: Sequence[int]) -> None:
        """Adds the token, and runs the draft after it on trial. All must be in the vocabulary."""
        self._check_room(self.length + 1 + len(draft))
        self.sync_memory()
        if self.recurrent and len(draft) > llama.llama_n_rs_seq(self.ctx):
            self.checkpoints.before_draft = Checkpoint.take(self.ctx, self.length)
        self._decode(np.array([token, *draft], np.intc), "all")
        self.length += 1

    def accept(self) -> None:
        """The next token of the draft was right."""
        self.length += 1

    def sync_memory(self) -> None:
        """Makes the memory hold exactly `tokens[:length]`."""
        length = self.length
        if self._n_held() != length:
            self.rewind(length)
            missing = self.tokens[self.length : length]
            # To the expert cache, a batch without outputs is a prompt.
            self.extend(missing, "all" if len(missing) < OFFLOAD_BATCH else "none")

    def rewind(self, position: int) -> None:
        """To this position or, if the memory cannot, to an earlier one."""
        memory = self._memory()
        position = min(position, self._n_held())
        if not (position and self._window_reaches(position) and self._cut(position)):
            checkpoint = self.checkpoints.newest_within(position)
            position = checkpoint.position if checkpoint else 0
            self.length, self._with_logits = min(self.length, position), range(0)
            if not (
                position and checkpoint and checkpoint.restore(self.ctx) and self._cut(position)
            ):
                self.length = position = 0
                llama.llama_memory_clear(memory, self.recurrent)
        self.set_length(position)
        self.version += 1
        self.embedded_until = min(self.embedded_until, position)
        self.checkpoints.newest_within(position)
        for follower in self.followers:
            follower.rewound(position)

    def _cut(self, position: int) -> bool:
        return bool(llama.llama_memory_seq_rm(self._memory(), 0, position, -1))

    def _window_reaches(self, position: int) -> bool:
        if not self._window or self.recurrent:
            return True
        return bool(
            llama.llama_memory_seq_pos_min(self._memory(), 0) <= max(0, position - self._window)
        )

    def _memory(self) -> Any:
        if not (memory := llama.llama_get_memory(self.ctx)):
            raise RuntimeError("this model cannot generate: it is an encoder, or vocab_only")
        return memory

    def _n_held(self) -> int:
        return int(llama.llama_memory_seq_pos_max(self._memory(), 0)) + 1

    def _decode(self, tokens: Tokens, outputs: Outputs) -> None:
        start, end = self.length, self.length + len(tokens)
        first_output = {"all": start, "last": end - 1, "none": end}[
            "all" if self.scores is not None else outputs
        ]
        self.tokens[start:end] = tokens
        self.forget_logits()
        self._run(start, tokens, first_output)
        self._batch_start, self._with_logits = start, range(first_output, end)
        if self.scores is not None:
            for position in range(start, end):
                self.scores[position] = self.logits(position)
        for follower in self.followers:
            follower.decoded(start, tokens)

    def _run(self, position: int, tokens: Tokens, first_output: int) -> None:
        array = ffi.from_buffer("int32_t[]", tokens)
        batch = ffi.new("struct lh_batch *", (len(array), position, first_output - position, array))
        self.run(lib.lh_run_batch, batch)

    def run(self, function: Callable[..., int], *arguments: Any) -> None:
        """One of the library's ways to decode."""
        check_cancellation()
        with with_native_errors(RuntimeError):
            if status := function(self.pointer, *arguments):
                if failure := text(lib.lh_disk_failure(self.pointer)):
                    raise OSError(failure)
                raise RuntimeError(f"llama_decode returned {status}")

    def keep_scores(self) -> Floats:
        """From now on, and by running the sequence again, for what is there."""
        if self.scores is None:
            self.scores = np.empty((len(self.tokens), self.n_vocab), np.float32)
            if self.length and not self.embedded_until:
                tokens = self.tokens[: self.length].copy()
                self.rewind(0)
                self.extend(tokens, "all")
        return self.scores
