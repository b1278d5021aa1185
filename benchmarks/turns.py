"""Measures how long Perdure's dispatcher is busy at a stretch, in its thread's own CPU time."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import get_ident
from time import thread_time
from typing import Any, TypeVar
from unittest import mock

from perdure.actors.engine import Engine
from perdure.storage.backends.lmdb.backend import DirectoryBackend

T = TypeVar("T")


class Turns:
    """A turn counts with the poll that follows it, but without its commit's write and sync.

    Python's cycle collector stops every thread, on whichever it happens to run. Its pauses on the
    dispatcher are counted apart.
    """

    def __init__(self) -> None:
        self.longest = self.longest_collection = self.total = 0.0  # in seconds
        self.count = 0
        self._thread: int | None = None
        self._began = self._left_out = self._collection_began = 0.0

    def take_longest(self) -> float:
        """In milliseconds, since this was last called."""
        longest, self.longest = self.longest, 0.0
        return 1000 * longest

    def begin_turn(self) -> None:
        now = thread_time()
        if self._thread == get_ident() and now >= self._began:  # else it is a new dispatcher
            took = now - self._began - self._left_out
            self.longest, self.total = max(self.longest, took), self.total + took
            self.count += 1
        self._thread, self._began, self._left_out = get_ident(), now, 0.0

    def leave_out(self, work: Callable[[], T]) -> T:
        began, before = thread_time(), self._left_out
        try:
            return work()
        finally:
            self._left_out = before + thread_time() - began

    def on_collection(self, phase: str, _: dict[str, int]) -> None:
        if get_ident() != self._thread:
            return
        if phase == "start":
            self._collection_began = thread_time()
        else:
            took = thread_time() - self._collection_began
            self._left_out += took
            self.longest_collection = max(self.longest_collection, took)


@contextmanager
def watching_turns() -> Iterator[Turns]:
    """Watch the systems that are opened inside it, one at a time."""
    turns, turn, commit = Turns(), Engine.turn, DirectoryBackend.commit

    def watched_turn(engine: Engine) -> float:
        turns.begin_turn()
        return turn(engine)

    def watched_commit(*arguments: Any) -> None:
        turns.leave_out(lambda: commit(*arguments))

    gc.callbacks.append(turns.on_collection)
    try:
        with (
            mock.patch.object(Engine, "turn", watched_turn),
            mock.patch.object(DirectoryBackend, "commit", watched_commit),
        ):
            yield turns
    finally:
        gc.callbacks.remove(turns.on_collection)
