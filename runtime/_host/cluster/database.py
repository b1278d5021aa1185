"""A replica's own connection: its heartbeats, its messages, and its claims to be the owner."""

import hashlib
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from msgspec import DecodeError
from msgspec.msgpack import Decoder, encode

from perdure._host.cluster.wire import Chunk, Manifest
from perdure.actors.core import logs
from perdure.storage.backends.postgres.address import PostgresStore
from perdure.storage.backends.postgres.connection import Connection, Parameter, Rows, within
from perdure.storage.backends.postgres.lease import Lease

BYTES_PER_EXCHANGE = 2 * 2**20
MESSAGES_PER_EXCHANGE = 16  # as in the schema's function
LEAST_PATIENCE = 1.0

_decode_chunk, _decode_manifest = Decoder(Chunk).decode, Decoder(Manifest).decode


class Ownership(NamedTuple):
    """Who holds the lease, by the database's clock."""

    epoch: int
    holder: str | None  # None if the lease has run out, or was released
    was_released: bool


class Listed(NamedTuple):
    """A replica whose lease has not run out."""

    name: str
    joined_at: float
    runs_steps: bool


class News(NamedTuple):
    """What one exchange has brought."""

    ownership: Ownership
    chunks: list[Chunk]
    inbox: list[tuple[int, bytes]]
    last_inbox_row: int

    @property
    def has_more(self) -> bool:
        return len(self.chunks) == MESSAGES_PER_EXCHANGE


class ReplicaDatabase:
    """Its calls raise `DatabaseError`, and are safe to repeat. Only `send` is for other threads.

    None outlasts the expiry of `lease`, if that is set.
    """

    def __init__(self, store: PostgresStore, name: str, wake: Callable[[], None]) -> None:
        self._seconds, self._name, self._wake = store._lease, name, wake
        self.connection = Connection(store)
        self.lease: Lease | None = None
        self.listens = False
        self._link: object = None  # the connection for which `listens` was settled
        self._published: Manifest | None = None
        self._outbox: deque[tuple[str, bytes]] = deque()
        self._read: list[int] = []  # the ids of messages that are yet to be deleted

    @property
    def has_unsent(self) -> bool:
        return bool(self._outbox)

    @property
    def is_new_connection(self) -> bool:
        return self.connection.link is None or self.connection.link is not self._link

    def send(self, recipient: str, chunk: bytes) -> None:
        self._outbox.append((recipient, chunk))
        self._wake()

    def has_published(self, manifest: Manifest | None) -> bool:
        return manifest is self._published

    def forget_published(self) -> None:
        self._published = None

    def drop_unsent(self) -> None:
        self._outbox.clear()

    def heartbeat(self, manifest: Manifest | None, epoch: int | None) -> tuple[bool, int]:
        """Whether the owner's lease of `epoch` was renewed, and the number of the last commit."""
        if self.is_new_connection:
            self._listen()
        code = None if self.has_published(manifest) else encode(manifest)
        [row] = self._call("heartbeat", self._name, self._seconds, epoch, self.listens, code)
        self._published = manifest
        return row[0], row[1]

    def replicas(self) -> list[Listed]:
        return [Listed(*row[:3]) for row in self._call("live_replicas", False)]

    def manifests(self) -> dict[str, Manifest]:
        """Those of the other live replicas that run steps."""
        found = {}
        for name, _, runs_steps, encoded in self._call("live_replicas", True):
            if runs_steps and name != self._name:
                try:
                    found[name] = _decode_manifest(encoded)
                except DecodeError as error:
                    logs.warning("the manifest of replica %s does not decode: %s", name, error)
        return found

    def claim(self) -> Lease | None:
        asked_at = time.monotonic()
        rows = self._call("claim", self._name, self._seconds)
        return Lease(rows[0][0], self._seconds, asked_at) if rows else None

    def release(self, *, for_good: bool) -> None:
        self._call("release", self._name, for_good)

    def exchange(self, inbox_rows: int) -> News:
        recipients, bodies, size = list[bytes](), list[bytes](), 0
        while len(bodies) < len(self._outbox) and size < BYTES_PER_EXCHANGE:
            recipient, body = self._outbox[len(bodies)]
            recipients.append(recipient.encode())
            bodies.append(body)
            size += len(body)
        # Not sent again after an error: a crash of the server makes ids start over, and it does no
        # harm to read a message twice.
        seen, self._read = self._read, []
        (state, epoch, holder), *rows = self._call(
            "exchange", self._name, seen, recipients, bodies, inbox_rows
        )
        for _ in bodies:
            self._outbox.popleft()
        chunks, inbox, last_inbox_row = [], [], 0
        for kind, number, content in rows:
            if kind == "m":
                self._read.append(number)
                try:
                    chunks.append(_decode_chunk(content))
                except DecodeError as error:
                    logs.warning("a message between replicas does not decode: %s", error)
            elif kind == "i":
                inbox.append((number, content))
            else:
                last_inbox_row = number
        ownership = Ownership(epoch, holder.decode() if state == "o" else None, state == "r")
        return News(ownership, chunks, inbox, last_inbox_row)

    def _listen(self) -> None:
        """Not behind a pooler, which would notify other clients. Its process id gives it away."""
        connection = self.connection
        [(pid,)] = connection.execute("SELECT pg_backend_pid()", [], self._time_left())
        self.listens = connection.link is not None and pid == connection.link.backend_pid
        if self.listens:
            channel = hashlib.sha256(self._name.encode()).hexdigest()[:32]
            connection.execute(f'LISTEN "{channel}"', None, self._time_left())
        self._link = connection.link

    def _call(self, function: str, *arguments: Parameter) -> Rows:
        return self.connection.call(function, *arguments, time_left=self._time_left())

    def _time_left(self) -> Callable[[], float]:
        seconds = max(self._seconds / 2, LEAST_PATIENCE)
        # A close ends the lease early, and a call that failed for that would pass for an outage.
        return within(seconds if self.lease is None else min(seconds, self.lease.until_expiry()))
