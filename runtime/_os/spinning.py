"""A brief spin before a blocking wait, since waking an idle core costs as much as a tiny step."""

import os
from collections.abc import Callable
from time import perf_counter
from typing import TypeVar

T = TypeVar("T")

LONGEST_SPIN = 0.001


class AdaptiveSpin:
    """It spins only if its last wait was short, so a process that gets little work never does."""

    def __init__(self) -> None:
        self._was_short = False

    def wait(self, is_ready: Callable[[], object], block: Callable[[], T]) -> T:
        """The result of `block`, which need not sleep once `is_ready`."""
        until = perf_counter() + LONGEST_SPIN
        while self._was_short and not is_ready() and perf_counter() < until:
            os.sched_yield()
        result = block()
        self._was_short = perf_counter() < until
        return result
