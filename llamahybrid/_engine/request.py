"""What the engine is asked for: the tokens that follow a prompt."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from llamahybrid._engine.cancellation import cancelled
from llamahybrid._engine.images import Tile, by_position
from llamahybrid._engine.runner import Tokens
from llamahybrid._engine.sequence import Snapshot, TokenSequence


class Client:
    """Gets a request's tokens, on whichever thread runs the engine's step."""

    def started(self, sequence: TokenSequence) -> None:
        """The sequence holds as much of the prompt as could be reused."""

    def progressed(self, n_read: int, n_prompt: int) -> None:
        """So many tokens of the prompt have been reused or read."""

    def read(self, sequence: TokenSequence, positions: range) -> None:
        """If the request `reads_logits`: these have just been decoded."""

    def draw(self, sequence: TokenSequence) -> int:
        raise NotImplementedError

    def add(self, token: int, sequence: TokenSequence) -> bool:
        """Whether to go on. The sequence still ends before the token, and has its logits."""
        return True


class Request:
    def __init__(
        self,
        prompt: Tokens,
        max_tokens: int,
        client: Client,
        *,
        drafting: Any = None,
        is_chat: bool = False,
        reads_logits: int | None = None,
        snapshot: Snapshot | None = None,
        tiles: Sequence[Tile] = (),
    ) -> None:
        """`drafting` is the drafter's business. A chat's reply may come back in a later prompt.

        The client reads the logits of every position from `reads_logits` on. A `snapshot` holds
        the start of a prompt whose images a program has decoded itself. `tiles` are those of the
        prompt's negative tokens.
        """
        self._tokens: Tokens = np.concatenate([prompt, np.zeros(max_tokens, np.intc)])
        self.length = self.n_prompt = len(prompt)
        self.tiles = by_position(prompt, tiles)
        self.n_extra_cells = sum(tile.n_extra_cells for tile in tiles)
        self._n_reported = -1
        self.client: Client | None = client  # None once it has ended, which frees the client
        self.drafting, self.is_chat, self.reads_logits = drafting, is_chat, reads_logits
        self.snapshot, self.keeps_snapshot = snapshot, snapshot is not None
        self.allowance: float = math.inf  # the tokens that it may yet get before it pauses
        self.is_patient = False  # nobody watches its tokens arrive
        self.sequence: TokenSequence | None = None  # while it is in the context
        self.error: BaseException | None = None
        self.n_reused: int | None = None  # of the prompt, once it has started
        self.turn = 0.0  # the tokens that it may yet get before others may take its place
        self.prefill_seconds = self.decode_seconds = 0.0
        self.cancelled: threading.Event | None = cancelled.get()  # by the task that awaits it

    @property
    def tokens(self) -> Tokens:
        """The prompt, and the reply so far."""
        return self._tokens[: self.length]

    @property
    def n_drawn(self) -> int:
        return self.length - self.n_prompt

    @property
    def n_left(self) -> int:
        return len(self._tokens) - self.length

    @property
    def has_ended(self) -> bool:
        return self.client is None or bool(self.cancelled and self.cancelled.is_set())

    @property
    def is_wanted(self) -> bool:
        return self.allowance > 0 and not self.has_ended

    def n_cells_before(self, position: int) -> int:
        """The tokens as users count them: under M-RoPE, an image has more than it has positions."""
        return position + sum(
            tile.n_extra_cells for at, tile in self.tiles.items() if at < position
        )

    def report_progress(self, position: int) -> None:
        """The prefill has got so far. The client hears only of more than it knows."""
        if (position := min(position, self.n_prompt)) > self._n_reported and (
            client := self.client
        ):
            self._n_reported = position
            client.progressed(self.n_cells_before(position), self.n_prompt + self.n_extra_cells)

    def append(self, token: int) -> None:
        self._tokens[self.length] = token
        self.length += 1
        self.allowance -= 1
        self.turn -= 1

    def end(self, error: BaseException | None = None) -> None:
        """Any thread may call it at any time, as the garbage collector does."""
        self.error = self.error or error
        self.client = None
