"""A follower's connection to one owner, from the greeting until either goes."""

import contextlib
from collections.abc import Iterable

from msgspec.msgpack import decode, encode

from perdure._base.errors import EarlierRelease, ValueTooLarge
from perdure._host import code_upload, first_release, protocol
from perdure._host.pending import PendingCall, PendingCalls
from perdure._host.protocol import Greeting, Kind
from perdure._host.sockets import Channel
from perdure.actors.protocol.commands import Register
from perdure.storage.errors import StorageError

INITIAL_UPLOAD = 2**63  # the number of every upload that opens a connection; no call has it


class OwnerConnection:
    """Uploads a follower's code, then sends its calls and delivers their answers. It never blocks.

    `receive` raises `OSError` when the owner has gone, and `StorageError` when it refuses.
    """

    def __init__(
        self, channel: Channel, pending: PendingCalls, code: Iterable[Register], runs_steps: bool
    ) -> None:
        self._channel, self._pending, self._code = channel, pending, code
        self._runs_steps = runs_steps  # it would run the steps, if it were the owner
        self._awaited = 1  # the greeting, and then the uploads: calls wait for their code
        self._upload_failed = False  # as on a full disk; it is made again ahead of the next call
        self._is_first_release = False
        self.owner_pid: int | None = None

    def has_calls_to_send(self) -> bool:
        return not self._awaited and bool(self._pending.queued)

    def send(self) -> None:
        if not self._awaited:
            for pending in self._pending.drain():
                if self._upload_failed:
                    self._upload_all()
                self._put(pending)
        with contextlib.suppress(ConnectionError):  # it has gone, but its last answers count
            self._channel.flush()

    def receive(self) -> bool:
        """Act on what the owner has sent. False if it has sent nothing."""
        if not self._channel.fill():
            return False
        for (kind, number, _), body in self._channel.take():
            if kind == Kind.GREETING:
                self._check_greeting(decode(body, type=Greeting))
            elif number == INITIAL_UPLOAD:
                self._awaited -= 1
                self._upload_failed |= kind == Kind.ERROR
            elif (pending := self._pending.sent.get(number)) is not None:
                _answer(pending, kind, body)
                self._pending.sent.pop(number)
            elif kind == Kind.ERROR:
                raise protocol.decode_error(body)
        return True

    def _check_greeting(self, greeting: Greeting) -> None:
        self.owner_pid, self._is_first_release = greeting.pid, greeting.is_first_release
        if not self._channel.is_to_same_user():  # its values would be unpickled here
            raise StorageError(f"the owner, process {greeting.pid}, is another user's; stop it")
        if greeting.version != protocol.VERSION:
            raise StorageError(
                f"the owner, process {greeting.pid}, runs a release of perdure that this one "
                "cannot talk to; stop it, or use the same release"
            )
        if greeting.is_passive and self._runs_steps:
            self._channel.put(Kind.STEP_DOWN)
            return
        self._awaited = 0
        self._upload_all()

    def _upload_all(self) -> None:
        self._upload_failed = False
        for registration in list(self._code):
            if len(body := self._encode_upload(registration)) <= protocol.LARGEST_CALL:
                self._channel.put(Kind.UPLOAD, INITIAL_UPLOAD, body)
                self._awaited += 1

    def _put(self, pending: PendingCall) -> None:
        call = pending.remainder()
        try:
            if isinstance(call, Register):
                kind, body = Kind.UPLOAD, self._encode_upload(call)
            elif self._is_first_release and not first_release.understands(call):
                raise EarlierRelease(
                    f"the owner, process {self.owner_pid}, runs an earlier release of perdure, "
                    "which lacks this call or one of its options; upgrade that process"
                )
            else:
                kind, body = Kind.CALL, encode(call)
            if len(body) > protocol.LARGEST_CALL:
                raise ValueTooLarge.of("a call to the owner", len(body), protocol.LARGEST_CALL)
        except Exception as error:
            pending.reply.set_exception(error)
        else:
            self._channel.put(kind, self._pending.sent.add(pending), body)

    def _encode_upload(self, registration: Register) -> bytes:
        return encode(code_upload.pack(registration, may_replace=self._runs_steps))


def _answer(pending: PendingCall, kind: int, body: bytearray) -> None:
    if kind == Kind.RESULT:
        pending.reply.set_result(protocol.decode_result(pending.call, body))
    else:
        pending.reply.set_exception(protocol.decode_error(body))
