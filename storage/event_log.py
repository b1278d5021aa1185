"""The table of runs' events, whose records are built up one event at a time."""

from collections import defaultdict
from typing import Any, cast

from perdure.storage.backends.protocol import Backend
from perdure.storage.schema.events import Event, RunEvent, StepProgressed, StepStarted
from perdure.storage.table import RedoLog, Table, encode


class EventLog(Table[list[RunEvent]]):
    """A record is open, and takes more events, from its first until `seal`.

    An append is in the redo log as the event itself, under its record's key. So it is rolled back
    like any other write, and sealing supersedes it.
    """

    def __init__(self, backend: Backend, redo: RedoLog, tag: bytes) -> None:
        super().__init__(backend, redo, tag, list[RunEvent])
        self.open: defaultdict[bytes, list[RunEvent]] = defaultdict(list)

    def get(self, key: bytes) -> list[RunEvent] | None:
        return _as_stored(self.open[key][:]) if key in self.open else super().get(key)

    def append(self, key: bytes, event: RunEvent) -> None:
        """Add to a record that is open, or new."""
        encode(event)  # so that one that cannot be stored fails its writer, and not the commit
        self._keys.append(self._tag + key)
        self._values.append(event)
        self.open[key].append(event)

    def seal(self) -> None:
        """Stage every open record as it stands. A commit that is tried again must not alter it."""
        for key, record in self.open.items():
            self.put(key, _as_stored(record))
        self.open.clear()

    def forget(self, key: bytes) -> None:
        super().forget(key)
        self.open.pop(key, None)

    def redo(self, key: bytes, written: Any) -> None:
        if isinstance(written, Event):
            self.open[key].append(cast(RunEvent, written))
        else:
            self.open.pop(key, None)
            super().redo(key, written)


def _as_stored(record: list[RunEvent]) -> list[RunEvent]:
    """Of a step's progress between two other changes, only the last is kept."""
    if StepProgressed not in map(type, record):
        return record
    events: list[RunEvent] = []
    has_later_progress: tuple[tuple[int, str | None], ...] = ()
    for event in reversed(record):
        if type(event) is StepProgressed:
            if (event.node, event.call) in has_later_progress:
                continue
            has_later_progress += ((event.node, event.call),)
        elif has_later_progress and type(event) is not StepStarted:
            has_later_progress = ()
        events.append(event)
    events.reverse()
    return events
