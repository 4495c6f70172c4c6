"""The tokens of one sequence in a context's memory: decoding more of them, and going back."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np

from llamahybrid._engine import sequence_state
from llamahybrid._engine.cancellation import check_cancellation
from llamahybrid._engine.images import Tile
from llamahybrid._engine.prompt_cache import PromptCache, Text
from llamahybrid._engine.runner import LAST_ROW, Entry, Floats, Runner, Tokens, shared_prefix
from llamahybrid._engine.sequence_state import CHECKPOINT, WHOLE, Bytes
from llamahybrid._native import llama

Outputs = Literal["none", "last", "all"]
NO_IMAGES = range(0)


class Follower(Protocol):
    """A drafter's own state for a sequence, which it keeps in step with it."""

    def decoded(self, position: int, tokens: Tokens, first_row: int) -> None: ...

    def rewound(self, position: int) -> None: ...

    def flush(self) -> None:
        """The prompt cache is about to copy the drafter's memory."""

    def restored(self) -> None:
        """The sequence's tokens since the last rewind have come from the prompt cache."""


class Chunk(NamedTuple):
    """A sequence's part of a batch. The last `n_drafted` tokens are on trial."""

    sequence: TokenSequence
    tokens: Sequence[int]
    outputs: Outputs
    n_drafted: int = 0


@dataclass
class Snapshot:
    """A sequence outside the context, for one that its tokens alone may not bring back."""

    tokens: Tokens
    length: int
    images: range
    adapters: int
    scores: Floats | None
    last_logits: Floats | None
    memory: Bytes


