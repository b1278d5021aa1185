"""The actor of one run: it feeds messages to the state machines and acts on what they decide."""

from itertools import islice

from msgspec.structs import replace

from perdure.actors.core.actor import WAKE, Actor, Mailbox
from perdure.actors.core.supervisor import MAX_CRASHES
from perdure.actors.dispatch.execution import INTERRUPTED, Reported
from perdure.actors.protocol import commands
from perdure.actors.protocol.calls import Call
from perdure.actors.protocol.errors import RunEnded, RunNotFound
from perdure.actors.protocol.tasks import Lost
from perdure.actors.run import alerts, durable_calls, offers, repairs, reports, spawning, views
from perdure.actors.run.instance import RunInstance
from perdure.actors.run.log import RunLog
from perdure.actors.run.machine import activities, decide, waits
from perdure.actors.run.machine.repairs import on_resume
from perdure.actors.run.machine.state import RunState
from perdure.actors.run.machine.summary import summarise
from perdure.actors.run.messages import Amended, ChildEnded, Refresh, Replaced
from perdure.actors.run.services import Peers, RunServices
from perdure.storage import run_index
from perdure.storage.schema import events
from perdure.storage.schema.events import Entry, RunStatus, Verdict
from perdure.storage.schema.records import REPLACED, RunRecord
from perdure.storage.schema.values import ErrorInfo

HOST_DIED = Lost("its host died")
# Rebuilding a run after each of its short waits would be quadratic, so some idle runs stay loaded:
# a few with many steps, or more with a long journal or much unread input.
LARGE_RUN, LARGE_RUNS_KEPT = 100, 8
LONG_JOURNAL, LONG_JOURNALS_KEPT = 16, 256
LARGE_SNAPSHOT = 2**13  # in bytes; it shows a long journal in any step


