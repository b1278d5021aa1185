"""Turns a run's history into a timeline: for each step and item, its executions and waits."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from perdure._client.records import Event

MOST_SPANS = 60

# For each kind of event: the track's status from then on, and the outcome of the execution it ends.
TRANSITIONS = {
    "step_started": ("running", "lost"),
    "step_completed": ("completed", "completed"),
    "step_skipped": ("skipped", "skipped"),
    "step_failed": ("failed", "failed"),
    "step_retrying": ("retrying", "failed"),
    "step_lost": ("pending", "lost"),
    "step_continued": ("waiting", "completed"),
    "step_waiting": ("waiting", "suspended"),
    "step_woke": ("pending", "lost"),
    "input_received": ("pending", "running"),
}
OPEN_STATUSES = ("running", "waiting", "retrying")


@dataclass(slots=True)
class Span:
    """One bar of the timeline: an execution or a wait. `end` is None while it lasts."""

    kind: str
    start: datetime
    end: datetime | None
    event: int  # the number, from 1, of the event that says the most about it


@dataclass(slots=True)
class Track:
    """One row of the timeline: the spans of a step or of a map's item."""

    status: str = "pending"
    spans: list[Span] = field(default_factory=list)
    executions: int = 0
    last: Event | None = None  # the event that gave it its status

    def apply(self, number: int, event: Event) -> None:
        """End the open span and begin the next. Past `MOST_SPANS`, the oldest are merged."""
        status, ending = TRANSITIONS[event.kind]
        if ending == self.status == "running":
            return  # a step can take input without suspending
        self.close(event.at, ending, number)
        self.status, self.last = status, event
        self.executions += status == "running"
        if status in OPEN_STATUSES and (event.kind != "step_continued" or "until" in event.details):
            self.spans.append(Span(status, event.at, None, number))
        if len(self.spans) > MOST_SPANS:
            self.spans[0].kind, self.spans[0].end = "folded", self.spans.pop(1).end

    def close(self, at: datetime, ending: str, number: int) -> None:
        """End the open span, if any. If it is an execution, `ending` says how it went."""
        if self.spans and (span := self.spans[-1]).end is None:
            span.end = at
            if span.kind == "running":
                span.kind, span.event = ending, number


Tracks = dict[tuple[str, int | None], Track]


def tracks_of(history: Iterable[Event]) -> Tracks:
    """A run's tracks, by step and item. A map's own runs from its expansion to its end."""
    tracks: Tracks = {}
    for number, event in enumerate(history, 1):
        if event.kind == "run_decided":
            _cut_short(tracks.values(), number, event.at)
        elif event.step is not None and event.kind == "map_expanded":
            tracks[event.step, None] = Track("running", [Span("running", event.at, None, number)])
            tracks.update({(event.step, item): Track() for item in range(event.details["items"])})
        elif event.step is not None and event.kind in TRANSITIONS:
            tracks.setdefault((event.step, event.item), Track()).apply(number, event)
    return tracks


def _cut_short(tracks: Iterable[Track], number: int, at: datetime) -> None:
    """Mark every unfinished track as cancelled, since the run's outcome is decided."""
    for track in tracks:
        if track.status in (*OPEN_STATUSES, "pending"):
            track.close(at, "cancelled", number)
            track.status = "cancelled"


class Axis:
    """The time axis. It places spans in percent of the time that the given tracks cover."""

    def __init__(self, tracks: Iterable[Track], origin: datetime, now: datetime) -> None:
        spans = [span for track in tracks for span in track.spans]
        self._now, self._origin = now, origin
        self._start = min((span.start for span in spans), default=origin)
        end = max((span.end or now for span in spans), default=origin)
        self._length = max(end - self._start, timedelta(milliseconds=4))

    def place(self, span: Span) -> tuple[float, float]:
        """Its left edge and its width. Even an instant is wide enough to see."""
        width = max(100 * ((span.end or self._now) - span.start) / self._length, 0.7)
        left = min(100 * (span.start - self._start) / self._length, 100 - width)
        return round(left, 2), round(width, 2)

    def ticks(self) -> list[timedelta]:
        """The time since the run began, at each quarter."""
        return [self._start - self._origin + self._length * quarter / 4 for quarter in range(5)]
