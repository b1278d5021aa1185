"""Waiting for descriptors: the step that the dispatcher, a follower and a worker agent repeat."""

import contextlib
import selectors
import socket
from collections.abc import Callable
from time import perf_counter
from typing import TypeAlias

from perdure._os import forks
from perdure._os.sockets import NO_SIGPIPE

Action: TypeAlias = Callable[[], object]
Watch: TypeAlias = Callable[[int, int, Action], None]  # the signature of `Poller.watch`
Ready: TypeAlias = list[tuple[selectors.SelectorKey, int]]

LONGEST_SPIN = 0.0003
SHORT_WAITS_BEFORE_SPIN = 8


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
        watched = self._watched
        for (_, descriptor, _, entry), _ in self._select(timeout, has_work):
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

    def _select(self, timeout: float, has_work: Action) -> Ready:
        self._may_be_asleep = True
        ready = self._selector.select(0.0 if has_work() else timeout)
        self._may_be_asleep = False
        return ready


class SpinningPoller(Poller):
    """It spins before it sleeps, while its waits are about as short as waking an idle core.

    A spin keeps other threads from the GIL, so its user says in `may_spin` when one is worth it.
    """

    may_spin = False
    _short_waits_until_spin = SHORT_WAITS_BEFORE_SPIN

    def _select(self, timeout: float, has_work: Action) -> Ready:
        if timeout < LONGEST_SPIN or not self.may_spin:
            return super()._select(timeout, has_work)
        until = perf_counter() + LONGEST_SPIN
        if self._short_waits_until_spin:
            ready = super()._select(timeout, has_work)
            self._short_waits_until_spin -= perf_counter() < until
            return ready
        while not (ready := self._selector.select(0.0)) and not has_work():
            if perf_counter() > until:  # the work has ended, or it needs this very core
                self._short_waits_until_spin = SHORT_WAITS_BEFORE_SPIN
                return super()._select(timeout - LONGEST_SPIN, has_work)
        return ready
