"""Keeps the store's files off the standard streams' descriptors, and out of child processes."""

import os
from pathlib import Path

_held: set[int] = set()


def occupy_standard_streams() -> None:
    """Open /dev/null as each of descriptors 0, 1 and 2 that is closed. Call it before any open.

    A new descriptor takes the lowest free number, and whatever then printed would write to it.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def open_file(path: Path, flags: int) -> int:
    """`os.open`, never as a standard stream. A file that it creates is for this user alone."""
    occupy_standard_streams()
    return os.open(path, flags, 0o600)


def hold(descriptor: int) -> int:
    """Keep a descriptor from children. Call `forget` before it is closed."""
    os.set_inheritable(descriptor, False)
    _held.add(descriptor)
    return descriptor


def forget(descriptor: int) -> None:
    _held.discard(descriptor)


def revoke_all() -> None:
    """In a forked child: point the held descriptors at /dev/null, whoever was using them."""
    nowhere = os.open(os.devnull, os.O_RDWR)
    while _held:
        os.dup2(nowhere, _held.pop(), inheritable=False)
    os.close(nowhere)
