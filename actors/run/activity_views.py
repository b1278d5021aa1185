"""Shows the calls of activities as steps. It reads the log, since journals are dropped."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from perdure.actors.protocol.views import Progress, StepInfo, StepStatus, moment
from perdure.actors.run.machine.state import RunState
from perdure.storage.schema import events
from perdure.storage.schema.events import AttemptState, RunEvent

STATUS_OF_STATE = {
    AttemptState.DUE: StepStatus.PENDING,
    AttemptState.RUNNING: StepStatus.RUNNING,
    AttemptState.BACKOFF: StepStatus.RETRYING,
    AttemptState.LOST: StepStatus.PENDING,
    AttemptState.EXHAUSTED: StepStatus.WAITING,
}
KIND_OF_STATE = {
    AttemptState.RUNNING: "step_started",
    AttemptState.BACKOFF: "step_retrying",
    AttemptState.LOST: "step_lost",
    AttemptState.EXHAUSTED: "step_exhausted",
}
OVER = StepStatus.COMPLETED, StepStatus.FAILED, StepStatus.CANCELLED


class ActivityViews:
    """Follows a run's events in order, and keeps a `StepInfo` for each call of an activity."""

    def __init__(self) -> None:
        self._calls: dict[tuple[int, str], StepInfo] = {}
        self.workers: dict[int, str] = {}  # by node, where it last started

    def steps(self, state: RunState) -> dict[str, StepInfo]:
        return dict(self.labelled(state))

    def labelled(self, state: RunState) -> Iterator[tuple[str, StepInfo]]:
        """A call that its caller has left behind is shown as cancelled."""
        for call, shown in self._calls.items():
            if shown.status not in OVER and state.journals.entry(*call) is None:
                shown = replace(shown, status=StepStatus.CANCELLED, wake_at=None)
            yield shown.name, shown

    def follow(self, event: RunEvent) -> tuple[StepInfo, str | None] | None:
        """For an event about an activity's call: that call, and the kind of event to show."""
        match event:
            case events.StepStarted():
                self.workers[event.node] = event.worker
            case events.StepProgressed(call=str(key)) if (event.node, key) in self._calls:
                progress = Progress(event.done, event.total, event.note)
                shown = replace(self._calls[event.node, key], progress=progress)
                self._calls[event.node, key] = shown
                return shown, "step_progressed"
            case events.StepSettled(key=str(key)):
                done = events.EntryRecorded(event.at, event.node, key, events.Entry(event.value))
                shown, _ = self._changed(self._calls[event.node, key], done)
                self._calls[event.node, key] = shown
                return shown, "step_settled"
            case events.EntryRecorded() | events.EntryChanged():
                call, site = (event.node, event.key), event.entry.site
                if site is not None and site.label:
                    self._calls[call] = _new(site.label)
                if call in self._calls:
                    self._calls[call], kind = self._changed(self._calls[call], event)
                    return self._calls[call], kind
        return None

    def _changed(
        self, old: StepInfo, event: events.EntryRecorded | events.EntryChanged
    ) -> tuple[StepInfo, str | None]:
        entry, at = event.entry, moment(event.at)
        if old.status in OVER and old.status is not StepStatus.CANCELLED:
            return old, None
        if entry.is_answered:
            verdict = entry.verdict
            error = entry.error if verdict is None else verdict.error
            status = StepStatus.COMPLETED if error is None else StepStatus.FAILED
            status = status if verdict is None else StepStatus(verdict.status)
            shown = replace(old, status=status, error=error, ended_at=at, wake_at=None)
            return shown, None if status is StepStatus.CANCELLED else f"step_{status}"
        if entry.cancelled:
            return replace(old, status=StepStatus.CANCELLED, ended_at=at, wake_at=None), None
        if (attempts := entry.attempts) is None:
            shown = replace(old, status=StepStatus.RUNNING, started_at=at, child=entry.child)
            return shown, "step_started"
        shown = replace(
            old,
            status=STATUS_OF_STATE[attempts.state],
            attempt=attempts.attempt,
            losses=attempts.losses,
            wake_at=moment(entry.until),
        )
        if attempts.state is AttemptState.RUNNING:
            worker = self.workers.get(event.node)
            shown = replace(shown, started_at=old.started_at or at, worker=worker)
        elif attempts.state in (AttemptState.BACKOFF, AttemptState.EXHAUSTED):
            shown = replace(shown, error=attempts.error)
        elif attempts.state is AttemptState.LOST and attempts.error is not None:
            shown = replace(shown, reason=attempts.error.message)
        return shown, KIND_OF_STATE.get(attempts.state)


def _new(label: str) -> StepInfo:
    fields: dict[str, Any] = dict.fromkeys(StepInfo.__struct_fields__)
    fields.update(name=label, status=StepStatus.PENDING, after=(), attempt=1, round=0, losses=0)
    return StepInfo(**fields)
