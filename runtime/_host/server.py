"""The owner's side of the socket. It runs on the dispatcher thread, and never blocks it."""

import contextlib
import errno
import os
from selectors import EVENT_READ, EVENT_WRITE

from msgspec.msgpack import decode, encode

from perdure._host import code_upload, protocol, sockets
from perdure._host.dispatcher import Dispatcher
from perdure._host.protocol import Greeting, Kind
from perdure.actors.core import logs
from perdure.storage.backends.lmdb.directory import Directory, is_same_file, writing
from perdure.storage.errors import StorageError

CALLS_PER_TURN = 64  # from one follower, so that none can crowd out the others
MOST_UNSENT = 2**20  # a follower that has this much to read is not listened to until it has
REST_WHEN_FULL = 0.1


class Door:
    def __init__(self, directory: Directory, worker_init: bytes) -> None:
        self._directory = directory
        self.worker_init = worker_init
        self.visitors: set[Visitor] = set()
        self._pulsing = False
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

    def hang_up(self) -> None:
        """After the lock is released, so that the followers find it free."""
        while self.visitors:
            channel = self.visitors.pop().channel
            with contextlib.suppress(OSError):
                channel.flush()
            channel.close()

    def _listen(self, events: int) -> None:
        self.dispatcher.watch(self._listener.fileno(), events, self._admit)

    def _admit(self) -> None:
        try:
            connected = sockets.accept(self._listener)
        except OSError:  # out of descriptors, which trying again at once would not cure
            self._listen(0)
            self.dispatcher.call_later(REST_WHEN_FULL, lambda: self._listen(EVENT_READ))
            return
        Visitor(self, sockets.Channel(connected, protocol.LARGEST_CALL)).greet()
        if not self._pulsing:
            self._pulse()

    def _pulse(self) -> None:
        for visitor in self.visitors:
            if not visitor.channel.unsent:
                visitor.send(Kind.PULSE)
        self._pulsing = bool(self.visitors)
        if self._pulsing:
            self.dispatcher.call_later(protocol.PULSE_EVERY, self._pulse)


class Visitor:
    """One follower's connection."""

    def __init__(self, door: Door, channel: sockets.Channel) -> None:
        self._door, self._dispatcher, self.channel = door, door.dispatcher, channel
        self.engine = door.dispatcher.engine
        self._events = 0
        self._has_more = False  # calls that were read may still wait for their turn
        self._flush_is_due = False
        door.visitors.add(self)

    def greet(self) -> None:
        with contextlib.suppress(OSError):  # it has gone already
            if self.channel.is_to_same_user():
                greeting = Greeting(protocol.VERSION, os.getpid(), self.engine.options.passive)
                self.send(Kind.GREETING, 0, encode(greeting))
                return
        self._turn_away(f"the store admits only user {os.geteuid()}; open it as that user")

    def send(self, kind: Kind, number: int = 0, body: bytes = b"") -> None:
        if self in self._door.visitors:
            self.channel.put(kind, number, body)
            if not self._flush_is_due:  # one write for all the answers of a turn
                self._flush_is_due = True
                self._dispatcher.post(self._flush)

    def _flush(self) -> None:
        self._flush_is_due = False
        if self in self._door.visitors:
            try:
                self.channel.flush()
            except OSError:
                self._leave()
            else:
                self._watch()

    def _serve(self) -> None:
        try:
            self.channel.flush()
            if len(self.channel.unsent) < MOST_UNSENT:
                self._take_calls()
        except sockets.OversizedFrame as error:
            self._turn_away(str(error))
        except OSError:
            self._leave()
        else:
            self._watch()

    def _take_calls(self) -> None:
        if not self._has_more:
            self.channel.fill()
        for _ in range(CALLS_PER_TURN):
            frame = self.channel.take()
            self._has_more = frame is not None
            if frame is None:
                return
            self._receive(*frame)

    def _receive(self, kind: int, number: int, body: bytearray) -> None:
        reply = RemoteReply(self, number)
        try:
            if kind == Kind.CALL:
                self.engine.call(protocol.decode_call(body), reply)
            elif kind == Kind.LOAN:
                loan = decode(body, type=code_upload.Loan)
                self.engine.call(
                    code_upload.borrow(loan, self.engine, self._door.worker_init), reply
                )
            elif kind == Kind.STEP_ASIDE and self.engine.options.passive:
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
        if events != self._events:
            self._events = events
            self._dispatcher.watch(self.channel.descriptor, events, self._serve)

    def _turn_away(self, reason: str) -> None:
        logs.warning("a connection was refused: %s", reason)
        self.channel.put(Kind.ERROR, 0, protocol.encode_error(StorageError(reason)))
        with contextlib.suppress(OSError):
            self.channel.flush()
        self._leave()

    def _leave(self) -> None:
        self._door.visitors.remove(self)
        self._dispatcher.watch(self.channel.descriptor, 0, self._serve)
        self.channel.close()


class RemoteReply:
    __slots__ = ("_number", "_visitor")

    def __init__(self, visitor: Visitor, number: int) -> None:
        self._visitor = visitor
        self._number = number

    def set_result(self, result: object, /) -> None:
        try:
            body = encode(result)
        except Exception as error:
            self.set_exception(error)
        else:
            self._visitor.send(Kind.RESULT, self._number, body)

    def set_exception(self, exception: BaseException, /) -> None:
        if self._visitor.engine.ended is None:  # else the call is for the next owner to answer
            self._visitor.send(Kind.ERROR, self._number, protocol.encode_error(exception))
