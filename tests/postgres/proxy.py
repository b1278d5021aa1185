"""A TCP proxy that can delay what passes, or lose one request's answer."""

import contextlib
import select
import socket
import threading
import time
from collections import deque
from dataclasses import dataclass, field

CHUNK = 1 << 18


@dataclass
class Loss:
    """What befalls the next connection whose client sends `marker`.

    The server gets that request `late` seconds later, and its answer goes nowhere. The client's
    connection is closed `silence` seconds after that answer or, if the request is late, at once.
    """

    marker: bytes
    silence: float = 0.0
    late: float = 0.0
    answer: bytes = b""  # the start of what was lost
    done: threading.Event = field(default_factory=threading.Event)


class Proxy:
    """Listens on `host`, and passes each connection on to `target`, on a thread of its own.

    `delay` seconds are added to each round trip, all on the way to the server.
    """

    def __init__(self, target, host="127.0.0.1", delay=0.0):
        self._target, self._delay = target, delay
        self._listener = socket.create_server((host, 0))
        self.host, self.port = self._listener.getsockname()
        self.requests = 0  # how often a client has sent something after hearing from the server
        self._losses = deque()
        self._closed, self._closer = socket.socketpair()
        self._threads = [threading.Thread(target=self._accept, daemon=True)]
        self._threads[0].start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._closer.close()
        for thread in self._threads:
            thread.join()
        self._listener.close()
        self._closed.close()

    def lose(self, marker, **how):
        self._losses.append(loss := Loss(marker, **how))
        return loss

    def _wait(self, sockets, timeout=None):
        """Those that can be read. Unlike `poll`, `select` keeps time to the microsecond."""
        ready = select.select([self._closed, *sockets], [], [], timeout)[0]
        if self._closed in ready:
            raise ConnectionAbortedError
        return ready

    def _accept(self):
        with contextlib.suppress(ConnectionAbortedError):
            while self._wait([self._listener]):
                client, _ = self._listener.accept()
                self._threads.append(
                    threading.Thread(target=self._serve, args=[client], daemon=True)
                )
                self._threads[-1].start()

    def _serve(self, client):
        with client, contextlib.suppress(OSError), socket.create_connection(self._target) as server:
            for end in client, server:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._relay(client, server)

    def _relay(self, client, server):
        held, was_answered = deque(), True  # requests on their way, each with when it arrives
        while True:
            while held and held[0][0] <= time.monotonic():
                server.sendall(held.popleft()[1])
            patience = max(held[0][0] - time.monotonic(), 0) if held else None
            for source in self._wait([client, server], patience):
                if not (data := source.recv(CHUNK)):
                    return server.sendall(b"".join(request for _, request in held))
                self.requests += was_answered and source is client
                was_answered = source is server
                if source is server:
                    client.sendall(data)
                elif loss := self._loss_for(data):
                    earlier = b"".join(request for _, request in held)
                    return self._lose(loss, earlier + data, client, server)
                else:
                    held.append((time.monotonic() + self._delay, data))

    def _loss_for(self, request):
        for loss in list(self._losses):
            if loss.marker in request:
                with contextlib.suppress(ValueError):  # another connection has taken it
                    self._losses.remove(loss)
                    return loss
        return None

    def _lose(self, loss, request, client, server):
        try:
            if loss.late:
                while self._wait([client], 0.05) and (rest := client.recv(CHUNK)):
                    request += rest
                client.close()
                self._wait([], loss.late)
            server.sendall(request)
            while server not in self._wait([server] if loss.late else [server, client]):
                if not (rest := client.recv(CHUNK)):
                    return
                server.sendall(rest)
            loss.answer = server.recv(CHUNK)
            self._wait([], loss.silence)
        finally:
            loss.done.set()
