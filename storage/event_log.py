"""The table of runs' events, whose records are built up one event at a time."""

from perdure.storage.backends.protocol import Backend
from perdure.storage.schema.events import RunEvent, StepProgressed, StepStarted
from perdure.storage.table import Table, UndoLog, encode


class EventLog(Table[list[RunEvent]]):
    """A record is open, and takes more events, from `begin` until `seal`.

    An open record is a dict by position, so that an append is undone like any other staged write.
    """

    def __init__(self, backend: Backend, undo: UndoLog, tag: bytes) -> None:
        super().__init__(backend, undo, tag, list[RunEvent])
        self.open: dict[bytes, dict[int, RunEvent]] = {}

    def get(self, key: bytes) -> list[RunEvent] | None:
        return _events(self.open[key]) if key in self.open else super().get(key)

    def begin(self, key: bytes, event: RunEvent) -> None:
        encode(event)  # so that one that cannot be stored fails its writer, and not the commit
        self._undo.write(self.open, key, {0: event})

    def append(self, record: dict[int, RunEvent], event: RunEvent) -> None:
        """Add to one of the records in `open`."""
        encode(event)
        self._undo.write(record, len(record), event)

    def seal(self) -> None:
        """Stage every open record as it stands. A commit that is tried again must not alter it."""
        for key, record in self.open.items():
            self.put(key, _events(record))
        self.open.clear()


def _events(record: dict[int, RunEvent]) -> list[RunEvent]:
    """A record's events. Of a step's progress between two other changes, only the last is kept."""
    if StepProgressed not in map(type, record.values()):
        return [*record.values()]
    events: list[RunEvent] = []
    has_later_progress: tuple[tuple[int, str | None], ...] = ()
    for event in reversed(record.values()):
        if type(event) is StepProgressed:
            if (event.node, event.call) in has_later_progress:
                continue
            has_later_progress += ((event.node, event.call),)
        elif has_later_progress and type(event) is not StepStarted:
            has_later_progress = ()
        events.append(event)
    events.reverse()
    return events
