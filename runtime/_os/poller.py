"""Waiting for descriptors: the step that the dispatcher, a follower and a worker agent repeat."""

import contextlib
import selectors
import socket
from collections.abc import Callable
from typing import TypeAlias

from perdure._os import forks
from perdure._os.sockets import NO_SIGPIPE

Action: TypeAlias = Callable[[], object]
Watch: TypeAlias = Callable[[int, int, Action], None]  # the signature of `Poller.watch`


class Poller:
    """Runs an action for each descriptor that is ready. Only `wake` is for other threads."""

    def __init__(self) -> None:
        with forks.held_off, contextlib.ExitStack() as opened:
            self._selector = opened.enter_context(selectors.DefaultSelector())
            self._waker, woken = map(opened.enter_context, socket.socketpair())
            self._waker.setblocking(False)
            self._watched: dict[int, tuple[int, Action]] = {}
            self.watch(woken.fileno(), selectors.EVENT_READ, lambda: woken.recv(4096))
            self._opened = opened.pop_all()
        self._may_be_asleep = False

    def watch(self, descriptor: int, events: int, action: Action) -> None:
        """Run `action` whenever the descriptor is ready for `selectors` events; 0 ends that."""
        if self._watched.get(descriptor) == (entry := (events, action)):
            return
        if self._watched.pop(descriptor, None):
            self._selector.unregister(descriptor)
        if events:
            self._selector.register(descriptor, events, entry)
            self._watched[descriptor] = entry

    def poll(self, timeout: float, has_work: Callable[[], object] = lambda: False) -> None:
        """Wait for a descriptor, a `wake` or the timeout, and run the actions that are due.

        There is no wait if `has_work`. A thread that makes that true and then calls `wake` is
        never missed.
        """
        self._may_be_asleep = True
        ready = self._selector.select(0.0 if has_work() else timeout)
        self._may_be_asleep = False
        watched = self._watched
        for (_, descriptor, _, entry), _ in ready:
            if descriptor in watched and watched[descriptor] is entry:  # it may have been closed
                entry[1]()

    def wake(self) -> None:
        """End the wait in `poll`, if there is one. It takes no lock."""
        if self._may_be_asleep:
            self._may_be_asleep = False
            try:  # noqa: SIM105 (`suppress` is three calls more, for every step)
                self._waker.send(b"\0", NO_SIGPIPE)
            except OSError:
                pass  # it is full of wake-ups already, or has been closed

    def close(self) -> None:
        self._opened.close()
