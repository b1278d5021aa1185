"""Turns the events of a step or an item into its row of the timeline: executions and waits."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from perdure.actors.protocol.views import EventView, StepInfo
from perdure.actors.run.actor import HOST_DIED

MOST_SPANS = 60

# For each kind of event: the track's status from then on, and the outcome of the execution it ends.
TRANSITIONS = {
    "step_started": ("running", "lost"),
    "map_expanded": ("running", "completed"),
    "step_completed": ("completed", "completed"),
    "step_settled": ("completed", "cancelled"),
    "step_skipped": ("skipped", "skipped"),
    "step_failed": ("failed", "failed"),
    "step_retrying": ("retrying", "failed"),
    "step_exhausted": ("waiting", "failed"),
    "step_lost": ("pending", "lost"),
    "step_continued": ("waiting", "completed"),
    "step_waiting": ("waiting", "suspended"),
    "step_woke": ("pending", "lost"),
    "input_received": ("pending", "running"),
}
OPEN_STATUSES = ("running", "waiting", "retrying")


@dataclass(slots=True)
class Span:
    """One bar of the timeline: an execution or a wait. `end` is None while it lasts.

    An `interrupted` execution died with its host, at an unknown time before `end`.
    """

    kind: str
    start: datetime
    end: datetime | None
    event: int  # the number, from 1, of the event that says the most about it


@dataclass(slots=True)
class Track:
    """The spans of a step, of an activity's call or of a map's item."""

    status: str = "pending"
    spans: list[Span] = field(default_factory=list)
    executions: int = 0
    last: EventView | None = None  # the event that gave it its status
    last_number: int | None = None

    def apply(self, number: int, event: EventView) -> None:
        """End the open span and begin the next. Past `MOST_SPANS`, the oldest are merged."""
        status, ending = TRANSITIONS[event.kind]
        if ending == self.status == "running":
            return  # a step can take input without suspending
        self.close(event.at, "interrupted" if _tells_of_dead_host(event) else ending, number)
        self.status, self.last, self.last_number = status, event, number
        self.executions += event.kind == "step_started"
        if status in OPEN_STATUSES and (event.kind != "step_continued" or "until" in event.details):
            self.spans.append(Span(status, event.at, None, number))
        if len(self.spans) > MOST_SPANS:
            self.spans[0].kind, self.spans[0].end = "folded", self.spans.pop(1).end

    def close(self, at: datetime | None, ending: str, number: int | None = None) -> None:
        """End the open span, if any. If it is an execution, `ending` says how it went."""
        if self.spans and (span := self.spans[-1]).end is None:
            span.end = max(at or span.start, span.start)
            if span.kind == "running":
                span.kind, span.event = ending, number or span.event


def track_of(
    history: Iterable[tuple[int, EventView]],
    step: StepInfo,
    ended_at: datetime | None,
    *,
    is_whole: bool,
) -> Track:
    """`history` has a step's numbered events: all of them or, unless `is_whole`, the latest."""
    track = Track()
    for number, event in history:
        if event.kind in TRANSITIONS:
            track.apply(number, event)
    if not is_whole and step.started_at is not None:
        if track.spans:
            track.spans[0].kind, track.spans[0].start = "folded", step.started_at
        elif step.status == "running":  # they are all reports of its progress
            track.spans.append(Span("running", step.started_at, None, number))
    if step.status == "pending":
        if track.spans and (span := track.spans[-1]).kind == "running":
            span.kind = "interrupted"  # and open until a host records the loss
        else:
            track.close(None, "lost")
    elif step.status not in OPEN_STATUSES:
        track.close(ended_at, step.status)
    return track


def _tells_of_dead_host(event: EventView) -> bool:
    """A step's last loss is recorded as its error, and the others as losses."""
    if (error := event.details.get("error")) is not None:
        return error["type"] == "StepLost" and str(error["message"]).endswith(HOST_DIED.reason)
    return event.kind == "step_lost" and event.details.get("reason") == HOST_DIED.reason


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
