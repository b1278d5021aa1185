"""Keeps from a forked child what it must not have: locks, pipes to other processes, a store."""

import os
import threading
from collections.abc import Callable
from functools import cache

from perdure.storage.descriptors import occupy_standard_streams

LONGEST_DELAY = 2.0  # of a fork, by one guard

_private: set[int] = set()
_in_child: list[Callable[[], None]] = []
_guards: list["ForkGuard"] = []
_held: list["ForkGuard"] = []  # during a fork
_guards_lock = threading.RLock()  # held during a fork, so that no guard is added
_forking = threading.RLock()


class _HeldOff:
    """No thread forks in this block, so a new descriptor can be made private before one does.

    Nor does a new descriptor get the number of a standard stream that the host has closed.
    """

    def __enter__(self) -> None:
        _register_handlers()
        occupy_standard_streams()
        _forking.acquire()

    def __exit__(self, *_: object) -> None:
        _forking.release()


held_off = _HeldOff()


class ForkGuard:
    """Delays a fork while some resource is in use, though not for ever.

    Its users hold `in_use`. The child calls `release_in_child` only if none did at the fork.
    """

    def __init__(self) -> None:
        self.in_use = threading.RLock()
        self.release_in_child: Callable[[], None] = lambda: None
        _register_handlers()
        with _guards_lock:
            _guards.append(self)

    def unregister(self) -> None:
        _guards.remove(self)


def keep_from_forks(descriptor: int) -> int:
    """Have the descriptor lead to /dev/null in every forked child, until `close`."""
    _register_handlers()
    os.set_inheritable(descriptor, False)
    _private.add(descriptor)
    return descriptor


def close(descriptor: int) -> None:
    with _forking:
        _private.discard(descriptor)
        os.close(descriptor)


def call_in_children(action: Callable[[], None]) -> None:
    """Have `action` run in each forked child, until `stop_calling`."""
    _register_handlers()
    _in_child.append(action)


def stop_calling(action: Callable[[], None]) -> None:
    with _forking:
        if action in _in_child:
            _in_child.remove(action)


@cache
def _register_handlers() -> None:
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
    )


def _before_fork() -> None:
    _guards_lock.acquire()
    _held.extend(guard for guard in list(_guards) if guard.in_use.acquire(timeout=LONGEST_DELAY))
    _forking.acquire()


def _after_fork() -> None:
    while _held:
        _held.pop().in_use.release()
    _guards_lock.release()
    _forking.release()


def _after_fork_in_child() -> None:
    actions = [*_in_child, *(guard.release_in_child for guard in _held)]
    _guards.clear()
    _after_fork()
    # Replaced rather than closed, so that an object which still has the number can do no harm.
    nowhere = os.open(os.devnull, os.O_RDWR)
    while _private:
        os.dup2(nowhere, _private.pop(), inheritable=False)
    os.close(nowhere)
    for action in actions:
        action()
