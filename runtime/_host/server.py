"""The Unix-socket server that accepts other processes' calls.

It runs on the dispatcher thread, so it must never block.
"""

import contextlib
import errno
import os
from selectors import EVENT_READ, EVENT_WRITE

from msgspec.msgpack import decode, encode

from perdure._host import code_upload, protocol, sockets
from perdure._host.dispatcher import Dispatcher
from perdure._host.protocol import Greeting, Kind
from perdure._os.framing import OversizedFrame
from perdure.actors.core import logs
from perdure.storage.backends.lmdb.directory import Directory, is_same_file, writing
from perdure.storage.errors import StorageError

CALLS_PER_TURN = 64  # from one follower, so that none can crowd out the others
MOST_UNSENT = 2**20  # a follower that has this much to read is not listened to until it has
ACCEPT_BACKOFF = 0.1


class Server:
    """Listens on the directory's socket, and keeps a `ClientConnection` for each follower."""

    def __init__(self, directory: Directory, worker_init: bytes) -> None:
        self._directory = directory
        self.worker_init = worker_init
        self.connections: set[ClientConnection] = set()
        self._is_heartbeat_due = False
        with writing(directory.path):
            try:
                self._listener = sockets.listen(directory)
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                directory.reserve.spend()  # some file systems need room even for a socket
                self._listener = sockets.listen(directory)
                directory.reserve.top_up()
            self._file = sockets.path_in(directory).stat()

    def open(self, dispatcher: Dispatcher) -> None:
        self.dispatcher = dispatcher
        self._listen(EVENT_READ)

    def listen_again_if_deleted(self) -> None:
        """Without its socket, an owner would keep other processes out and never answer them."""
        path = sockets.path_in(self._directory)
        if not is_same_file(path, self._file):
            with contextlib.suppress(OSError):  # the next look tries again
                listener = sockets.listen(self._directory)
                self._listen(0)
                sockets.close(self._listener)
                self._listener = listener
                self._listen(EVENT_READ)
                self._file = path.stat()

    def stop_listening(self) -> None:
        """Before the lock is released, or it might remove the next owner's socket."""
        path = sockets.path_in(self._directory)
        with contextlib.suppress(OSError):
            if is_same_file(path, self._file):  # the directory may have been made anew
                path.unlink()
        sockets.close(self._listener)

    def close_connections(self) -> None:
        """After the lock is released, so that the followers find it free."""
        while self.connections:
            channel = self.connections.pop().channel
            with contextlib.suppress(OSError):
                channel.flush()
            channel.close()

    def _listen(self, events: int) -> None:
        self.dispatcher.watch(self._listener.fileno(), events, self._accept)

    def _accept(self) -> None:
        try:
            connected = sockets.accept(self._listener)
        except OSError:  # out of descriptors, which trying again at once would not cure
            self._listen(0)
            self.dispatcher.call_later(ACCEPT_BACKOFF, lambda: self._listen(EVENT_READ))
            return
        ClientConnection(self, sockets.Channel(connected, protocol.LARGEST_CALL)).greet()
        if not self._is_heartbeat_due:
            self._send_heartbeats()

    def _send_heartbeats(self) -> None:
        for connection in self.connections:
            if not connection.channel.unsent:
                connection.send(Kind.HEARTBEAT)
        self._is_heartbeat_due = bool(self.connections)
        if self._is_heartbeat_due:
            self.dispatcher.call_later(protocol.HEARTBEAT_EVERY, self._send_heartbeats)


class ClientConnection:
    """Passes one follower's calls to the engine, and writes the answers back."""

    def __init__(self, server: Server, channel: sockets.Channel) -> None:
        self._server, self._dispatcher, self.channel = server, server.dispatcher, channel
        self.engine = server.dispatcher.engine
        self._has_more = False  # calls that were read may still wait for their turn
        self._flush_is_due = False
        server.connections.add(self)

    def greet(self) -> None:
        with contextlib.suppress(OSError):  # it has gone already
            if self.channel.is_to_same_user():
                is_passive = self.engine.options.passive
                greeting = Greeting(protocol.VERSION, os.getpid(), is_passive, False)
                self.send(Kind.GREETING, 0, encode(greeting))
                return
        self._refuse(f"the store admits only user {os.geteuid()}; open it as that user")

    def send(self, kind: Kind, number: int = 0, body: bytes = b"") -> None:
        if self in self._server.connections:
            self.channel.put(kind, number, body)
            if not self._flush_is_due:  # one write for all the answers of a turn
                self._flush_is_due = True
                self._dispatcher.post(self._flush)

    def _flush(self) -> None:
        self._flush_is_due = False
        if self in self._server.connections:
            try:
                self.channel.flush()
            except OSError:
                self._close()
            else:
                self._watch()

    def _serve(self) -> None:
        try:
            self.channel.flush()
            if len(self.channel.unsent) < MOST_UNSENT:
                self._take_calls()
        except OversizedFrame as error:
            self._refuse(str(error))
        except OSError:
            self._close()
        else:
            self._watch()

    def _take_calls(self) -> None:
        if not self._has_more:
            self.channel.fill()
        room = CALLS_PER_TURN
        while room and (frames := self.channel.take(room)):
            room -= len(frames)
            for (kind, number, _), body in frames:
                self._receive(kind, number, body)
        self._has_more = not room

    def _receive(self, kind: int, number: int, body: bytearray) -> None:
        reply = RemoteReply(self, number)
        try:
            if kind == Kind.CALL:
                self.engine.call(protocol.decode_call(body), reply)
            elif kind == Kind.UPLOAD:
                upload = decode(body, type=code_upload.CodeUpload)
                self.engine.call(
                    code_upload.accept(upload, self.engine, self._server.worker_init), reply
                )
            elif kind == Kind.STEP_DOWN and self.engine.options.passive:
                self.engine.begin_closing(0.0)
            else:
                raise ValueError(f"no message is of kind {kind}")
        except Exception as error:
            reply.set_exception(ValueError(f"the owner cannot read the message: {error}"))

    def _watch(self) -> None:
        # Room to write also stands for the next turn, when there are calls left to take.
        events = EVENT_WRITE if self.channel.unsent or self._has_more else 0
        if len(self.channel.unsent) < MOST_UNSENT and not self._has_more:
            events |= EVENT_READ
        self._dispatcher.watch(self.channel.descriptor, events, self._serve)

    def _refuse(self, reason: str) -> None:
        logs.warning("a connection was refused: %s", reason)
        self.channel.put(Kind.ERROR, 0, protocol.encode_error(StorageError(reason)))
        with contextlib.suppress(OSError):
            self.channel.flush()
        self._close()

    def _close(self) -> None:
        self._server.connections.remove(self)
        self._dispatcher.watch(self.channel.descriptor, 0, self._serve)
        self.channel.close()


class RemoteReply:
    """The reply to a follower's call, which sends the answer under that call's number."""

    __slots__ = ("_connection", "_number")

    def __init__(self, connection: ClientConnection, number: int) -> None:
        self._connection = connection
        self._number = number

    def set_result(self, result: object, /) -> None:
        try:
            body = encode(result)
        except Exception as error:
            self.set_exception(error)
        else:
            self._connection.send(Kind.RESULT, self._number, body)

    def set_exception(self, exception: BaseException, /) -> None:
        if self._connection.engine.ended is None:  # else the call is for the next owner to answer
            self._connection.send(Kind.ERROR, self._number, protocol.encode_error(exception))
