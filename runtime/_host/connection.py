"""A follower's connection to one owner, from the greeting until either goes."""

import contextlib
from collections.abc import Iterable

from msgspec.msgpack import decode, encode

from perdure._base.errors import ValueTooLarge
from perdure._host import code_upload, protocol
from perdure._host.pending import Pending, Unanswered
from perdure._host.protocol import Greeting, Kind
from perdure._host.sockets import Channel
from perdure.actors.protocol.commands import Register
from perdure.storage.errors import StorageError

OPENING_LOAN = 2**63  # the number of every loan that opens a visit; no call has it


class Visit:
    """`listen` raises `OSError` when the owner has gone, and `StorageError` when it refuses."""

    def __init__(
        self, channel: Channel, unanswered: Unanswered, code: Iterable[Register], is_heir: bool
    ) -> None:
        self._channel, self._unanswered, self._code = channel, unanswered, code
        self._is_heir = is_heir  # it would run the steps, if it were the owner
        self._awaited = 1  # the greeting, and then the loans: calls wait for their code
        self._loan_failed = False  # as on a full disk; it is made again ahead of the next call
        self.owner_pid: int | None = None

    def speak(self) -> None:
        if not self._awaited:
            for pending in self._unanswered.drain():
                if self._loan_failed:
                    self._lend_all()
                self._put(pending)
        with contextlib.suppress(ConnectionError):  # it has gone, but its last answers count
            self._channel.flush()

    def listen(self) -> None:
        self._channel.fill()
        while (frame := self._channel.take()) is not None:
            kind, number, body = frame
            if kind == Kind.GREETING:
                self._meet(decode(body, type=Greeting))
            elif number == OPENING_LOAN:
                self._awaited -= 1
                self._loan_failed |= kind == Kind.ERROR
            elif (pending := self._unanswered.sent.get(number)) is not None:
                _answer(pending, kind, body)
                del self._unanswered.sent[number]
            elif kind == Kind.ERROR:
                raise protocol.decode_error(body)

    def _meet(self, greeting: Greeting) -> None:
        self.owner_pid = greeting.pid
        if not self._channel.is_to_same_user():  # its values would be unpickled here
            raise StorageError(f"the owner, process {greeting.pid}, is another user's; stop it")
        if greeting.version != protocol.VERSION:
            raise StorageError(
                f"the owner, process {greeting.pid}, runs a release of perdure that this one "
                "cannot talk to; stop it, or use the same release"
            )
        if greeting.is_caretaker and self._is_heir:
            self._channel.put(Kind.STEP_ASIDE)
            return
        self._awaited = 0
        self._lend_all()

    def _lend_all(self) -> None:
        self._loan_failed = False
        for registration in list(self._code):
            if len(body := self._loan(registration)) <= protocol.LARGEST_CALL:
                self._channel.put(Kind.LOAN, OPENING_LOAN, body)
                self._awaited += 1

    def _put(self, pending: Pending) -> None:
        call = pending.what_is_left()
        try:
            if isinstance(call, Register):
                kind, body = Kind.LOAN, self._loan(call)
            else:
                kind, body = Kind.CALL, encode(call)
            if len(body) > protocol.LARGEST_CALL:
                raise ValueTooLarge.of("a call to the owner", len(body), protocol.LARGEST_CALL)
        except Exception as error:
            pending.reply.set_exception(error)
        else:
            self._channel.put(kind, self._unanswered.number(pending), body)

    def _loan(self, registration: Register) -> bytes:
        return encode(code_upload.lend(registration, may_replace=self._is_heir))


def _answer(pending: Pending, kind: int, body: bytearray) -> None:
    if kind == Kind.RESULT:
        pending.reply.set_result(protocol.decode_result(pending.call, body))
    else:
        pending.reply.set_exception(protocol.decode_error(body))
