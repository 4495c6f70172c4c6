"""Lets threads and streams share one model."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Generator, Iterator
from typing import Any, TypeVar

from llamahybrid._engine.cancellation import check_cancellation
from llamahybrid._native.model import CLOSED

Item = TypeVar("Item")
PATIENCE_SECONDS = 2.0


class ModelLock:
    """A call has the model to itself until it returns.

    A stream cannot, as its reader may walk away. It keeps other threads waiting for as long as it
    is being read; after a pause they go ahead, and the stream restores its state if it resumes.
    """

    def __init__(self) -> None:
        self.mutex = threading.RLock()
        self.lifetime = threading.RLock()  # keeps the model open, while others may use it
        self.closed = False
        self.fork_obstacle, self._process = "", os.getpid()
        self._depth = 0
        self._claim: tuple[object, int, float] | None = None  # stream, thread, time

    @contextlib.contextmanager
    def hold(self, stream: object = None) -> Iterator[None]:
        if self.fork_obstacle and os.getpid() != self._process:
            raise RuntimeError(
                f"a forked process cannot use this model, as {self.fork_obstacle} stayed with the parent; "
                'load the model after the fork, or use multiprocessing\'s "spawn"'
            )
        while True:
            with self.mutex:
                check_cancellation()
                if self.closed:
                    raise RuntimeError(CLOSED)
                if self._depth or not self._claimed_by_another(stream):
                    self._depth += 1
                    try:
                        yield
                    finally:
                        self._depth -= 1
                    return
            time.sleep(0.005)

    def stream(self, items: Generator[Item, Any, None]) -> Generator[Item, Any, None]:
        """To be called while the lock is held."""
        self._renew(key := object())
        return self._step_through(items, key)

    def _step_through(
        self, items: Generator[Item, Any, None], key: object
    ) -> Generator[Item, Any, None]:
        sent = None
        try:
            while True:
                with self.hold(key):
                    try:
                        item = items.send(sent)
                    except StopIteration:
                        return
                    self._renew(key)
                sent = yield item
        finally:  # without the lock: the garbage collector may run this on any thread
            if (claim := self._claim) and claim[0] is key:
                self._claim = None

    def _renew(self, stream: object) -> None:
        self._claim = stream, threading.get_ident(), time.monotonic()

    def _claimed_by_another(self, stream: object) -> bool:
        if not (claim := self._claim):
            return False
        owner, thread, renewed = claim
        recent = time.monotonic() - renewed < PATIENCE_SECONDS
        return recent and owner is not stream and thread != threading.get_ident()
