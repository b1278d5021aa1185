"""What a forked child must not keep: locks, lifelines, pipes to other processes, an open store."""

import os
import threading
from collections.abc import Callable
from functools import cache

from perdure.storage.descriptors import occupy_standard_streams

LONGEST_DELAY = 2.0  # of a fork, by one guard

_private: set[int] = set()
_in_child: list[Callable[[], None]] = []
_guards: list["Guard"] = []
_at_rest: list["Guard"] = []  # during a fork
_roll_call = threading.RLock()  # no guard is added between a fork's look at them and the fork
_forking = threading.RLock()


class _HeldOff:
    """No thread forks in this block, so a new descriptor can be made private before one does.

    Nor does a new descriptor get the number of a standard stream that the host has closed.
    """

    def __enter__(self) -> None:
        _watch_for_forks()
        occupy_standard_streams()
        _forking.acquire()

    def __exit__(self, *_: object) -> None:
        _forking.release()


held_off = _HeldOff()


class Guard:
    """For something that a child can `let_go` of only if no thread was using it at the fork.

    Its users hold `in_use`, which a fork waits for, though not for ever.
    """

    def __init__(self) -> None:
        self.in_use = threading.RLock()
        self.let_go: Callable[[], None] = lambda: None
        _watch_for_forks()
        with _roll_call:
            _guards.append(self)

    def dismiss(self) -> None:
        _guards.remove(self)


def keep_from_forks(descriptor: int) -> int:
    _watch_for_forks()
    os.set_inheritable(descriptor, False)
    _private.add(descriptor)
    return descriptor


def close(descriptor: int) -> None:
    with _forking:
        _private.discard(descriptor)
        os.close(descriptor)


def call_in_children(action: Callable[[], None]) -> None:
    """Have `action` run in each forked child, until `stop_calling`."""
    _watch_for_forks()
    _in_child.append(action)


def stop_calling(action: Callable[[], None]) -> None:
    with _forking:
        if action in _in_child:
            _in_child.remove(action)


@cache
def _watch_for_forks() -> None:
    os.register_at_fork(before=_stand_still, after_in_parent=_go_on, after_in_child=_disown)


def _stand_still() -> None:
    _roll_call.acquire()
    _at_rest.extend(guard for guard in list(_guards) if guard.in_use.acquire(timeout=LONGEST_DELAY))
    _forking.acquire()


def _go_on() -> None:
    while _at_rest:
        _at_rest.pop().in_use.release()
    _roll_call.release()
    _forking.release()


def _disown() -> None:
    actions = [*_in_child, *(guard.let_go for guard in _at_rest)]
    _guards.clear()
    _go_on()
    # Replaced rather than closed, so that an object which still has the number can do no harm.
    nowhere = os.open(os.devnull, os.O_RDWR)
    while _private:
        os.dup2(nowhere, _private.pop(), inheritable=False)
    os.close(nowhere)
    for action in actions:
        action()
