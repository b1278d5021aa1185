"""The Ray actor that holds one worker's resources. It is an outpost, with its stream as calls."""

import os
import socket
import threading
import traceback

import ray

from perdure._executors.remote.agent import Outpost
from perdure._worker.wire import READ_SIZE


class PerdureWorker:
    """It needs two threads, since `read` waits."""

    def __init__(self) -> None:
        # Else a step that uses Ray itself might start a cluster of its own.
        os.environ.setdefault("RAY_ADDRESS", ray.get_runtime_context().gcs_address)
        self._connection, theirs = socket.socketpair()
        name = f"{ray.util.get_node_ip_address()} pid {os.getpid()}"
        outpost = Outpost(name, (theirs.dup().detach(), theirs.detach()))
        threading.Thread(target=_serve, args=[outpost], name="perdure-outpost").start()

    def write(self, data: bytes) -> None:
        self._connection.sendall(data)

    def read(self) -> bytes:
        return self._connection.recv(READ_SIZE)  # small enough to stay out of the object store


def _serve(outpost: Outpost) -> None:
    """A host that is cut off cannot kill the actor, so it gives back its resources itself."""
    try:
        outpost.serve()
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)
