"""The process that is Ray's driver in the host's place.

Ray replaces `sys.excepthook` and the SIGTERM handler, blocks for minutes on a cluster that does not
answer, and ends its process when it loses one. None of that may happen to a host.

Standard input is a socket. It brings the settings, and then two descriptors for each worker: its
connection, which is relayed to an actor; and its news, on which the host is sent `ASKED` and, at
the end, the reason. Ray ends a driver's actors with it, and the driver ends with its host.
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

from perdure._executors.ray.driver_process import ASKED, await_hang_up
from perdure._worker.host_channel import follow_the_host
from perdure._worker.wire import HEADER_SIZE, READ_SIZE


def main() -> None:
    control = socket.socket(fileno=os.dup(0))
    control.setblocking(True)  # the sockets of a host that gevent has patched are not
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    size = int.from_bytes(control.recv(HEADER_SIZE, socket.MSG_WAITALL))
    settings = control.recv(size, socket.MSG_WAITALL)
    _in_thread(_end_with_host, control)
    try:
        relay = partial(_relay, _connect(*pickle.loads(settings)))
    except Exception as error:
        relay = partial(_refuse, error)
    while descriptors := socket.recv_fds(control, 1, 2)[1]:
        for descriptor in descriptors:
            os.set_blocking(descriptor, True)
        _in_thread(relay, *(socket.socket(fileno=each) for each in descriptors))
    follow_the_host()


def _connect(address: str, options: dict[str, Any]) -> Any:
    """Join the cluster, and give the class of actors. Loading Ray is slow, so it is done last."""
    import ray

    from perdure._executors.ray.actor import PerdureWorker

    # As the job's, an environment may name local folders, which Ray then uploads.
    environment = options.pop("runtime_env", None)
    actors = ray.remote(**options)(PerdureWorker)
    ray.init(address, runtime_env=environment, logging_level=logging.ERROR)
    return actors


def _relay(actors: Any, connection: socket.socket, news: socket.socket) -> None:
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
            _explain(error, news)

    try:
        actor = actors.remote()
    except Exception as error:
        return _refuse(error, connection, news)
    with contextlib.suppress(OSError):
        news.sendall(ASKED)
    _in_thread(to_actor)
    _in_thread(from_actor)
    await_hang_up(news)
    ray.kill(actor)


def _refuse(error: Exception, connection: socket.socket, news: socket.socket) -> None:
    with connection, news:
        _explain(error, news)


def _explain(error: Exception, news: socket.socket) -> None:
    with contextlib.suppress(OSError):  # the host has hung up, and needs no reason
        news.sendall(f"{type(error).__name__}: {error}".encode(errors="replace"))
        news.shutdown(socket.SHUT_WR)


def _end_with_host(control: socket.socket) -> None:
    await_hang_up(control)
    follow_the_host()


def _in_thread(job: Callable[..., object], *arguments: object) -> None:
    Thread(target=job, args=arguments, daemon=True).start()
