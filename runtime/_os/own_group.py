"""Ends a child's own process group. It is apart so that a worker need not import `subprocess`."""

import os
import signal
from typing import NoReturn


def kill_own_group() -> NoReturn:
    """End this process and all that it has started. For a child whose host has died."""
    os.killpg(0, signal.SIGKILL)
    raise SystemExit
