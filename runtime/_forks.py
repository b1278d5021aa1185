"""Descriptors that a forked child must not keep: locks, lifelines and pipes to other processes."""

import os
from functools import cache

_private: set[int] = set()


def keep_from_forks(descriptor: int) -> int:
    _watch_for_forks()
    os.set_inheritable(descriptor, False)
    _private.add(descriptor)
    return descriptor


def close(descriptor: int) -> None:
    _private.discard(descriptor)
    os.close(descriptor)


@cache
def _watch_for_forks() -> None:
    os.register_at_fork(after_in_child=_disown)


def _disown() -> None:
    # Replaced rather than closed, so that an object which still has the number can do no harm.
    nowhere = os.open(os.devnull, os.O_RDWR)
    while _private:
        os.dup2(nowhere, _private.pop(), inheritable=False)
    os.close(nowhere)
