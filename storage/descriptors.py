"""Keeps the store's files off the standard streams' descriptors."""

import os
from pathlib import Path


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
