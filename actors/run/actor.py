"""The actor of one run: it feeds messages to the state machines and acts on what they decide."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from perdure.actors import calls
from perdure.actors.actor import Actor, Mailbox, Wake
from perdure.actors.errors import RunEnded, RunNotFound
from perdure.actors.execution import INTERRUPTED, Reported
from perdure.actors.run import decide, offers, reports
from perdure.actors.run.failure_log import FAILURES
from perdure.actors.run.log import RunLog
from perdure.actors.run.node import Phase
from perdure.actors.run.state import RunState
from perdure.actors.run.summary import summarise
from perdure.actors.supervisor import MAX_CRASHES
from perdure.actors.tasks import Lost
from perdure.storage import events
from perdure.storage.events import Entry, RunEvent, RunStatus, Verdict
from perdure.storage.records import RunRecord
from perdure.storage.table import require_storable, u64
from perdure.storage.values import ErrorInfo, Value

if TYPE_CHECKING:
    from perdure.actors.engine import Engine

HOST_DIED = Lost("its host died")


class Refresh:
    """Code was registered or the store was opened: a blocked run gets another chance."""


class ChildEnded(Struct):
    id: str


class RunActor(Actor):
    def __init__(
        self, engine: "Engine", mailbox: Mailbox, record: RunRecord, log: RunLog, state: RunState
    ) -> None:
        super().__init__(mailbox)
        self.engine = engine
        self.record = record
        self.key = u64(record.number)
        self.state = state
        self.now = 0.0
        self.last_cursor: int | None = None  # of its stream, once that is known
        self._log = log
        self._staged: list[RunEvent] = []
        self._sound = 0  # how many of the staged events came from handlers that returned
        self._progress_at: dict[int, int] = {}  # where a node's staged progress is, to replace it
        self._dispatching = False
        self._recovered: dict[int, None] = {}

    def on_start(self) -> None:
        """Pick up a run that was replayed from its log."""
        engine, state, executions = self.engine, self.state, self.mailbox.executions
        self.now = engine.clock.now()
        engine.runs.touch(self)
        crashed = self.mailbox.crashes or self.record.quarantined
        if self.record.active and not crashed:
            self._recovered = dict(state.graph.ready)
        for index in [
            i for i in state.graph.ready if state.nodes[i].running and i not in executions
        ]:
            loss = INTERRUPTED if crashed else HOST_DIED
            self.emit_all(decide.on_loss(state, index, loss, self.now))
        if self.mailbox.crashes >= MAX_CRASHES and state.life.closed_at is None:
            self.block(None, "its actor keeps crashing; see the host's log")
        if self.record.quarantined:  # it has missed every message since
            self._refresh()

    def on_receive(self, message: object) -> object:
        engine = self.engine
        if engine.runs.erasing and engine.runs.is_erased(self.record):
            if isinstance(message, calls.Call):
                raise RunNotFound.of(self.record.id)
            return None
        self.now = engine.clock.now()
        engine.runs.touch(self)
        result = None
        match message:
            case Reported():
                reports.receive(self, message.execution, message.report)
            case Wake():
                self._wake()
            case calls.Send():
                self._send(message)
            case calls.Cancel():
                result = self._cancel(message)
            case calls.Pause():
                if self.state.life.verdict is None and not self.state.life.paused:
                    self.emit(events.RunPaused(self.now))
            case calls.Resume():
                if self.state.life.paused:
                    self.emit(events.RunResumed(self.now))
                self._refresh()
            case Refresh():
                self._refresh()
            case ChildEnded():
                self._collect_child(message.id)
        before = self.record
        self._advance()
        if before.wake_at is not None and before is self.record and isinstance(message, Wake):
            engine.runs.rearm(before)
        self._sound = len(self._staged)
        return result

    def emit(self, event: RunEvent) -> None:
        """Fold an event that must be durable before anything acts on it."""
        require_storable(event)
        if type(event) in FAILURES:
            self.engine.runs.failure_log.note(self.record, self.state, event)
        self.state.apply(event)
        self._staged.append(event)
        self.engine.commits.events_staged = True
        self.engine.tally[type(event)] += 1
        if self._progress_at:
            self._progress_at.clear()
        if isinstance(event, events.RunDecided):
            self._stop_work(event.verdict)

    def emit_all(self, decided: Iterable[RunEvent]) -> None:
        for event in decided:
            self.emit(event)

    def emit_status(self, event: events.StepStarted | events.StepProgressed) -> None:
        """Fold an event that needs no commit of its own. Only a step's latest progress is kept."""
        require_storable(event)
        self.state.apply(event)
        self.engine.commits.buffer_update()
        if isinstance(event, events.StepProgressed):
            place = self._progress_at.setdefault(event.node, len(self._staged))
            self._staged[place : place + 1] = [event]
        else:
            self._staged.append(event)

    def block(self, index: int | None, reason: str, traceback: str = "") -> None:
        """Block the run, for want of something that the node at `index` needs."""
        step = None if index is None else decide.label(self.state, self.state.nodes[index])
        self.engine.runs.failure_log.blocked(self.record, step, reason, traceback)
        self.emit(events.RunBlocked(self.now, reason))

    def stow(self, encoded: bytes) -> Value:
        return self.engine.store.stow(self.key, encoded)

    def fetch(self, value: Value) -> bytes:
        return self.engine.store.fetch(self.key, value)

    @property
    def has_staged(self) -> bool:
        return bool(self._staged)

    def persist(self) -> None:
        if self._staged:
            self._log.append(self._staged, self.state)
            self._staged, self._sound = [], 0
            self._progress_at.clear()

    def salvage(self) -> None:
        if self._sound:
            self._log.append(self._staged[: self._sound], None)
        self._staged = []

    def _wake(self) -> None:
        state, life = self.state, self.state.life
        if life.wake_at is not None and life.wake_at <= self.now:
            gated_for, gated = self.engine.accounts.gate_time(self.record.account)
            self.emit_all(decide.on_deadline(state, gated_for, gated, self.now))
        self.emit_all(decide.on_time(state, self.now))

    def _refresh(self) -> None:
        state, engine = self.state, self.engine
        if state.life.blocked is not None:
            reasons = (offers.find_code(engine, state, state.nodes[i]) for i in state.graph.ready)
            if state.life.blocked not in reasons:
                self.emit(events.RunUnblocked(self.now))
        for child in list(state.children):
            self._collect_child(child)
        self._wake()

    def _send(self, send: calls.Send) -> None:
        sent, key = self.engine.store.sent, self.key + send.id.encode()
        if sent.get(key):
            return
        if self.state.life.verdict is not None:
            raise RunEnded(f"run {self.record.id!r} is {self.state.status}, so it takes no input")
        listener = decide.listener_for(self.state, send.name, send.step)
        sent.put(key, True)
        value = self.stow(send.value)
        self.emit_all(decide.on_input(self.state, send.name, value, listener, self.now))

    def _cancel(self, cancel: calls.Cancel) -> bool:
        life = self.state.life
        if life.verdict is None:
            verdict = Verdict(RunStatus.CANCELLED, reason=cancel.reason)
            self.emit(events.RunDecided(self.now, verdict, cancel.call_id))
        if cancel.kill and not life.cleaning_up:
            self._signal_steps(kill=True)
            self._cancel_children(kill=True)
        return life.decided_by == cancel.call_id

    def _stop_work(self, verdict: Verdict) -> None:
        timed_out = verdict.status is RunStatus.FAILED and verdict.step is None
        if self.mailbox.executions:
            self.engine.broker.withdraw(self.mailbox)
            self._signal_steps(kill=timed_out)
        self._cancel_children(kill=timed_out)

    def _signal_steps(self, *, kill: bool) -> None:
        # Until the decision is durable, the steps' outcomes are dropped but they are not told.
        broker, executions = self.engine.broker, list(self.mailbox.executions.values())
        self.engine.commits.afterwards(lambda: broker.fence_off(executions, kill=kill))

    def _cancel_children(self, *, kill: bool) -> None:
        for child in self.state.children:
            if (record := self.engine.runs.find(child)) is not None:
                reason = f"its parent run {self.record.id!r} ended"
                cancel = calls.Cancel(calls.RunRef(record.number, child), reason, kill, b"parent")
                self.engine.runs.tell(record.number, cancel)

    def _collect_child(self, child: str) -> None:
        if child not in self.state.children:
            return
        record = self.engine.runs.find(child)
        if record is None:
            error = ErrorInfo("RunNotFound", f"the child run {child!r} was deleted")
            verdict = Verdict(RunStatus.FAILED, reason=str(error), error=error)
        elif record.verdict is None:
            return
        elif (verdict := record.verdict).result is not None:
            result = self.engine.store.fetch(u64(record.number), verdict.result)
            verdict = replace(verdict, result=self.stow(result))
        index, key = self.state.children[child]
        self.emit(events.EntryRecorded(self.now, index, key, Entry(None, child, verdict)))

    def _advance(self) -> None:
        """Do all that follows from the state, whatever the message was."""
        state, executions = self.state, self.mailbox.executions
        if state.life.may_begin(self.now) and self.engine.runs.has_its_turn(self.record):
            self.emit(events.RunBegan(self.now))
        while True:
            if state.graph.gathered:
                index = next(iter(state.graph.gathered))
                self.emit(decide.on_gathered(state, index, self.fetch, self.stow, self.now))
            elif event := decide.next_in_life(state, executing=bool(executions), now=self.now):
                self.emit(event)
            else:
                break
        if state.life.may_dispatch and not self.engine.options.passive:
            self._offer_ready()
        if self._dispatching and not state.life.may_dispatch:
            self._dispatching = False
            self.engine.broker.withdraw(self.mailbox)
        state.graph.newly_ready.clear()
        record = summarise(self.record, state, executing=bool(executions), now=self.now)
        if record is not self.record:
            self.engine.runs.update(self.record, record)
            self.record = record

    def _offer_ready(self) -> None:
        engine, state = self.engine, self.state
        candidates = state.graph.newly_ready if self._dispatching else list(state.graph.ready)
        self._dispatching = True
        for index in candidates:
            node = state.nodes[index]
            if node.phase is not Phase.READY or index in self.mailbox.executions:
                continue
            function = offers.find_code(engine, state, node)
            if isinstance(function, str):
                self.block(index, function)
                return
            recovered = self._recovered.pop(index, False) is None
            engine.broker.offer(
                offers.build_execution(
                    engine, self.mailbox, self.record, state, index, function, recovered=recovered
                )
            )
