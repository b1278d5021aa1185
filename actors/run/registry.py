"""The registry of runs: it creates them, finds their actors, and lets idle ones go."""

import random
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from perdure.actors.core import logs
from perdure.actors.core.actor import WAKE, ActorRef, ActorSpec, Mailbox
from perdure.actors.core.durable_timers import DurableTimers
from perdure.actors.core.supervisor import Supervisor
from perdure.actors.core.waiters import Waiters, record_of
from perdure.actors.protocol.calls import Reply
from perdure.actors.protocol.errors import RunNotFound
from perdure.actors.run import alerts
from perdure.actors.run.actor import RunActor
from perdure.actors.run.deferred_wakes import DeferredWakes
from perdure.actors.run.log import Replay, RunLog
from perdure.actors.run.machine.inheritance import place
from perdure.actors.run.machine.state import RunState
from perdure.actors.run.messages import Amended, ChildEnded, NewRun, Refresh
from perdure.actors.run.services import RunServices
from perdure.actors.run.views import bare_info
from perdure.storage import attribute_index, run_index, time_index
from perdure.storage.schema.events import DECIDED, RunStarted, RunStatus
from perdure.storage.schema.records import RunRecord
from perdure.storage.schema.values import storable
from perdure.storage.store import Counter
from perdure.storage.table import last_number, u64


