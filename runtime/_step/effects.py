"""A step's writes, which commit with its outcome, and the reads that they may depend on."""

from typing import NoReturn, Self

from perdure._base import checks as check
from perdure._base.checks import MAX_KV_KEY_SIZE, MAX_KV_VALUE_SIZE
from perdure._base.errors import ConflictingEffect, EffectsSealed, ReservedKey, StepMisuse
from perdure._step.current import inside_once
from perdure._step.spawns import Spawns
from perdure.actors.protocol.tasks import Effects, kv_digest
from perdure.storage.exports import public

RESERVED_PREFIX = b"workflow/"
LAST_KEY = b"\xff" * MAX_KV_KEY_SIZE


def refuse_inside_once(what: str) -> None:
    if inside_once.get():
        raise StepMisuse(f"{what} inside ctx.once would be skipped on a re-run; move it outside")


class Ledger:
    """All that one execution has read, written, spawned and tagged."""

    def __init__(self) -> None:
        self.sealed = False
        self.writes: dict[bytes, bytes | None] = {}
        self.spawns = Spawns()
        self.tags: dict[str, str] = {}
        self._first_seen: dict[bytes, bytes | None] = {}
        self._scanned: dict[bytes, bytes] = {}  # how far each prefix has been read
        self._prefix_sizes: set[int] = set()

    def check_open(self, what: str) -> None:
        if self.sealed:
            raise EffectsSealed(f"{what} came after its step had returned; do it before returning")
        refuse_inside_once(what)

    def note_read(self, key: bytes, value: bytes | None) -> None:
        if key not in self._first_seen:
            self._first_seen[key] = None if self._was_scanned(key) else kv_digest(value)

    def note_scan(self, prefix: bytes, up_to: bytes) -> None:
        """A key that a scan covered and did not find was read as absent."""
        self._scanned[prefix] = max(up_to, self._scanned.get(prefix, b""))
        self._prefix_sizes.add(len(prefix))

    def effects(self) -> Effects | None:
        if not (self.writes or self.spawns.all or self.tags):
            return None
        seen = self._first_seen
        reads = {key: seen.get(key) for key in self.writes if key in seen or self._was_scanned(key)}
        spawns, more_spawns = self.spawns.split()
        return Effects(self.writes, reads, spawns, self.tags or None, more_spawns)

    def _was_scanned(self, key: bytes) -> bool:
        return any(key <= self._scanned.get(key[:size], b"") for size in self._prefix_sizes)


@public
class EffectsHandle:
    """Writes to the account's keys. They commit with the step's outcome, or not at all.

    Keys and values are bytes or text. Copies of a handle share one set of writes.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    @classmethod
    def detached(cls) -> Self:
        """A handle that checks each call alike, but is never sealed and never applied."""
        return cls(Ledger())

    def put(self, key: bytes | str, value: bytes | str) -> None:
        """Set a key. The value may have up to `MAX_KV_VALUE_SIZE` bytes."""
        self._write(key, check.as_bytes("the value", value, MAX_KV_VALUE_SIZE))

    def delete(self, key: bytes | str) -> None:
        """Remove a key, if it is there."""
        self._write(key, None)

    def __copy__(self) -> Self:
        return type(self)(self._ledger)

    def __deepcopy__(self, memo: object) -> Self:
        return self.__copy__()

    def __reduce__(self) -> NoReturn:
        raise StepMisuse(
            "ctx.effects cannot leave its step's process, where alone its writes count; "
            "return the values to the step and put them there"
        )

    def _write(self, key: bytes | str, value: bytes | None) -> None:
        self._ledger.check_open("an effect")
        key = check.kv_key(key)
        if key.startswith(RESERVED_PREFIX):
            raise ReservedKey(
                f"the key {key!r} begins with {RESERVED_PREFIX!r}; use another prefix"
            )
        if (self._ledger.writes.get(key, value) is None) != (value is None):
            raise ConflictingEffect(f"the step both puts and deletes {key!r}; do only one")
        self._ledger.writes[key] = value
