"""The Ray actor that holds one worker's resources. It runs a worker agent."""

import os
import socket
import threading
import traceback

import ray

from perdure._executors.remote.agent import WorkerAgent
from perdure._os.framing import READ_SIZE


class PerdureWorker:
    """Carries an agent's stream as calls. It needs two threads, since `read` waits."""

    def __init__(self) -> None:
        # Else a step that uses Ray itself might start a cluster of its own.
        os.environ.setdefault("RAY_ADDRESS", ray.get_runtime_context().gcs_address)
        self._connection, theirs = socket.socketpair()
        name = f"{ray.util.get_node_ip_address()} pid {os.getpid()}"
        agent = WorkerAgent(name, (theirs.dup().detach(), theirs.detach()))
        threading.Thread(target=_serve, args=[agent], name="perdure-agent").start()

    def write(self, data: bytes) -> None:
        self._connection.sendall(data)

    def read(self) -> bytes:
        return self._connection.recv(READ_SIZE)  # small enough to stay out of the object store


def _serve(agent: WorkerAgent) -> None:
    """A host that is cut off cannot kill the actor, so it gives back its resources itself."""
    try:
        agent.serve()
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)
