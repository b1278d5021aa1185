"""A backend that lives in memory, for tests and simulation."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from typing import Self

from perdure.storage.backends.protocol import Batch


class MemoryBackend:
    def __init__(self) -> None:
        self._values: dict[bytes, bytes] = {}
        self._keys: list[bytes] = []

    def get(self, key: bytes) -> bytes | None:
        return self._values.get(key)

    def scan(
        self, start: bytes, stop: bytes, *, reverse: bool = False
    ) -> Iterator[tuple[bytes, bytes]]:
        places = range(bisect_left(self._keys, start), bisect_left(self._keys, stop))
        for place in reversed(places) if reverse else places:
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

    def begin_copy(self, destination: str | None) -> Self:
        if destination is not None:
            raise ValueError("a store in memory has no files to back up; use an ActorSystem")
        return type(self)()

    def finish_copy(self, copy: Self) -> None:
        self._values, self._keys = copy._values, copy._keys

    def abandon_copy(self, copy: Self) -> None:
        pass

    def spend_reserve(self) -> None:
        pass

    def has_room(self) -> bool:
        return True

    def close(self) -> None:
        """The records stay, so that a test can open them again."""
