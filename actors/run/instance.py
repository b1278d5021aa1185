"""A loaded run: its state, and the one way in which that changes."""

from collections.abc import Iterable
from functools import partial
from itertools import takewhile

from msgspec.structs import replace

from perdure.actors.core.actor import ActorRef
from perdure.actors.dispatch.execution import Execution
from perdure.actors.protocol import commands
from perdure.actors.protocol.calls import RunRef
from perdure.actors.protocol.code import QueueSpec
from perdure.actors.run.failure_log import may_be_failure
from perdure.actors.run.log import RunLog
from perdure.actors.run.machine import decide
from perdure.actors.run.machine.items import is_large
from perdure.actors.run.machine.node import Node, Phase, Role
from perdure.actors.run.machine.state import RunState
from perdure.actors.run.services import Peers, RunServices
from perdure.storage.schema import events
from perdure.storage.schema.events import RunEvent, RunStatus, Verdict
from perdure.storage.schema.records import RunRecord
from perdure.storage.schema.values import Value
from perdure.storage.table import u64

LAST_LOSS = "last loss"  # is counted beside the kinds of event
CANCELS_PER_SLICE = 50
MOST_STAGED = 1_000  # writes; then a cancel goes no further down a tree of runs in this turn


class RunInstance:
    """The private state of a run's actor. `emit` stages an event and folds it, in one go."""

    __slots__ = (
        "_failed_cleanup", "followers", "forerunner", "is_offering", "key", "last_cursor", "log",
        "needs_alert", "now", "orders", "peers", "queues", "record", "ref", "services", "state",
    )  # fmt: skip

    def __init__(
        self,
        services: RunServices,
        peers: Peers,
        ref: ActorRef,
        record: RunRecord,
        log: RunLog,
        state: RunState,
    ) -> None:
        self.services, self.peers, self.ref = services, peers, ref
        self.record, self.log, self.state = record, log, state
        self.key = u64(record.number)
        self.now = 0.0  # when the message at hand arrived
        self.needs_alert = False  # it has just failed, been blocked, or had its clean-up fail
        self.last_cursor: int | None = None  # of its stream, once that is known
        # By node: the last change to its journal that its execution was sent, once that has asked.
        self.followers: dict[int, int] = {}
        # By node: where its next activity needs a place and, if that is settled, which call it is.
        self.queues: dict[int, tuple[QueueSpec, str | None]] = {}
        self.is_offering = False  # each node that was ready at its last message has an execution
        self.forerunner: Execution | None = None  # whose turn the nodes that it readies take over
        self.orders: dict[int, int] = {}  # by node: one that its next execution keeps
        self._failed_cleanup: Node | None = None  # the last that was found, to save a search

    def emit(self, event: RunEvent) -> None:
        """Record an event that must be durable before anything acts on it."""
        self.log.append(event)
        if type(event) is not events.StepCompleted and may_be_failure(event):
            self.services.failure_log.note(self.record, self.state, event)
            self.needs_alert = self.needs_alert or self._is_for_operator(event)
            if self._is_last_loss(event):
                self.services.event_counts[self.record.workflow, LAST_LOSS] += 1
        self.state.apply(event)
        self.services.event_counts[self.record.workflow, type(event)] += 1
        if type(event) is events.RunDecided:
            verdict = event.verdict
            self.services.event_counts[self.record.workflow, verdict.status] += 1
            timed_out = verdict.status is RunStatus.FAILED and verdict.step is None
            self.stop_work(kill=timed_out)

    def emit_all(self, decided: Iterable[RunEvent]) -> None:
        for event in decided:
            self.emit(event)

    def emit_status(
        self, event: events.StepStarted | events.StepProgressed | events.EntryChanged
    ) -> None:
        """Record an event that needs no commit of its own, and that a crash may lose."""
        self.log.append(event)
        self.services.work.buffer_update()
        self.state.apply(event)

    def block(
        self,
        index: int | None,
        reason: str,
        traceback: str = "",
        *,
        only_arguments: bool = False,
        needs_person: bool = False,
    ) -> None:
        """Block the run, for want of something that the node at `index` needs."""
        step = None if index is None else decide.label(self.state, self.state.nodes[index])
        self.services.failure_log.blocked(self.record, step, reason, traceback)
        arguments_of = index if only_arguments else None
        self.emit(events.RunBlocked(self.now, reason, arguments_of, needs_person))
        self.needs_alert = True

    @property
    def must_tell_at_once(self) -> bool:
        """A process that runs no steps may exit at any moment, and a closed run's log is over."""
        return not self.services.runs_steps or self.state.lifecycle.closed_at is not None

    def stop_work(self, *, kill: bool) -> None:
        """Stop the steps and cancel the children of a run that is decided."""
        tracker = self.services.tracker
        if tracker.owned_by(self.ref):
            tracker.withdraw(self.ref)
            # Until the decision is durable, the steps' outcomes are dropped but they are not told.
            executions = list(tracker.owned_by(self.ref).values())
            self.services.work.after_prompt_commit(
                partial(tracker.fence_off, executions, kill=kill)
            )
        if self.record.number in tracker.parked.by_run:
            self.services.work.after_commit(partial(tracker.parked.drop, self.record.number))
        if children := self.state.children:
            # Settling a large run's nodes has taken this turn already.
            is_full = self.services.store.mark() >= MOST_STAGED or is_large(len(self.state.nodes))
            has_room = self.must_tell_at_once or not is_full
            if (sent := self.cancel_children(children, kill) if has_room else 0) < len(children):
                self.emit(events.CancelsDeferred(self.now, sent, kill))

    def cancel_children(self, children: Iterable[str], kill: bool) -> int:
        """Cancel the first few, up to one whose log takes more turns to read. Say how many."""
        sent, reason = 0, f"its parent run {self.record.id!r} ended"
        for child in children:
            record = self.peers.find(child)
            if record is not None and record.closed_at is None:
                if not (self.must_tell_at_once or self.peers.read_ahead(record.number)):
                    break
                self._cancel(record, reason, kill)
            if (sent := sent + 1) == CANCELS_PER_SLICE and not self.must_tell_at_once:
                break
        return sent

    def cancel_child(self, child: str, reason: str) -> None:
        if (record := self.peers.find(child)) is not None:
            self._cancel(record, reason, False)

    def copy_verdict(self, number: int, verdict: Verdict) -> Verdict:
        """Another run's verdict, with its result stored under this one."""
        if verdict.result is None:
            return verdict
        result = self.services.store.fetch(u64(number), verdict.result)
        return replace(verdict, result=self.stow(result))

    def stow(self, encoded: bytes) -> Value:
        return self.services.store.stow(self.key, encoded)

    def fetch(self, value: Value) -> bytes:
        return self.services.store.fetch(self.key, value)

    def _cancel(self, child: RunRecord, reason: str, kill: bool) -> None:
        cancel = commands.Cancel(RunRef(child.number, child.id), reason, kill, b"parent")
        self.peers.tell(child.number, cancel)

    def _is_last_loss(self, event: RunEvent) -> bool:
        """Whether it gives up on a step that was lost too often. A map only passes that on."""
        return (
            isinstance(event, events.StepFailed | events.StepExhausted)
            and event.error.type == "StepLost"
            and self.state.nodes[event.node].items is None
        )

    def _is_for_operator(self, event: RunEvent) -> bool:
        """Whether it is the run's failure, of which no caller is told, or its clean-up's first."""
        if isinstance(event, events.RunDecided):
            return event.verdict.status is RunStatus.FAILED and self.record.caller is None
        if not (isinstance(event, events.StepFailed) and self.state.lifecycle.cleaning_up):
            return False
        nodes = self.state.nodes
        if self._failed_cleanup is None or self._failed_cleanup.phase is not Phase.FAILED:
            cleanup = takewhile(lambda node: node.role is not Role.STEP, reversed(nodes))
            self._failed_cleanup = next((n for n in cleanup if n.phase is Phase.FAILED), None)
        return self._failed_cleanup is None
