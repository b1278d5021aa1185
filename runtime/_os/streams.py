"""The two ends of a stream of msgpack messages, one to a frame. Neither ever blocks."""

import os
import socket
import stat
from collections.abc import Callable
from functools import partial
from selectors import EVENT_READ, EVENT_WRITE
from typing import Generic, TypeVar

from msgspec import DecodeError
from msgspec.msgpack import Decoder

from perdure._os import forks
from perdure._os.framing import (
    READ_SIZE,
    FrameParser,
    OversizedFrame,
    ProtocolError,
    put_message,
)
from perdure._os.poller import Watch
from perdure._os.sockets import NO_SIGPIPE

M = TypeVar("M")

READS_PER_TURN = 16


class MessageWriter:
    """Buffers messages, and writes them as the stream has room. It owns its descriptor.

    In a host that is always a socket, since only there can one write opt out of SIGPIPE.
    """

    def __init__(self, watch: Watch, descriptor: int) -> None:
        self._watch, self._descriptor = watch, descriptor
        self._is_open, self._is_watched = True, False
        self.unsent = bytearray()
        self.put: Callable[[object], None] = partial(put_message, self.unsent)
        self._socket: socket.socket | None = None
        if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
            self._socket = socket.socket(fileno=descriptor)
            self._socket.setblocking(False)
        os.set_blocking(descriptor, False)

    def flush(self) -> None:
        if not (self._is_open and (unsent := self.unsent)):
            return
        try:
            if self._socket is None:
                del unsent[: os.write(self._descriptor, unsent)]
            else:
                del unsent[: self._socket.send(unsent, NO_SIGPIPE)]
        except BlockingIOError:
            pass
        except ConnectionError:
            unsent.clear()  # the reading side will report that the peer has gone
        if self._is_watched != bool(unsent):
            self._is_watched = not self._is_watched
            self._watch(self._descriptor, EVENT_WRITE if self._is_watched else 0, self.flush)

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._watch(self._descriptor, 0, self.flush)
            if self._socket is not None:
                self._socket.detach()
            forks.close(self._descriptor)


class MessageReader(Generic[M]):
    """Passes each message to `receive`, which may raise `ProtocolError`. It owns its descriptor.

    `ended` is called when nothing more will come: with the error, or with None at a plain end.
    """

    def __init__(
        self,
        watch: Watch,
        descriptor: int,
        decoder: "Decoder[M]",
        receive: Callable[[M], None],
        ended: Callable[[ProtocolError | None], None],
    ) -> None:
        self._watch, self._descriptor, self._decode = watch, descriptor, decoder.decode
        self._receive, self._ended = receive, ended
        self._parser = FrameParser()
        self.is_open = True
        self.missed_heartbeats = 0  # for the owner to count; any bytes that arrive reset it
        os.set_blocking(descriptor, False)
        watch(descriptor, EVENT_READ, self.read)

    def read(self) -> bool:
        """Take in what has arrived, or a turn's share of it. True if there may be more."""
        for _ in range(READS_PER_TURN):
            if not self.is_open:
                return False
            try:
                data = os.read(self._descriptor, READ_SIZE)
            except BlockingIOError:
                return False
            except ConnectionError:
                data = b""
            if not data:
                self._ended(None)
                return False
            self.missed_heartbeats = 0
            self._parser.unparsed += data
            try:
                while self._parser.unparsed and (frames := self._parser.take()):
                    for _header, body in frames:
                        try:
                            message = self._decode(body)
                        except (DecodeError, UnicodeError, RecursionError) as error:
                            raise ProtocolError(str(error)) from None
                        self._receive(message)
                        if not self.is_open:
                            return False
            except OversizedFrame:
                self._ended(ProtocolError(f"it begins with {bytes(self._parser.unparsed[:80])!r}"))
                return False
            except ProtocolError as error:
                self._ended(error)
                return False
            if len(data) < READ_SIZE:
                return False
        return True

    def unwatch(self) -> None:
        """Read from now on only when `read` is called."""
        self._watch(self._descriptor, 0, self.read)

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self.unwatch()
            forks.close(self._descriptor)
