"""A table of counts by name, which every start and every end of a run changes."""

from typing import Any

from perdure.storage.backends.protocol import Backend
from perdure.storage.table import RedoLog, Table

Counts = dict[str, int]


class Tally(Table[Counts]):
    """Its records are changed in place, and encoded only at `seal`. A count of zero is left out.

    A move is in the redo log as a pair of names, under its record's key. So it is rolled back like
    any other write, and sealing supersedes it.
    """

    def __init__(self, backend: Backend, redo: RedoLog, tag: bytes) -> None:
        super().__init__(backend, redo, tag, Counts)
        self._open: dict[bytes, Counts] = {}  # those of `staged` that have yet to be encoded
        self._sealed: dict[bytes, Counts] = {}  # by the last seal that had any, to save a read

    def move(self, key: bytes, old: str | None, new: str | None) -> None:
        """Take one from the count `old`, and add one to `new`."""
        self.redo(key, move := (old, new))
        self._keys.append(self._tag + key)
        self._values.append(move)

    def put(self, key: bytes, value: Counts | None) -> None:
        super().put(key, value)
        self._close(key)

    def seal(self) -> None:
        if self._open:
            self._sealed, self._open = self._open, {}
            for key, counts in self._sealed.items():
                super().put(key, counts or None)

    def forget(self, key: bytes) -> None:
        super().forget(key)
        self._close(key)

    def redo(self, key: bytes, written: Any) -> None:
        if type(written) is not tuple:
            self._close(key)
            return super().redo(key, written)
        if (counts := self._open.get(key)) is None:
            counts = dict(self._sealed.get(key) or self.get(key) or ())
            self._open[key] = self.staged[key] = counts
        old, new = written
        if old is not None and (left := counts.pop(old, 0) - 1) > 0:
            counts[old] = left
        if new is not None:
            counts[new] = counts.get(new, 0) + 1

    def _close(self, key: bytes) -> None:
        self._open.pop(key, None)
        self._sealed.pop(key, None)
