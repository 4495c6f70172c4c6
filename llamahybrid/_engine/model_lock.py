"""Lets threads share one model: first come, first served, and one of those that wait runs the engine for all."""

from __future__ import annotations

import collections
import contextlib
import os
import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeVar

from llamahybrid._engine.cancellation import cancelled, check_cancellation
from llamahybrid._native.model import CLOSED

Item = TypeVar("Item")


class _Turn:
    def __init__(self) -> None:
        self.thread, self.has_come = threading.get_ident(), threading.Event()


class ModelLock:
    """Re-entrant. Python's own locks are not fair: the thread that runs the steps would keep one."""

    def __init__(self) -> None:
        self._closed = False
        self.lifetime = threading.RLock()  # keeps the model open, while others may use it
        self.fork_obstacle, self._process = "", os.getpid()
        self._guard = threading.Lock()
        self._queue: collections.deque[_Turn] = collections.deque()  # the first has the model
        self._asleep: dict[_Turn, Callable[[], object]] = {}  # each until this is true
        self._stepper: _Turn | None = None
        self._is_in_step = False

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        if self.fork_obstacle and os.getpid() != self._process:
            raise RuntimeError(
                f"a forked process cannot use this model, as {self.fork_obstacle} stayed with the parent; "
                'load the model after the fork, or use multiprocessing\'s "spawn"'
            )
        with self._turn():
            self._check()
            yield

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        with self._turn(), self.lifetime:
            self._closed = True
            yield

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        if self._own_turn():
            yield
            return
        turn = _Turn()
        try:
            self._queue_up(turn)
            yield
        finally:
            with self._guard:
                self._leave(turn)

    def wait(self, is_ready: Callable[[], object], step: Callable[[], object]) -> None:
        """While the lock is held. Others get the model between the steps."""
        if self._is_in_step:
            raise RuntimeError("a callback cannot generate with the model that is calling it")
        turn, event = self._own_turn(), cancelled.get()
        assert turn
        try:
            while not is_ready():
                if self._stepper not in (None, turn):
                    self._sleep(turn, lambda: is_ready() or (event and event.is_set()))
                elif self._step(turn, step) and not is_ready():
                    self._queue_up(turn)
                self._check()
        finally:
            with self._guard:
                if self._stepper in (None, turn):
                    self._stepper = None
                    self._wake([each for each in self._asleep if each is not turn][:1])

    def stream(self, items: Generator[Item, Any, None]) -> Generator[Item, Any, None]:
        """Holds the lock while an item is made, and never while the reader has it."""
        sent = None
        with contextlib.closing(items):
            while True:
                with self.hold():
                    try:
                        item = items.send(sent)
                    except StopIteration:
                        return
                sent = yield item

    def _step(self, turn: _Turn, step: Callable[[], object]) -> bool:
        """Whether others are now in the queue."""
        self._stepper, self._is_in_step = turn, True
        try:
            step()
        finally:
            self._is_in_step = False
        with self._guard:
            self._wake([each for each, is_ready in self._asleep.items() if is_ready()])
            return len(self._queue) > 1

    def _check(self) -> None:
        check_cancellation()
        if self._closed:
            raise RuntimeError(CLOSED)

    def _own_turn(self) -> _Turn | None:
        with self._guard:
            first = self._queue[0] if self._queue else None
        return first if first and first.thread == threading.get_ident() else None

    def _queue_up(self, turn: _Turn) -> None:
        with self._guard:
            self._leave(turn)
            self._queue.append(turn)
            self._queue[0].has_come.set()
        turn.has_come.wait()

    def _sleep(self, turn: _Turn, is_ready: Callable[[], object]) -> None:
        with self._guard:
            self._leave(turn)
            self._asleep[turn] = is_ready
        turn.has_come.wait()

    def _wake(self, turns: list[_Turn]) -> None:
        for turn in turns:
            del self._asleep[turn]
            self._queue.append(turn)
            self._queue[0].has_come.set()

    def _leave(self, turn: _Turn) -> None:
        turn.has_come.clear()
        self._asleep.pop(turn, None)
        if turn in self._queue:
            self._queue.remove(turn)
        if self._queue:
            self._queue[0].has_come.set()
