"""A backend that lives in memory, for tests and simulation."""

from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence

from perdure.storage.backends.protocol import FIRST_FORMAT, Batch, Draft


class MemoryBackend:
    """A dict, and a sorted list of its keys. It never runs out of room."""

    def __init__(self) -> None:
        self.format_version = FIRST_FORMAT
        self._values: dict[bytes, bytes] = {}
        self._keys: list[bytes] = []

    def get(self, key: bytes) -> bytes | None:
        return self._values.get(key)

    def get_many(self, keys: Sequence[bytes]) -> list[bytes | None]:
        return [self._values.get(key) for key in keys]

    def scan(
        self, start: bytes, stop: bytes, *, reverse: bool = False, limit: int | None = None
    ) -> Iterator[tuple[bytes, bytes]]:
        places = range(bisect_left(self._keys, start), bisect_left(self._keys, stop))
        for place in (places[::-1] if reverse else places)[:limit]:
            key = self._keys[place]
            yield key, self._values[key]

    def commit(self, batch: Batch) -> None:
        for key, value in batch.items():
            if value is not None:
                if key not in self._values:
                    insort(self._keys, key)
                self._values[key] = value
            elif self._values.pop(key, None) is not None:
                del self._keys[bisect_left(self._keys, key)]

    def upgrade_format(self, version: int) -> None:
        self.format_version = max(self.format_version, version)

    def begin_rewrite(self) -> Draft:
        return MemoryDraft(self)

    def replace_records(self, records: dict[bytes, bytes]) -> None:
        self._values, self._keys = records, sorted(records)

    def spend_reserve(self) -> None:
        pass

    def has_room(self) -> bool:
        return True

    def close(self) -> None:
        """The records stay, so that a test can open them again."""


class MemoryDraft:
    """The records that will replace those of `target`."""

    def __init__(self, target: MemoryBackend) -> None:
        self._target = target
        self._writes: dict[bytes, bytes | None] = {}

    def commit(self, batch: Batch) -> None:
        self._writes.update(batch)

    def finish(self, format_version: int) -> None:
        self._target.upgrade_format(format_version)
        self._target.replace_records({k: v for k, v in self._writes.items() if v is not None})

    def abandon(self) -> None:
        self._writes.clear()
