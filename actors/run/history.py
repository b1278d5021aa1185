"""Reads runs' histories a page of the log at a time, and remembers where long readings stopped."""

from collections import deque
from collections.abc import Generator
from functools import partial

from perdure.actors.core.clock import Timers
from perdure.actors.core.jobs import BackgroundJobs
from perdure.actors.protocol.views import EventView
from perdure.actors.run import views
from perdure.actors.run.activity_views import ActivityViews
from perdure.actors.run.catalog import Catalog
from perdure.actors.run.log import Replay, RunLog
from perdure.storage.store import Store

# A caller who asks for the next part soon does not have the log read again from its start.
KEPT_FROM, READERS_KEPT, KEPT_FOR = 1_000, 4, 10.0


class _Reader:
    """One run's history, of which the first `position` events have been passed."""

    def __init__(self, replay: Replay) -> None:
        self.replay, self.calls, self.position = replay, ActivityViews(), 0
        self.ahead: deque[views.ShownEvent] = deque()


class Histories:
    """`committed` is a view of the store with nothing staged."""

    def __init__(
        self, committed: Store, catalog: Catalog, timers: Timers, jobs: BackgroundJobs
    ) -> None:
        self._jobs = jobs
        self._store, self._catalog, self._timers = committed, catalog, timers
        self._readers: dict[tuple[int, int], _Reader] = {}  # by run and position

    def read(
        self, number: int, after: int, limit: int | None
    ) -> Generator[None, None, list[EventView]]:
        """Up to `limit` of the events that follow the first `after`. It yields between pages."""
        reader = self._readers.pop((number, after), None) or _Reader(
            Replay(RunLog(self._store, number), self._catalog, use_snapshot=False)
        )
        replay, ahead, found, is_last = reader.replay, reader.ahead, list[EventView](), False
        while len(found) != limit and (ahead or not is_last):
            if not ahead:
                is_last = replay.advance()
                ahead.extend(views.shown_events(replay.page, reader.calls))
            while ahead and len(found) != limit:
                shown = ahead.popleft()
                reader.position += 1
                if reader.position > after:
                    found.append(views.event_view(replay.state, *shown))
            if not is_last and len(found) != limit:
                yield
        if reader.position >= KEPT_FROM:
            self._keep((number, reader.position), reader)
        return found

    def _keep(self, place: tuple[int, int], reader: _Reader) -> None:
        self._drop(place)
        self._readers[place] = reader
        self._timers.call_later(KEPT_FOR, partial(self._drop, place))
        if len(self._readers) > READERS_KEPT:
            self._drop(next(iter(self._readers)))

    def _drop(self, place: tuple[int, int]) -> None:
        if (reader := self._readers.pop(place, None)) is not None:
            self._jobs.free_gradually(*reader.replay.state.containers())
