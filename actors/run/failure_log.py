"""Tells the host's log of failed attempts, failed runs, blocked runs and unread input."""

from collections.abc import Callable
from functools import partial

from perdure.actors.core import logs
from perdure.actors.core.clock import Clock
from perdure.actors.core.unit_of_work import UnitOfWork
from perdure.actors.run.machine.decide import label
from perdure.actors.run.machine.state import RunState
from perdure.storage.schema import events
from perdure.storage.schema.events import Entry
from perdure.storage.schema.records import RunRecord
from perdure.storage.schema.values import ErrorInfo

# Runs that are blocked for one reason within this many seconds share a record.
SHARED_FOR = 60.0
MOST_REASONS_REMEMBERED = 1_000
MOST_INPUTS_NAMED = 10

BLOCKS = "failed, and blocks its run"
STEP_FAILURES = {events.StepRetrying, events.StepFailed, events.StepLost, events.StepExhausted}


def may_be_failure(event: events.RunEvent) -> bool:
    """A quick test, which most events do not pass."""
    if type(event) is events.RunDecided:
        return event.verdict.result is None
    if type(event) is events.EntryRecorded:
        return event.entry.error is not None or event.entry.attempts is not None
    return type(event) in STEP_FAILURES or type(event) is events.EntryChanged


class FailureLog:
    """A record waits for the commit, so that nothing is logged which is then rolled back."""

    def __init__(self, clock: Clock, work: UnitOfWork) -> None:
        self._clock = clock
        self._work = work
        self._blocked_at: dict[tuple[str, str], float] = {}

    def note(self, run: RunRecord, state: RunState, event: events.RunEvent) -> None:
        """Log an event that is a failure. `state` has yet to fold it."""
        match event:
            case events.StepRetrying(spends_attempt=True):
                sequel = f"is tried again in {round(max(event.until - event.at, 0), 2):g} s"
                self._step(logs.warning, run, state, event, f"failed, and {sequel}", event.error)
            case events.StepLost(counted=True):
                error = ErrorInfo("StepLost", event.reason)
                self._step(logs.warning, run, state, event, "was lost, and runs again", error)
            case events.StepFailed():
                self._step(logs.error, run, state, event, "failed for good", event.error)
            case events.StepExhausted():
                self._step(logs.error, run, state, event, BLOCKS, event.error)
            case events.EntryRecorded() | events.EntryChanged():
                if event.entry.error is not None or event.entry.attempts is not None:
                    self._activity(run, state.journals.entry(event.node, event.key), event)
            case events.RunDecided(verdict=events.Verdict(error=ErrorInfo() as error) as verdict):
                arguments = "run %r of %r failed: %s", run.id, run.workflow, verdict.reason
                extra = _attributes(run, verdict.step)
                self._work.after_commit(
                    partial(logs.error, *arguments, exc_text=error.traceback, extra=extra)
                )

    def blocked(self, run: RunRecord, step: str | None, reason: str, traceback: str = "") -> None:
        self._work.after_commit(partial(self._write_blocked, run, step, reason, traceback))

    def unread(self, run: RunRecord, counts: dict[str, int]) -> None:
        """Log that a run has closed with input that no wait took."""
        named = [f"{count} under {name!r}" for name, count in counts.items()]
        if len(named) > MOST_INPUTS_NAMED:
            named[MOST_INPUTS_NAMED:] = [f"more under {len(named) - MOST_INPUTS_NAMED} other names"]
        message = "run %r of %r closed with unread input: %s"
        arguments = message, run.id, run.workflow, ", ".join(named)
        self._work.after_commit(partial(logs.warning, *arguments, extra=_attributes(run, None)))

    def _step(
        self,
        log: Callable[..., None],
        run: RunRecord,
        state: RunState,
        event: events.NodeEvent,
        what: str,
        error: ErrorInfo,
    ) -> None:
        node = state.nodes[event.node]
        step = label(state, node)
        where = f"step {step!r}" if node.item is None else f"item {node.item} of step {step!r}"
        self._attempt(log, run, step, node.attempt, f"{where} of run {run.id!r} {what}", error)

    def _activity(
        self, run: RunRecord, old: Entry | None, event: events.EntryRecorded | events.EntryChanged
    ) -> None:
        if old is None or old.site is None or old.attempts is None:
            return
        before, after, error = old.attempts, event.entry.attempts, event.entry.error
        if after is None:
            log, what = logs.error, "failed for good"
        elif event.entry.is_exhausted and not old.is_exhausted:
            log, what, error = logs.error, BLOCKS, after.error
        elif after.attempt > before.attempt:
            delay = (event.entry.until or event.at) - event.at
            log, what, error = (
                logs.warning,
                f"failed, and is tried again in {round(delay, 2):g} s",
                after.error,
            )
        elif after.losses > before.losses:
            log, what, error = logs.warning, "was lost, and runs again", after.error
        if error is not None:
            what = f"activity {old.site.label!r} of run {run.id!r} {what}"
            self._attempt(log, run, old.site.label, before.attempt, what, error)

    def _attempt(
        self,
        log: Callable[..., None],
        run: RunRecord,
        step: str,
        attempt: int,
        what: str,
        error: ErrorInfo,
    ) -> None:
        extra = _attributes(run, step) | {"attempt": attempt}
        arguments = "attempt %d at %s: %s", attempt, what, error
        self._work.after_commit(partial(log, *arguments, exc_text=error.traceback, extra=extra))

    def _write_blocked(self, run: RunRecord, step: str | None, reason: str, traceback: str) -> None:
        now, key = self._clock.monotonic(), (run.workflow, reason)
        if now < self._blocked_at.get(key, -SHARED_FOR) + SHARED_FOR:
            return
        if len(self._blocked_at) == MOST_REASONS_REMEMBERED:
            self._blocked_at.clear()
        self._blocked_at[key] = now
        where = "" if step is None else f", at step {step!r}"
        logs.warning(
            "a run of %r is blocked: %s",
            *key,
            exc_text=f"It is run {run.id!r}{where}.\n{traceback}",
            extra=_attributes(run, step),
        )


def _attributes(run: RunRecord, step: str | None) -> dict[str, object]:
    return {"workflow": run.workflow, "run_id": run.id, "step": step}
