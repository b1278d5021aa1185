"""Launching a worker process, which needs no dispatcher yet."""

import contextlib
import fcntl
import os
import signal
import socket
import subprocess
import sys

from perdure._os import forks
from perdure._os.process_group import ProcessGroup, has_stream
from perdure._worker import wire
from perdure._worker.shipping import search_path

# A fresh interpreter: it copies none of the host's locks, and never runs the host's script again.
# What its own imports make is there to stay, so the cycle collector need never look at it.
BOOTSTRAP = (
    "import gc, sys; sys.path[:] = sys.argv[2:]; gc.disable(); "
    "from perdure._worker.main import main; gc.freeze(); gc.enable(); del gc; main(sys.argv[1])"
)


class Launch:
    """A worker that is starting, and the host's ends of its `Pipes`. `lock` is the owner's."""

    def __init__(self, lock: int) -> None:
        with contextlib.ExitStack() as on_failure:
            with forks.held_off:
                orders, notices = (_socket_pair(on_failure) for _ in range(2))
                reports, tickets, lifeline, output = (_pipe(on_failure) for _ in range(4))
                activity = _activity_file(on_failure)
                stderr = os.dup(2) if has_stream(2) else os.open(os.devnull, os.O_WRONLY)
                _keep(on_failure, stderr)
            os.set_blocking(tickets[0], False)
            theirs = wire.Pipes(
                orders[0], notices[0], reports[1], tickets[0], lifeline[0], activity, lock, stderr
            )
            self.group = _start(theirs, output[1])
            on_failure.pop_all()
        for descriptor in (orders[0], notices[0], reports[1], lifeline[0], output[1], stderr):
            forks.close(descriptor)
        self.orders, self.notices, self.reports = orders[1], notices[1], reports[0]
        self.tickets, self.lifeline, self.activity = tickets, lifeline[1], activity
        self.output = output[0]  # its standard error, until it is ready

    def abandon(self) -> None:
        """End it, instead of giving it to a `WorkerProcess`."""
        self.group.kill()
        self.group.wait()
        for descriptor in (self.orders, self.notices, self.reports, self.output):
            forks.close(descriptor)
        for descriptor in (*self.tickets, self.lifeline, self.activity):
            forks.close(descriptor)


def inheritance() -> object:
    """What a worker would take over from the host now, to compare with that of another time."""
    places = [_identity(each) for each in (os.curdir, 1, 2)]
    user = os.geteuid(), os.getegid(), os.getgroups()
    return sys.executable, sys.path[:], os.environ.copy(), places, user


def _identity(file: str | int) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        return (status := os.stat(file)).st_dev, status.st_ino
    return None


def _start(pipes: wire.Pipes, stderr: int) -> ProcessGroup:
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    try:
        path = search_path()
    except FileNotFoundError:
        raise OSError("the host's working directory, which is on sys.path, is deleted") from None
    arguments = [*flags, "-c", BOOTSTRAP, ",".join(map(str, pipes)), *path]
    process = ProcessGroup(arguments, stderr=stderr, pass_fds=pipes)
    # Have the kernel end the group when the host dies, even inside a C call. Elsewhere that is
    # left to the worker's thread that reads notices.
    if sys.platform == "linux":
        fcntl.fcntl(pipes.lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipes.lifeline, fcntl.F_SETOWN, -process.pid)
        fcntl.fcntl(pipes.lifeline, fcntl.F_SETFL, os.O_ASYNC)
    return process


def _keep(on_failure: contextlib.ExitStack, *descriptors: int) -> None:
    """Keep descriptors from forked children, and close them if the start fails."""
    for descriptor in descriptors:
        on_failure.callback(forks.close, forks.keep_from_forks(descriptor))


def _pipe(on_failure: contextlib.ExitStack) -> tuple[int, int]:
    _keep(on_failure, *(ends := os.pipe()))
    return ends


def _socket_pair(on_failure: contextlib.ExitStack) -> tuple[int, int]:
    theirs, ours = (end.detach() for end in socket.socketpair())
    _keep(on_failure, theirs, ours)
    os.set_blocking(theirs, True)  # gevent, or a default timeout, makes it otherwise
    return theirs, ours


def _activity_file(on_failure: contextlib.ExitStack) -> int:
    if hasattr(os, "memfd_create"):  # which needs no room on any disk; some builds lack it
        descriptor = os.memfd_create("perdure-activity")
    else:
        import tempfile  # which is slow to import

        descriptor, path = tempfile.mkstemp()
        os.unlink(path)
    _keep(on_failure, descriptor)
    os.write(descriptor, bytes(wire.ACTIVITY_SIZE))
    return descriptor
