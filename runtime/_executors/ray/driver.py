"""The process that is Ray's driver in the host's place.

Ray replaces `sys.excepthook` and the SIGTERM handler, blocks for minutes on a cluster that does not
answer, and ends its process when it loses one. None of that may happen to a host.

Standard input is a socket. It brings the settings, and then two descriptors for each worker: its
connection, which is relayed to an actor; and a status socket, on which the host is sent
`REQUESTED` and, at the end, the reason. Ray ends a driver's actors with it, and the driver ends
with its host.
"""

import contextlib
import logging
import os
import pickle
import socket
from collections.abc import Callable
from functools import partial
from threading import Thread
from typing import Any

from perdure._executors.ray.driver_process import REQUESTED, await_hang_up
from perdure._os.framing import READ_SIZE
from perdure._os.own_group import kill_own_group
from perdure._os.sockets import receive_frame


def main() -> None:
    control = socket.socket(fileno=os.dup(0))
    control.setblocking(True)  # the sockets of a host that gevent has patched are not
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    settings = receive_frame(control)
    _in_thread(_end_with_host, control)
    try:
        relay = partial(_relay, _connect(*pickle.loads(settings)))
    except Exception as error:
        relay = partial(_refuse, error)
    while descriptors := socket.recv_fds(control, 1, 2)[1]:
        for descriptor in descriptors:
            os.set_blocking(descriptor, True)
        _in_thread(relay, *(socket.socket(fileno=each) for each in descriptors))
    kill_own_group()


def _connect(address: str, options: dict[str, Any]) -> Any:
    """Join the cluster, and give the class of actors. Loading Ray is slow, so it is done last."""
    import ray

    from perdure._executors.ray.actor import PerdureWorker

    # As the job's, an environment may name local folders, which Ray then uploads.
    environment = options.pop("runtime_env", None)
    actors = ray.remote(**options)(PerdureWorker)
    ray.init(address, runtime_env=environment, logging_level=logging.ERROR)
    return actors


def _relay(actors: Any, connection: socket.socket, status: socket.socket) -> None:
    """Start an actor, and copy bytes between it and `connection` until the host hangs up."""
    import ray

    def to_actor() -> None:
        with contextlib.suppress(Exception):  # `from_actor` meets it too, after the last bytes
            while data := connection.recv(READ_SIZE):
                ray.get(actor.write.remote(data))  # one at a time, to keep their order

    def from_actor() -> None:
        try:
            while data := ray.get(actor.read.remote()):
                connection.sendall(data)
            raise ConnectionError("it hung up")
        except Exception as error:
            _send_reason(error, status)

    try:
        actor = actors.remote()
    except Exception as error:
        return _refuse(error, connection, status)
    with contextlib.suppress(OSError):
        status.sendall(REQUESTED)
    _in_thread(to_actor)
    _in_thread(from_actor)
    await_hang_up(status)
    ray.kill(actor)


def _refuse(error: Exception, connection: socket.socket, status: socket.socket) -> None:
    with connection, status:
        _send_reason(error, status)


def _send_reason(error: Exception, status: socket.socket) -> None:
    with contextlib.suppress(OSError):  # the host has hung up, and needs no reason
        status.sendall(f"{type(error).__name__}: {error}".encode(errors="replace"))
        status.shutdown(socket.SHUT_WR)


def _end_with_host(control: socket.socket) -> None:
    await_hang_up(control)
    kill_own_group()


def _in_thread(job: Callable[..., object], *arguments: object) -> None:
    Thread(target=job, args=arguments, daemon=True).start()
