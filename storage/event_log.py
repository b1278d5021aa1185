"""The table of runs' events, whose records are built up one event at a time."""

from typing import Any, TypeAlias

from perdure.storage.backends.protocol import Backend
from perdure.storage.schema.events import RunEvent, StepProgressed, StepStarted
from perdure.storage.table import UNSTAGED, Table, UndoLog, encode

# An open record: what it was before its last event (or UNSTAGED), and that event.
Link: TypeAlias = tuple[Any, RunEvent]


class EventLog(Table[list[RunEvent]]):
    """A record is open, and takes more events, from its first `append` until `seal`.

    An open record is a linked list, so that an append is undone like any other staged write.
    """

    def __init__(self, backend: Backend, undo: UndoLog, tag: bytes) -> None:
        super().__init__(backend, undo, tag, list[RunEvent])
        self.open: dict[bytes, Link] = {}

    def get(self, key: bytes) -> list[RunEvent] | None:
        return _events(self.open[key]) if key in self.open else super().get(key)

    def append(self, key: bytes, event: RunEvent) -> None:
        encode(event)  # so that one that cannot be stored fails its writer, and not the commit
        before = self.open.get(key, UNSTAGED)
        self._undo.append((self.open, key, before))
        self.open[key] = before, event

    def seal(self) -> None:
        """Stage every open record as it stands. A commit that is tried again must not alter it."""
        for key, link in self.open.items():
            self.put(key, _events(link))
        self.open.clear()


def _events(link: Link) -> list[RunEvent]:
    """A record's events. Of a step's progress between two other changes, only the last is kept."""
    events: list[RunEvent] = []
    has_later_progress: tuple[tuple[int, str | None], ...] = ()
    while link is not UNSTAGED:
        link, event = link
        if type(event) is StepProgressed:
            if (event.node, event.call) in has_later_progress:
                continue
            has_later_progress += ((event.node, event.call),)
        elif has_later_progress and type(event) is not StepStarted:
            has_later_progress = ()
        events.append(event)
    events.reverse()
    return events
