"""The runs of a store: creating them, finding their actors, and letting idle ones go."""

import random
from collections.abc import Callable, Collection
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, cast

from msgspec.structs import replace

from perdure.actors import logs
from perdure.actors.actor import Mailbox, Wake
from perdure.actors.alarms import Alarms
from perdure.actors.chores import Steps
from perdure.actors.errors import RunNotFound
from perdure.actors.run.actor import ChildEnded, Refresh, RunActor
from perdure.actors.run.carry import place
from perdure.actors.run.failure_log import FailureLog
from perdure.actors.run.log import RunLog
from perdure.actors.run.state import RunState
from perdure.storage import run_index
from perdure.storage.events import DECIDED, Carried, RunStarted, RunStatus
from perdure.storage.records import RunRecord
from perdure.storage.store import Counter
from perdure.storage.table import last_number, u64
from perdure.storage.values import storable

if TYPE_CHECKING:
    from perdure.actors.engine import Engine

RUNS_PER_STEP = 256
# Rebuilding a large run after each of its short waits would be quadratic, so a few stay loaded.
LARGE_RUN, LARGE_RUNS_KEPT = 100, 8
WAKE = Wake()


class Runs:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._store = engine.store
        self.mailboxes: dict[int, Mailbox] = {}
        self.alarms = Alarms(engine.store.timers, engine.clock, self._ring)
        self.new_nonce: Callable[[], bytes] = partial(random.Random().randbytes, 12)
        self.erasing: set[int] = set()  # spaces whose erasure may be staged
        self._builder = self._build  # bound once, for every mailbox to share
        self.failure_log = FailureLog(engine.clock, engine.commits.once_committed)
        self._touched: dict[int, Mailbox] = {}  # since the last commit
        self.may_retire = False  # an actor was loaded, perhaps for nothing
        self._lingering: dict[int, None] = {}

    def find(self, run_id: str) -> RunRecord | None:
        return run_index.find_run(self._store, run_id)

    def state_of(self, record: RunRecord) -> RunState:
        """A run's state, with what its actor has yet to hand to the store."""
        mailbox = self.mailboxes.get(record.number)
        if mailbox is not None and isinstance(mailbox.actor, RunActor):
            return mailbox.actor.state
        return RunLog(self._store, record.number).replay(self._engine.catalog)

    def tell(self, number: int, message: object, reply: object = None) -> None:
        mailbox = self.mailboxes.get(number) or self._new_mailbox(number)
        self._engine.tell(mailbox, message, reply)

    def create(
        self,
        run_id: str,
        graph: bytes,
        encoded_input: bytes,
        account: str | None,
        space: int,
        *,
        priority: int = 0,
        caller: int | None = None,
        trace: dict[str, str] | None = None,
        serial_key: str | None = None,
        delay: float | None = None,
        carried: dict[str, Carried] | None = None,
        nonce: bytes | None = None,
        scheduled_at: float | None = None,
    ) -> RunRecord:
        engine, store = self._engine, self._store
        now, plan = engine.clock.now(), engine.catalog.plan(graph)
        number = store.allocate(Counter.RUN)
        key = u64(number)
        queued = serial_key is not None or bool(delay)
        start = RunStarted(
            now,
            graph,
            store.stow(key, encoded_input),
            nonce or self.new_nonce(),
            priority,
            engine.accounts.gate_time(account)[0],
            now + (delay or 0.0) if queued else None,
            scheduled_at,
            None if carried is None else place(carried, plan, partial(store.stow, key)),
            trace,
        )
        status = RunStatus.QUEUED if queued else RunStatus.RUNNING
        workflow = plan.graph.workflow
        record = RunRecord(
            number, run_id, workflow, account, space, now, status, not queued, serial_key, caller
        )
        run_index.add_run(store, record)
        log = RunLog(store, number)
        log.append([start], None)
        mailbox = self._new_mailbox(number)
        mailbox.actor = RunActor(engine, mailbox, record, log, RunState.begin(plan, start))
        engine.tell(mailbox, WAKE)
        return record

    def update(self, old: RunRecord, new: RunRecord) -> None:
        run_index.update_run(self._store, old, new)
        self._engine.waiters.touch(new.number)
        if new.wake_at is not None:
            self.alarms.expect(new.wake_at)
        if new.caller is not None and new.verdict is not None and old.verdict is None:
            self.tell(new.caller, ChildEnded(new.id))
        if new.closed_at is not None and old.closed_at is None:
            self._engine.janitor.expect_expiry(new.closed_at)
            self._pass_turn(new)

    def remove(self, record: RunRecord) -> None:
        """Delete a run that has no more work to do."""
        run_index.remove_run(self._store, record)
        self._engine.waiters.touch(record.number)
        self._engine.janitor.wake()
        if record.closed_at is None:  # it was quarantined
            self._pass_turn(record)
            if record.caller is not None:
                self.tell(record.caller, ChildEnded(record.id))
        self._evict(record.number)

    def has_its_turn(self, record: RunRecord) -> bool:
        return run_index.first_in_line(self._store, record) in (None, record.number)

    def rearm(self, record: RunRecord) -> None:
        """Put back an alarm that rang while the run had nothing due: the clock went back."""
        if record.wake_at is not None:
            run_index.update_run(self._store, record, record)
            self.alarms.expect(record.wake_at)

    def is_erased(self, record: RunRecord) -> bool:
        return record.space in self.erasing and run_index.is_erased(self._store, record)

    def evict_erased(self) -> None:
        for number, mailbox in list(self.mailboxes.items()):
            if isinstance(mailbox.actor, RunActor) and self.is_erased(mailbox.actor.record):
                self._evict(number)
        self.erasing.clear()

    def touch(self, actor: RunActor) -> None:
        self._touched[actor.record.number] = actor.mailbox

    def persist(self) -> None:
        for number, mailbox in self._touched.items():
            if mailbox.actor is not None:
                self._engine.waiters.touch(number)
                cast(RunActor, mailbox.actor).persist()

    def rebuild_touched(self) -> None:
        """Rebuild from the log each run that has acted since the last commit."""
        for mailbox in self._touched.values():
            self._engine.supervisor.discard(mailbox)
            self._engine.tell(mailbox, Refresh())

    def retire_idle(self) -> None:
        """Let go of the actors that have nothing to do. Every mailbox must be empty."""
        touched, self._touched, self.may_retire = self._touched, {}, False
        for number, mailbox in touched.items():
            actor = cast(RunActor | None, mailbox.actor)
            if self._lingering:
                self._lingering.pop(number, None)
            if actor is not None and actor.has_staged:
                self._touched[number] = mailbox
            elif mailbox.executions:
                pass
            elif actor and len(actor.state.nodes) >= LARGE_RUN and actor.record.closed_at is None:
                self._lingering[number] = None
            else:
                self.mailboxes.pop(number, None)
                mailbox.actor = None  # which frees both at once, with no garbage collection
        while len(self._lingering) > LARGE_RUNS_KEPT:
            self._evict(next(iter(self._lingering)))

    def quarantine(self, mailbox: Mailbox, error: Exception) -> None:
        """Show as blocked, without its actor's help, a run that cannot be rebuilt."""

        def block() -> None:
            old = self._store.runs.require(u64(int(mailbox.name)))
            if old.closed_at is None:
                new = replace(old, active=False, stalled=True, wake_at=None, quarantined=True)
                status = old.status if old.status in DECIDED else RunStatus.BLOCKED
                reason = storable(f"it cannot be rebuilt from its log: {error}")
                self.update(old, replace(new, status=status, reason=reason))
                self.failure_log.blocked(old, None, reason)

        if (failure := self._engine.supervisor.attempt(block)) is not None:
            logs.error("run %s cannot even be marked as blocked", mailbox.name, exc_info=failure)

    def revive_active(self) -> Steps:
        return self._visit(list(RunStatus), True, lambda number: self.tell(number, WAKE))

    def refresh_blocked(self, workflows: Collection[str]) -> Steps:
        def refresh(number: int) -> None:
            if self._store.runs.require(u64(number)).workflow in workflows:
                self.tell(number, Refresh())

        def try_refresh(number: int) -> None:  # a damaged record must not hold back the others
            self._engine.supervisor.attempt(refresh, number)

        yield from self._visit([RunStatus.BLOCKED], False, try_refresh)
        yield from self._visit(DECIDED, True, try_refresh)  # their clean-up may be blocked

    def _visit(
        self, statuses: Collection[RunStatus], only_active: bool, visit: Callable[[int], None]
    ) -> Steps:
        before = None
        while True:
            found = run_index.numbers_with_status(
                self._store, statuses, before=before, only_active=only_active
            )
            numbers = list(islice(found, RUNS_PER_STEP))
            for number in numbers:
                visit(number)
            if len(numbers) < RUNS_PER_STEP:
                return
            before = numbers[-1]
            yield

    def _new_mailbox(self, number: int) -> Mailbox:
        mailbox = self._engine.supervisor.mailbox(number, self._builder)
        self.mailboxes[number] = self._touched[number] = mailbox
        self.may_retire = True
        return mailbox

    def _build(self, mailbox: Mailbox) -> RunActor:
        number = int(mailbox.name)
        record = self._store.runs.get(u64(number))
        if record is None or run_index.is_erased(self._store, record):
            raise RunNotFound("the run was deleted, expired or purged")
        if record.account is not None:
            self._engine.accounts.sync_gate(record.account)
        log = RunLog(self._store, number)
        return RunActor(self._engine, mailbox, record, log, log.replay(self._engine.catalog))

    def _evict(self, number: int) -> None:
        self._touched.pop(number, None)
        self._lingering.pop(number, None)
        if (mailbox := self.mailboxes.pop(number, None)) is not None:
            self._engine.broker.withdraw(mailbox)
            mailbox.actor = None

    def _pass_turn(self, record: RunRecord) -> None:
        if (number := run_index.first_in_line(self._store, record)) is not None:
            self.tell(number, WAKE)

    def _ring(self, key: bytes) -> None:
        self.tell(last_number(key), WAKE)
