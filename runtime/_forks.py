"""Descriptors that a forked child must not keep: locks, lifelines and pipes to other processes."""

import os
import threading
from collections.abc import Callable
from functools import cache

_private: set[int] = set()
_in_child: list[Callable[[], None]] = []
_forking = threading.RLock()


class _HeldOff:
    """No thread forks in this block, so a new descriptor can be made private before one does."""

    def __enter__(self) -> None:
        _watch_for_forks()
        _forking.acquire()

    def __exit__(self, *_: object) -> None:
        _forking.release()


held_off = _HeldOff()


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
    os.register_at_fork(
        before=_forking.acquire, after_in_parent=_forking.release, after_in_child=_disown
    )


def _disown() -> None:
    _forking.release()
    # Replaced rather than closed, so that an object which still has the number can do no harm.
    nowhere = os.open(os.devnull, os.O_RDWR)
    while _private:
        os.dup2(nowhere, _private.pop(), inheritable=False)
    os.close(nowhere)
    for action in list(_in_child):
        action()
