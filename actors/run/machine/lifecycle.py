"""The state machine of a run's lifecycle. It is pure.

    queued -> begun -> decided -> cleaning up -> closed

Pausing and blocking are flags beside that line; while either is set, the run's deadline stands
still. A run is decided once.
"""

from msgspec import Struct

from perdure.storage.schema import events
from perdure.storage.schema.events import FailedUndo, Verdict
from perdure.storage.schema.values import Value


class Lifecycle(Struct, array_like=True, gc=False):
    """Where a run stands as a whole, whatever its steps are doing."""

    start: events.RunStarted
    timeout: float | None
    gated_for: float
    began_at: float | None = None
    paused: bool = False
    blocked: str | None = None
    deadline: float | None = None
    held_since: float | None = None
    chosen: Value | None = None  # the value of the first Succeed
    ended_early_by: int | None = None  # the node whose Succeed or Cancel cut the run short
    verdict: Verdict | None = None
    decided_at: float | None = None
    decided_by: bytes | None = None
    cleaning_up: bool = False
    closed_at: float | None = None
    arguments_of: int | None = None  # the node that it is blocked by, if only arguments differ
    tags: dict[str, str] | None = None
    needs_person: bool = False  # to lift its block
    failed_undo: FailedUndo | None = None  # until that is settled

    @classmethod
    def begin(cls, start: events.RunStarted, timeout: float | None) -> "Lifecycle":
        lifecycle = cls(start, timeout, start.gated_for, tags=start.tags)
        lifecycle.failed_undo = start.failed_undo
        if start.queued_until is None:
            lifecycle._begin(start.at)
        return lifecycle

    @property
    def held(self) -> bool:
        return self.paused or self.blocked is not None

    @property
    def may_dispatch(self) -> bool:
        if self.paused or self.blocked is not None:
            return False
        return self.cleaning_up if self.verdict is not None else self.began_at is not None

    @property
    def wake_at(self) -> float | None:
        """When time alone next changes the lifecycle."""
        return None if self.verdict is not None or self.held_since is not None else self.deadline

    def may_begin(self, now: float) -> bool:
        if self.began_at is not None or self.verdict is not None:
            return False
        return (self.start.queued_until or 0.0) <= now

    def apply(self, event: events.Event) -> None:
        match event:
            case events.RunDecided():
                self.verdict, self.decided_at = event.verdict, event.at
                self.decided_by, self.paused, self.blocked = event.call_id, False, None
                if event.by is not None:
                    self.ended_early_by = event.by
            case events.RunClosed():
                self.closed_at, self.blocked = event.at, None
            case events.RunBegan():
                self._begin(event.at)
            case events.RunPaused() | events.RunResumed():
                self.paused = isinstance(event, events.RunPaused)
            case events.RunBlocked():
                self.blocked, self.arguments_of = event.reason, event.arguments_of
                self.needs_person = event.needs_person
            case events.RunUnblocked():
                self.blocked = None
                if event.settles_undo:
                    self.failed_undo = None
            case events.DeadlineMoved():
                self._postpone(event.by)
                self.gated_for = event.gated_for
            case events.ResultChosen():
                self.chosen, self.ended_early_by = event.value, event.by
            case events.CleanupBegan():
                self.cleaning_up = True
            case events.RunTagged():
                self.tags = (self.tags or {}) | event.tags
        if self.held:
            if self.held_since is None:
                self.held_since = event.at
        elif self.held_since is not None:
            self._postpone(max(0.0, event.at - self.held_since))
            self.held_since = None

    def _begin(self, at: float) -> None:
        self.began_at = at
        self.deadline = None if self.timeout is None else at + self.timeout
        self.held_since = at if self.held else None

    def _postpone(self, seconds: float) -> None:
        if self.deadline is not None:
            self.deadline += seconds