class RunActor(Actor):
    """One run. It exists only while the run has work to do, and is rebuilt from its log."""

    def __init__(
        self,
        mailbox: Mailbox,
        services: RunServices,
        peers: Peers,
        record: RunRecord,
        log: RunLog,
        state: RunState,
    ) -> None:
        super().__init__(mailbox)
        self._run = RunInstance(services, peers, mailbox.ref, record, log, state)

    def on_start(self) -> None:
        """Pick up a run that was replayed from its log."""
        run, state, crashes = self._run, self._run.state, self._mailbox.crashes
        run.now = run.services.clock.now()
        state.journals.answered.clear()  # none of them is news
        crashed = crashes or run.record.quarantined
        if (run.record.active or state.lifecycle.blocked is not None) and not crashed:
            offers.recover_orders(run)
        executions = run.services.tracker.owned_by(run.ref)
        lost = [index for index in state.graph.running() if index not in executions]
        for index in lost:
            has_survived = (state.nodes[index].worker or "").endswith(run.services.survivors)
            loss = INTERRUPTED if crashed or has_survived else HOST_DIED
            run.emit_all(activities.on_loss(state, index, loss, run.now))
        if crashes >= MAX_CRASHES and state.lifecycle.closed_at is None:
            run.block(None, "its actor keeps crashing; see the host's log")
        if crashed:  # it may have missed messages
            for child in list(state.children):
                self._collect_child(child)
        if run.record.quarantined:
            self._refresh()

    def on_stop(self) -> None:
        run = self._run
        if len(run.state.nodes) >= LARGE_RUN:
            run.services.jobs.free_gradually(*run.state.containers(), run.queues, run.orders)

    def on_receive(self, message: object) -> object:
        run = self._run
        if run.record.account is not None and run.peers.is_erased(run.record):
            if isinstance(message, Call):
                raise RunNotFound.of(run.record.id)
            return None
        run.now = run.services.clock.now()
        result, before = None, run.record
        if type(message) is Reported:
            if reports.receive(run, message.execution, message.report):
                self._mailbox.crashes = 0
                if type(self._mailbox.peek()) is Reported and run.state.first_failure is None:
                    return None  # what follows from a row of results is worked out at its end
        elif message is WAKE:
            self._wake()
            if run.state.spawns:
                spawning.build_slice(run, run.state.spawns[0])
            if (left := run.state.cancels) and (
                sent := run.cancel_children(left.children, left.kill)
            ):
                run.emit(events.CancelsSent(run.now, sent))
        else:
            result = self._obey(message)
        self._advance()
        if message is WAKE and before is run.record and before.wake_at is not None:
            run.peers.update(before, before)  # put back a timer that fired as the clock went back
        if run.state.lifecycle.closed_at is not None and not run.state.children:
            run.peers.touch(before.number, 0.0)
            return result
        if run.log.until_snapshot <= 0:
            run.log.take_snapshot(run.state)
        run.peers.touch(before.number, _upkeep(run.state, run.log))
        return result

    def _obey(self, message: object) -> object:
        """Carry out a command, or take in news from another run. The result is the answer."""
        run, lifecycle = self._run, self._run.state.lifecycle
        result: object = None
        match message:
            case commands.Send():
                self._send(message)
            case commands.Cancel():
                result = self._cancel(message)
            case commands.Pause():
                if lifecycle.verdict is None and not lifecycle.paused:
                    run.emit(events.RunPaused(run.now))
            case commands.Resume():
                if lifecycle.paused:
                    run.emit(events.RunResumed(run.now))
                if lifecycle.blocked is not None and lifecycle.arguments_of is not None:
                    run.emit(events.RunUnblocked(run.now, lifecycle.arguments_of))
                run.emit_all(on_resume(run.state, run.now))
                repairs.review_failed_undo(run, by_person=True)
                self._refresh()
            case commands.RetryNow():
                repairs.retry_now(run)
            case commands.CompleteStep():
                if (result := repairs.complete_step(run, message)) is None:
                    self._refresh()  # it may have been blocked for want of that step's code
            case Refresh():
                self._refresh()
            case ChildEnded():
                self._collect_child(message.id)
            case Replaced() if lifecycle.began_at is None and lifecycle.verdict is None:
                verdict = Verdict(RunStatus.CANCELLED, reason=f"run {message.by!r} {REPLACED}")
                run.emit(events.RunDecided(run.now, verdict))
            case Amended():
                run.record = run.services.store.runs.require(run.key)
        return result

    def _wake(self) -> None:
        run, state = self._run, self._run.state
        if (deadline := state.lifecycle.wake_at) is not None and deadline <= run.now:
            gated_for, gated = run.services.accounts.gate_time(run.record.account)
            run.emit_all(decide.on_deadline(state, gated_for, gated, run.now))
        if state.has_timers():
            run.emit_all(waits.on_time(state, run.now))

    def _refresh(self) -> None:
        run, state = self._run, self._run.state
        repairs.review_failed_undo(run, by_person=False)
        if state.lifecycle.blocked is not None and not state.lifecycle.needs_person:
            find_code = run.services.task_builder.find_code
            reasons = (find_code(state, state.nodes[index]) for index in state.graph.ready)
            if state.lifecycle.blocked not in reasons:
                run.emit(events.RunUnblocked(run.now))
        self._wake()

    def _send(self, send: commands.Send) -> None:
        run, state = self._run, self._run.state
        sent, key = run.services.store.sent, run.key + send.id.encode()
        if sent.get(key):
            return
        if state.lifecycle.verdict is not None:
            raise RunEnded(f"run {run.record.id!r} is {state.status}, so it takes no input")
        listener = waits.listener_for(state, send.name, send.step)
        sent.put(key, True)
        run.emit_all(waits.on_input(send.name, run.stow(send.value), listener, run.now))

    def _cancel(self, cancel: commands.Cancel) -> bool:
        run, lifecycle = self._run, self._run.state.lifecycle
        if lifecycle.verdict is None:
            verdict = Verdict(RunStatus.CANCELLED, reason=cancel.reason)
            run.emit(events.RunDecided(run.now, verdict, cancel.call_id))
        if cancel.kill and not lifecycle.cleaning_up:
            run.stop_work(kill=True)
        return lifecycle.decided_by == cancel.call_id

    def _collect_child(self, child: str) -> None:
        """Record a called child's outcome in its caller's journal, if it has one."""
        run = self._run
        if child not in run.state.children:
            return
        record = run.peers.find(child)
        if record is None:
            error = ErrorInfo("RunNotFound", f"the child run {child!r} was deleted")
            verdict = Verdict(RunStatus.FAILED, reason=str(error), error=error)
        elif record.verdict is None:
            return
        else:
            verdict = run.copy_verdict(record.number, record.verdict)
        index, key = run.state.children[child]
        cancelled = (old := run.state.journals.entry(index, key)) is not None and old.cancelled
        entry = Entry(None, child, verdict, cancelled=cancelled)
        run.emit(events.EntryRecorded(run.now, index, key, entry))

    def _advance(self) -> None:
        """Do all that follows from the state, whatever the message was."""
        run, state, services = self._run, self._run.state, self._run.services
        now, ref, owned_by = run.now, run.ref, services.tracker.owned_by
        if state.lifecycle.began_at is None and self._may_begin():
            run.emit(events.RunBegan(now))
        is_held_back = False
        while True:
            if state.graph.gathered:
                index = next(iter(state.graph.gathered))
                run.emit(decide.on_gathered(state, index, run.fetch, run.stow, now))
                continue
            if state.graph.unsettled and state.first_failure is None:
                break  # as it mostly is, the lifecycle is where it was
            executing = bool(owned_by(ref) or (state.undos and self._awaits_activities()))
            if (event := decide.next_in_lifecycle(state, executing=executing, now=now)) is None:
                break
            if is_held_back := type(event) is events.RunClosed and not self._can_tell_caller():
                break
            if type(event) is events.CleanupBegan and not self._is_prepared_for(event):
                run.peers.wake_later(run.record.number)
                break
            run.emit(event)
        if state.cancels:
            run.peers.wake_later(run.record.number)
        if state.exhausted or state.lifecycle.failed_undo:
            repairs.hold(run)
        if state.journals.answered and run.followers:
            durable_calls.send_answers(run)
        backlog = offers.follow_state(run)
        state.journals.answered.clear()
        executing = bool(owned_by(ref))
        record = summarise(run.record, state, executing=executing, now=now, backlog=backlog)
        if record.caller is not None and (
            is_held_back or (record.verdict != run.record.verdict and not self._can_tell_caller())
        ):
            record = replace(record, verdict=run.record.verdict, active=True)
        if record is not run.record:
            if state.inbox and record.closed_at is not None and run.record.closed_at is None:
                services.failure_log.unread(record, state.unread)
            run.peers.update(run.record, record)
            run.record = record
        if run.needs_alert:
            self._alert()

    def _is_prepared_for(self, event: events.CleanupBegan) -> bool:
        """It does a part for each wake. A process that runs no steps cannot count on one."""
        run = self._run
        if not run.services.runs_steps:
            return True
        return not run.peers.will_wake(run.record.number) and run.state.prepare_for(event)

    def _can_tell_caller(self) -> bool:
        """A run's end commits with its caller's note of it, so it waits while that is loaded."""
        run, caller = self._run, self._run.record.caller
        if caller is None or run.must_tell_at_once:
            return True
        return run.peers.load_for(caller, run.record.number)

    def _alert(self) -> None:
        run, services = self._run, self._run.services
        run.needs_alert, handler = False, alerts.handler_for(services, run.record)
        if handler is not None and not run.state.lifecycle.start.is_alert:
            log = RunLog(services.store, run.record.number).events()
            infos = views.info(run.record, run.state, log=log), views.bare_info(run.record)
            alerts.start(services, run.peers, handler, run.record, *infos)

    def _awaits_activities(self) -> bool:
        """Whether clean-up would undo an activity that is still running, as a child."""
        state = self._run.state
        if state.lifecycle.verdict is None or state.lifecycle.cleaning_up or not state.needs_undo:
            return False
        children = (self._run.peers.find(owed.child) for owed in state.undos.values() if owed.child)
        return any(child is not None and child.closed_at is None for child in children)

    def _may_begin(self) -> bool:
        if not self._run.state.lifecycle.may_begin(self._run.now):
            return False
        record = self._run.record
        return run_index.first_in_line(self._run.services.store, record) in (None, record.number)


def _upkeep(state: RunState, log: RunLog) -> float:
    """The share of the room for idle runs that this one takes; 0 if it is cheap to load again."""
    if len(state.nodes) >= LARGE_RUN or state.spawns:
        return 1 / LARGE_RUNS_KEPT
    if not state.journals.changes:  # it has had no input, and made no durable call
        return 0.0
    entries = len(state.nodes[0].journal or ())
    if state.inbox:
        entries += sum(map(len, islice(state.inbox.values(), LONG_JOURNAL)))
    is_long = entries >= LONG_JOURNAL or log.snapshot_size >= LARGE_SNAPSHOT
    return 1 / LONG_JOURNALS_KEPT if is_long else 0.0
