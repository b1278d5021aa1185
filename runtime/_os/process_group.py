"""Starts a Python in a session of its own, and reaps it with the rest of its process group."""

import contextlib
import importlib.util
import os
import posix
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any

POLL_INTERVAL = 0.002
TIME_FOR_ORPHANS = 1.0  # to die; one that runs as another user cannot be killed


class ProcessGroup:
    """A Python that is given `arguments`, and whatever it starts. Only `wait` blocks.

    A host that is PID 1 or a subreaper inherits the group's orphans. They are reaped by the
    group's id, which none of the host's own children has.
    """

    def __init__(
        self,
        arguments: Sequence[str | bytes],
        *,
        stdin: int = subprocess.DEVNULL,
        stderr: int | None = None,
        pass_fds: Sequence[int] = (),
    ) -> None:
        if getattr(sys, "frozen", False):  # running it would start the application again
            raise OSError("this is a frozen application, so sys.executable is not a Python")
        if not sys.executable:
            raise OSError("sys.executable is empty; set it to the path of a Python")
        if stderr is None and not has_stream(2):
            stderr = subprocess.DEVNULL
        self._process = _unpatched_subprocess().Popen(
            [sys.executable, *arguments],
            stdin=stdin,
            stdout=None if has_stream(1) else subprocess.DEVNULL,
            stderr=stderr,
            pass_fds=pass_fds,
            start_new_session=True,
        )
        self._process.returncode = 0  # or `subprocess` would try to reap it too
        self.pid: int = self._process.pid
        self.has_ended = False  # the Python itself
        self._status: int | None = None
        self._killed_at: float | None = None

    @property
    def ending(self) -> str:
        """How the Python ended, as the rest of a sentence about it."""
        if self._status is None:
            return "ended (the host ignores SIGCHLD or reaps every child, so how is not known)"
        if self._status >= 0:
            return f"exited with status {self._status}"
        names = {member.value: member.name for member in signal.Signals}
        return f"was killed by {names.get(-self._status, f'signal {-self._status}')}"

    def kill(self) -> None:
        # Only once, and no later than the reaping: after that, the id may be another group's.
        if self._killed_at is None:
            self._killed_at = time.monotonic()
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

    def reap(self) -> bool:
        """Reap the members that have died. True once there is nothing left to wait for."""
        try:
            while (dead := os.waitpid(-self.pid, os.WNOHANG))[0]:
                if dead[0] == self.pid:
                    self.has_ended, self._status = True, os.waitstatus_to_exitcode(dead[1])
                    self.kill()
        except ChildProcessError:
            self.has_ended = True
            self.kill()
            return True
        return self.has_ended and time.monotonic() - (self._killed_at or 0) > TIME_FOR_ORPHANS

    def wait(self) -> None:
        while not self.reap():
            time.sleep(POLL_INTERVAL)


def has_stream(descriptor: int) -> bool:
    """Whether standard output (1) or error (2) is open, and its number not reused for a file."""
    try:
        stream = sys.__stdout__ if descriptor == 1 else sys.__stderr__
        return stream is not None and os.get_inheritable(descriptor)
    except OSError:
        return False


@cache
def _unpatched_subprocess() -> Any:
    """A private copy of the module, which calls the system directly.

    gevent's `Popen` calls `os.fork`, so the host's fork handlers, and through them its other
    greenlets, would run in the child. It works only on the main thread. And gevent's `os.close`
    closes later, while the standard `Popen` would block until it has.
    """
    spec: Any = subprocess.__spec__
    module: Any = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.os = SimpleNamespace(**vars(os) | vars(posix))
    return module