class TokenSequence:
    """`tokens[:length]` is the truth. The memory may hold more, such as a rejected draft, or less,
    until it is next used. So an exception, or an abandoned stream, leaves nothing to repair."""

    def __init__(self, runner: Runner, cache: PromptCache, number: int) -> None:
        self.runner, self._cache, self.id = runner, cache, number
        self.tokens: Tokens = np.zeros(runner.n_ctx, np.intc)
        self.length = 0
        self.images = NO_IMAGES  # the positions that a program has filled itself
        self.scores: Floats | None = None  # if set, it gets the logits of every position
        self.followers: list[Follower] = []
        self._adapters = 0  # that its first token was read with
        self._row_offset = 0  # from a position to its row in the last batch
        self._with_logits = range(0)  # positions
        self._last_logits: Floats | None = None  # kept through other sequences' batches
        self._batch_start: int | None = None  # its first position in the last batch, if it had any
        self._before_draft: tuple[int, Bytes] | None = None

    def has_logits(self) -> bool:
        """After its last token."""
        is_kept = self._last_logits is not None and self.runner.has_logits
        return is_kept or self.length - 1 in self._with_logits

    def row(self, position: int | None = None) -> int:
        """Of the last batch: the one with the logits after this position, or any if they are kept."""
        position = self.length - 1 if position is None else position
        if position in self._with_logits:
            return position + self._row_offset
        if position == self.length - 1 and self.has_logits():
            return LAST_ROW
        raise ValueError(f"there are no logits for position {position}")

    def logits(self, position: int | None = None) -> Floats:
        """After this position; by default, the last. They are valid until the next batch."""
        if (row := self.row(position)) == LAST_ROW and self._last_logits is not None:
            return self._last_logits
        return self.runner.logits(row)

    def accept(self, token: int) -> bool:
        """Adds the token if it is the next of the last batch's draft."""
        if is_next := self.length in self._with_logits and self.tokens[self.length] == token:
            self.length += 1
        return bool(is_next)

    def set_length(self, length: int) -> None:
        """For programs that cut the sequence short, or have added to the memory themselves."""
        if length > self.length:
            self.images = range(self.images.start if self.images else self.length, length)
        if length != self.length:
            self._shorten(length)

    def _shorten(self, length: int) -> None:
        self.length, self._with_logits, self._last_logits = length, range(0), None
        self.images = range(self.images.start, min(self.images.stop, length))

    def begin(self, prompt: Tokens, most: int, others: Sequence[TokenSequence] = ()) -> None:
        """Takes as much of the prompt as has been read before, up to `most` tokens."""
        held, adapters = self._held(), self._cache.adapters()
        n_kept = shared_prefix(held.tokens, prompt)
        donors = [each for each in others if each.n_shared(prompt) > n_kept]
        for each in [self] * (n_kept < len(held.tokens)) + donors:
            each._flush_followers()
        self._shorten(0)
        text = Text(self.id, prompt, adapters)
        n_reused = self._cache.begin(held, text, most, [each._held() for each in donors])
        self.tokens[:n_reused], self._adapters = prompt[:n_reused], adapters
        self._moved_to(n_reused, n_kept)

    def n_shared(self, prompt: Tokens) -> int:
        return shared_prefix(self.tokens[: self.length], prompt)

    def rewind(self, position: int) -> None:
        """To this position or, if the memory cannot, to an earlier one."""
        self._shorten(min(position, self.length))
        self._take_back()
        if self.images:
            if not self._holds_all():
                raise RuntimeError("the model no longer has the images of this prompt")
        elif self._n_held() != self.length or not self.length:
            n_kept = min(self._n_held(), self.length)
            text = Text(self.id, self.tokens[: self.length], self._adapters)
            self._moved_to(self._cache.rewind(text), n_kept)

    def _moved_to(self, length: int, n_kept: int) -> None:
        self.length, self._batch_start = length, None
        if length > n_kept:
            self.scores = None  # `keep_scores` makes them again
        for follower in self.followers:
            follower.rewound(min(length, n_kept))
            if length > n_kept:
                follower.restored()

    def settle(self) -> None:
        """Makes `length` what the memory holds: no draft, and nothing that it has lost."""
        self._end_batch()
        if not self._holds_all():
            self.rewind(self.length)

    def is_intact(self) -> bool:
        """A program may have cleared the memory, or changed the adapters."""
        return self._n_held() >= self.length and self._adapters == self._cache.adapters()

    def _holds_all(self) -> bool:
        if self.images and self.length == self.images.stop:  # an image's cells may share a position
            return self.images.start < self._n_held() <= self.length
        return self._n_held() == self.length

    def _n_held(self) -> int:
        return int(llama.llama_memory_seq_pos_max(self.runner.memory, self.id)) + 1

    def _end_batch(self, *, keep_logits: bool = False) -> None:
        if keep_logits and self.length - 1 in self._with_logits:
            self._last_logits = self.logits().copy()
        self._with_logits = range(0)
        self._take_back()
        self._batch_start = None

    def _take_back(self) -> None:
        """A recurrent state's snapshots are valid only until the next batch, whoever's that is."""
        is_recent = self._batch_start is not None and self._batch_start <= self.length
        can_cut = is_recent or (self.images and not self.runner.is_recurrent)
        if self._n_held() <= self.length or not can_cut:
            return  # for anything further back, `rewind` asks the prompt cache
        if llama.llama_memory_seq_rm(memory := self.runner.memory, self.id, self.length, -1):
            return
        if self._before_draft:
            position, state = self._before_draft
            if sequence_state.write(self.runner.ctx, self.id, CHECKPOINT, state):
                llama.llama_memory_seq_rm(memory, self.id, position, -1)
            else:
                llama.llama_memory_seq_rm(memory, self.id, -1, -1)

    def _held(self) -> Text:
        """What the prompt cache may have of it."""
        if self._n_held() > self.length:
            self._end_batch(keep_logits=True)
        end = self.images.start if self.images else self.length
        if self._adapters != self._cache.adapters():  # they may have changed in the middle of it
            end = 0
        end = min(end, self._n_held())
        while end and self.tokens[end - 1] < 0:  # the cache cannot go on from an image's end
            end -= 1
        return Text(self.id, self.tokens[:end].copy(), self._adapters)

    def _flush_followers(self) -> None:
        for follower in self.followers:
            follower.flush()

    def next_checkpoint(self) -> int:
        """The position at which a prefill must stop, for `prefilled`."""
        return (
            len(self.tokens) if self.images else self._cache.next_checkpoint(self.id, self.length)
        )

    def expect_fork(self, position: int) -> None:
        self._cache.expect_fork(self.id, position)

    def prefilled(self) -> None:
        if self._cache.is_on_disk:
            self._flush_followers()
        self._cache.prefilled(self._held())

    def replied(self, tokens: Tokens, n_prompt: int) -> None:
        """`tokens` are its own and the last that was drawn. `n_prompt` is 0 unless it is a chat."""
        if not (n_prompt or self._cache.is_on_disk) or len(self._held().tokens) < self.length:
            return
        if self._cache.is_on_disk:
            self._flush_followers()
        self._cache.replied(Text(self.id, tokens, self._adapters), n_prompt)

    def store(self, *, waits_for_disk: bool = False) -> None:
        if self.length:
            self._flush_followers()
            (self._cache.flush if waits_for_disk else self._cache.store)(self._held())

    def newest_checkpoint(self) -> tuple[int, Bytes] | None:
        return self._cache.newest_checkpoint(self._held())

    def add_checkpoint(self, position: int, state: Bytes) -> None:
        if 0 < position <= len((held := self._held()).tokens):
            self._cache.add_checkpoint(held._replace(tokens=held.tokens[:position]), state)

    def adopt(self, tokens: Tokens, images: range = NO_IMAGES) -> None:
        """Someone has put these into its memory, which was empty."""
        self.tokens[: len(tokens)], self.length, self.images = tokens, len(tokens), images
        self._adapters = self._cache.adapters()

    def snapshot(self) -> Snapshot:
        last_logits = self.logits().copy() if self.has_logits() else None
        self._end_batch(keep_logits=True)
        scores = None if self.scores is None else self.scores[: self.length].copy()
        memory = sequence_state.read(self.runner.ctx, self.id, WHOLE)
        return Snapshot(
            self.tokens.copy(),
            self.length,
            self.images,
            self._adapters,
            scores,
            last_logits,
            memory,
        )

    def load(self, snapshot: Snapshot) -> None:
        self.store()
        self.rewind(0)
        while not sequence_state.write(self.runner.ctx, self.id, WHOLE, snapshot.memory):
            if not self.runner.make_room([self.id]):
                raise RuntimeError("the KV cache has no room for this sequence")
        self.adopt(snapshot.tokens[: snapshot.length], snapshot.images)
        self._adapters, self._last_logits = snapshot.adapters, snapshot.last_logits
        self.set_scores(snapshot.scores)

    def set_scores(self, known: Floats | None) -> None:
        if self.scores is not None and known is not None and len(known) == self.length:
            self.scores[: self.length] = known
        else:
            self.scores = None

    def keep_scores(self) -> Floats:
        """From now on, and by running the sequence again, for what is there."""
        if self.scores is None:
            self.scores = np.empty((len(self.tokens), self.runner.n_vocab), np.float32)
            if self.length and not self.images and self.tokens[: self.length].min() >= 0:
                tokens = self.tokens[: self.length].copy()
                self.rewind(0)
                self.extend(tokens, "all")
        return self.scores

    def extend(self, tokens: Iterable[int], outputs: Outputs) -> None:
        """At once, beside the engine's steps. What the memory has lost is read again first."""
        added, length = self.runner.checked(tokens, after=self.length), self.length
        self.tokens[length : (end := length + len(added))] = added
        self._end_batch(keep_logits=end == length)
        self.settle()
        every_logit = outputs == "all" or self.scores is not None
        size = self.runner.most_outputs if every_logit else self.runner.n_batch
        while (start := self.length) < end:
            check_cancellation()
            batch = self.tokens[start : min(start + size, end)].tolist()
            is_last = start + len(batch) == end
            decode([Chunk(self, batch, outputs if is_last or outputs == "all" else "none")])

    def add_tile(self, tile: Tile, stand_ins: Tokens) -> None:
        """Text must follow before it is settled again: its memory may show fewer positions than it has."""
        self._end_batch()
        self._shorten(start := self.length)
        if not start:
            self._adapters = self._cache.adapters()
        tile.decode(self.runner, self.id, start)
        end = start + len(stand_ins)
        self.tokens[start:end], self.length = stand_ins, end
        if self.scores is not None:
            self.scores[start:end] = 0

    def read_last_token(self) -> None:
        """Unless it still has the logits after it."""
        if not (self.has_logits() and self._n_held() >= self.length):
            tokens = self.tokens[: self.length].copy()
            self.rewind(self.length - 1)
            self.extend(tokens[self.length :], "last")

    def _entries(self, chunk: Chunk, first_row: int) -> list[Entry]:
        start, end = self.length, self.length + len(chunk.tokens)
        self.tokens[start:end], self._last_logits = chunk.tokens, None
        self._before_draft = None
        if not start:
            self._adapters = self._cache.adapters()
        if self.runner.is_recurrent and chunk.n_drafted > llama.llama_n_rs_seq(self.runner.ctx):
            self._before_draft = start, sequence_state.read(self.runner.ctx, self.id, CHECKPOINT)
        first = self._first_output(chunk)
        self._row_offset = first_row - start
        return [(token, self.id, at, at >= first) for at, token in enumerate(chunk.tokens, start)]

    def _first_output(self, chunk: Chunk) -> int:
        if chunk.outputs == "all" or self.scores is not None:
            return self.length
        return self.length + len(chunk.tokens) - (chunk.outputs == "last")

    def _decoded(self, chunk: Chunk) -> None:
        start, end = self.length, self.length + len(chunk.tokens)
        self._with_logits, self._batch_start = range(self._first_output(chunk), end), start
        # Only a program's own sequence, or one with images, is sampled from after a pause.
        keep_logits = not self.id or bool(self.images)
        self.runner.before_next_batch.append(
            functools.partial(self._end_batch, keep_logits=keep_logits)
        )
        if self.scores is not None:
            for position in range(start, end):
                self.scores[position] = self.logits(position)
        for follower in self.followers:
            follower.decoded(start, self.tokens[start:end], start + self._row_offset)
        self.length = end - chunk.n_drafted


def decode(chunks: Sequence[Chunk], check: Callable[[], None] = check_cancellation) -> None:
    """In one batch. Their sequences must be settled."""
    entries: list[Entry] = []
    for chunk in chunks:
        entries += chunk.sequence._entries(chunk, len(entries))
    chunks[0].sequence.runner.decode(entries, check)
    for chunk in chunks:
        chunk.sequence._decoded(chunk)