class RunRegistry:
    """Knows which runs have an actor, and keeps the indexes in step with every run's record.

    `closed` is told the time at which each run closes.
    """

    def __init__(
        self,
        services: RunServices,
        supervisor: Supervisor,
        waiters: Waiters,
        closed: Callable[[float], None],
    ) -> None:
        self._services, self._store = services, services.store
        self._supervisor, self._waiters, self._closed = supervisor, waiters, closed
        self._spec = ActorSpec(self._rebuild, self._quarantine)
        self._refs: dict[int, ActorRef] = {}  # of the loaded runs, by number
        self._spaces: dict[int, int] = {}  # of the loaded runs that have an account
        self._touched: dict[int, float] = {}  # since they were last retired, each with its upkeep
        self._lingering: dict[int, float] = {}  # the idle runs that stay loaded, oldest first
        self._replays: dict[int, Replay] = {}  # of runs that are about to be loaded
        self._erasing: set[int] = set()  # spaces whose erasure may be staged
        self._last_number, self._last_created = -1, 0.0  # of the newest run, unless rolled back
        self.timers = DurableTimers(self._store.timers, services.clock, self._timer_fired)
        wake = partial(self.tell, message=WAKE)
        self.deferred = DeferredWakes(self._store, services.jobs, self.read_ahead, wake)
        self.new_nonce: Callable[[], bytes] = partial(random.Random().randbytes, 12)

    def count_loaded(self) -> int:
        return len(self._refs)

    def newest(self) -> int:
        """The number of the last run that it has created, even if that was rolled back."""
        return self._last_number

    def find(self, run_id: str) -> RunRecord | None:
        return run_index.find_run(self._store, run_id)

    def tell(self, number: int, message: object, reply: Reply | None = None) -> None:
        """Send a message to a run, which is loaded if need be."""
        (self._refs.get(number) or self._spawn(number)).tell(message, reply)

    def read_ahead(self, number: int) -> bool:
        """Fold one more page of a run's log. True once loading the run will take no time."""
        if number in self._refs:
            return True
        try:
            replay = self._replays.pop(number, None)
            replay = replay or Replay(RunLog(self._store, number), self._services.catalog)
            is_last = replay.advance()
        except Exception:
            return True  # loading it will meet that error too, under the supervisor
        if is_last:
            self._spawn(number)
        self._replays[number] = replay
        return is_last

    def load_for(self, number: int, waiter: int) -> bool:
        """True if a run can be told something at once. If not, `waiter` is woken when it can."""
        is_being_loaded = number in self.deferred.waiting and number not in self._refs
        if not is_being_loaded and self.read_ahead(number):
            return True
        self.deferred.add(waiter, number)
        return False

    def wake_later(self, number: int) -> None:
        self.deferred.add(number, number)

    def will_wake(self, number: int) -> bool:
        """Whether a `wake_later` has yet to take effect."""
        return number in self.deferred.waiting.get(number, ())

    def forget_read_ahead(self, number: int) -> None:
        self._replays.pop(number, None)

    def load_due(self) -> int | None:
        """Load the runs of the backlog whose turn has come. See `Backlog.load_due`."""

        def wake(numbers: list[int]) -> None:
            for number in numbers:
                self.tell(number, WAKE)
            self._supervisor.drain()

        return self._services.backlog.load_due(self.read_ahead, wake, self._touched.__contains__)

    def delays(self, number: int) -> dict[int, str]:
        """By node, why an executor holds up a step of this run."""
        ref = self._refs.get(number)
        return {} if ref is None else self._services.tracker.delays(ref)

    def create(self, run: NewRun) -> RunRecord:
        """Stage a new run, whose id must be free."""
        services, store = self._services, self._store
        now, plan = services.clock.now(), services.catalog.plan(run.graph)
        number = store.allocate(Counter.RUN)
        key = u64(number)
        queued = run.serial_key is not None or bool(run.delay)
        retry_of = None if run.retry_of is None else run.retry_of.id
        start = RunStarted(
            now,
            run.graph,
            store.stow(key, run.input),
            run.nonce or self.new_nonce(),
            run.priority,
            services.accounts.gate_time(run.account)[0],
            now + (run.delay or 0.0) if queued else None,
            run.scheduled_at,
            None if run.inherited is None else place(run.inherited, plan, partial(store.stow, key)),
            run.trace,
            run.tags,
            retry_of,
            run.is_alert,
            run.failed_undo,
        )
        record = RunRecord(
            number,
            run.id,
            plan.graph.workflow,
            run.account,
            run.space,
            now,
            RunStatus.QUEUED if queued else RunStatus.RUNNING,
            not queued,
            run.serial_key,
            run.caller,
            tags=run.tags,
            parent=run.parent,
            retry_of=retry_of,
        )
        run_index.add_run(store, record)
        if number != self._last_number + 1 or now < self._last_created:
            time_index.note_new_run(store, record)
        self._last_number, self._last_created = number, now
        if run.retry_of is not None and not run.retry_of.retried:
            self.amend(replace(run.retry_of, retried=True))
        log, state = RunLog(store, number), RunState.begin(plan, start)
        log.append(start)
        if number in self._refs:  # a start that was rolled back had this number
            self._evict(number)
        self._spawn(number, lambda mailbox: self._actor(mailbox, record, log, state)).tell(WAKE)
        return record

    def update(self, old: RunRecord, new: RunRecord) -> None:
        """Stage a run's new record, and tell those whom the change concerns."""
        run_index.update_run(self._store, old, new)
        self._waiters.touch(record_of(new.number))
        if new.wake_at is not None:
            self.timers.expect(new.wake_at)
        if new.backlog and new.backlog != old.backlog:
            self._services.backlog.expect(new)
        if new.caller is not None and new.verdict is not None and old.verdict is None:
            self.tell(new.caller, ChildEnded(new.id))
        if new.closed_at is not None and old.closed_at is None:
            self._closed(new.closed_at)
            if new.caller is not None and old.verdict is not None:  # its undo may wait for this
                self.tell(new.caller, ChildEnded(new.id))
            self._pass_turn(new)

    def amend(self, record: RunRecord) -> None:
        """Stage a run's record with attributes that it lacked, and have its actor read it again."""
        self._store.runs.put(u64(record.number), record)
        attribute_index.add(self._store, record)
        if (ref := self._refs.get(record.number)) is not None:
            ref.tell(Amended())

    def remove(self, record: RunRecord) -> None:
        """Make unreachable a run that has no more work to do. Its records are then garbage."""
        run_index.remove_run(self._store, record)
        self._waiters.touch(record.number)
        self._waiters.touch(record_of(record.number))
        if record.closed_at is None:  # it was quarantined
            self._pass_turn(record)
            if record.caller is not None:
                self.tell(record.caller, ChildEnded(record.id))
        self._evict(record.number)
        self._touched[record.number] = 0  # if this is never committed, it may have work again

    def touch(self, number: int, upkeep: float) -> None:
        """Note that a run has acted. With an `upkeep` it stays loaded, until those add up to 1."""
        self._touched[number] = upkeep
        self._waiters.touch(number)

    def note_erasure(self, space: int) -> None:
        """A space's erasure is staged, so its runs take no more messages, and are let go."""
        self._erasing.add(space)
        self._services.work.after_prompt_commit(self.evict_erased)

    def is_erased(self, record: RunRecord) -> bool:
        return record.space in self._erasing and run_index.is_erased(self._store, record)

    def evict_erased(self) -> None:
        erased = {space for space in self._erasing if self._store.erased.get(u64(space))}
        self._erasing.clear()
        for number in [number for number, space in self._spaces.items() if space in erased]:
            self._evict(number)

    def retire_idle(self) -> None:
        """Let go of the actors that have nothing to do. All that they did must have committed."""
        if not self._touched:
            return
        touched, self._touched = self._touched, {}
        owned_by = self._services.tracker.owned_by
        for number, upkeep in touched.items():
            if self._lingering:
                self._lingering.pop(number, None)
            if (ref := self._refs.get(number)) is None or owned_by(ref):
                pass
            elif self.will_wake(number):
                pass  # it goes on in a later turn, with what it has prepared
            elif upkeep:
                self._lingering[number] = upkeep
            else:
                self._stop(number)
        while self._lingering and sum(self._lingering.values()) > 1:
            self._evict(next(iter(self._lingering)))

    def rebuild_touched(self) -> None:
        """Rebuild from its log each run that has acted since the last commit."""
        for ref in [self._refs.get(number) or self._spawn(number) for number in self._touched]:
            self._supervisor.discard(ref)
            ref.tell(Refresh())

    def _spawn(self, number: int, new: Callable[[Mailbox], RunActor] | None = None) -> ActorRef:
        ref = self._refs[number] = self._supervisor.spawn(number, self._spec, new)
        self._touched[number] = 0
        return ref

    def _rebuild(self, mailbox: Mailbox) -> RunActor:
        number = int(mailbox.ref.name)
        replay, record = self._replays.pop(number, None), self._store.runs.get(u64(number))
        if record is None or run_index.is_erased(self._store, record):
            raise RunNotFound("the run was deleted, expired or purged")
        if record.account is not None:
            self._services.accounts.sync_gate(record.account)
        replay = replay or Replay(RunLog(self._store, number), self._services.catalog)
        return self._actor(mailbox, record, replay.log, replay.finish())

    def _actor(self, mailbox: Mailbox, record: RunRecord, log: RunLog, state: RunState) -> RunActor:
        if record.account is not None:
            self._spaces[record.number] = record.space
        return RunActor(mailbox, self._services, self, record, log, state)

    def _quarantine(self, ref: ActorRef, error: Exception) -> None:
        """Show as blocked, without its actor's help, a run that cannot be rebuilt."""

        def block() -> None:
            old = self._store.runs.require(u64(int(ref.name)))
            if old.closed_at is None:
                new = replace(old, active=False, stalled=True, wake_at=None, quarantined=True)
                status = old.status if old.status in DECIDED else RunStatus.BLOCKED
                reason = storable(f"it cannot be rebuilt from its log: {error}")
                self.update(old, new := replace(new, status=status, reason=reason, backlog=()))
                self._services.failure_log.blocked(old, None, reason)
                if not old.quarantined and (handler := alerts.handler_for(self._services, old)):
                    alerts.start(self._services, self, handler, old, bare_info(new))

        self.touch(int(ref.name), 0)
        if (failure := self._services.work.attempt(block)) is not None:
            logs.error("run %s cannot even be marked as blocked", ref.name, exc_info=failure)

    def _evict(self, number: int) -> None:
        """Stop a run's actor, if it has one, whatever it is doing."""
        self._touched.pop(number, None)
        self._lingering.pop(number, None)
        self.forget_read_ahead(number)
        if number in self._refs:
            self._services.tracker.disown(self._refs[number])
            self._stop(number)

    def _stop(self, number: int) -> None:
        self._spaces.pop(number, None)
        if self._replays:
            self.forget_read_ahead(number)
        self._supervisor.stop(self._refs.pop(number))

    def _pass_turn(self, record: RunRecord) -> None:
        if (number := run_index.first_in_line(self._store, record)) is not None:
            self.tell(number, WAKE)

    def _timer_fired(self, key: bytes) -> None:
        """A run with a long log is woken only after some turns, each of which reads a page."""
        number = last_number(key)
        if self.read_ahead(number) or self._services.work.attempt(self._put_timer_back, number):
            self.tell(number, WAKE)

    def _put_timer_back(self, number: int) -> None:
        record = self._store.runs.require(u64(number))
        if record.wake_at is None or run_index.is_erased(self._store, record):
            self.forget_read_ahead(number)
        else:
            self.update(record, record)
