"""The engine: all of the actors, and the turn in which they decide, commit and act.

It has no thread and does no waiting. A driver calls `turn`, and sleeps for as long as that says.
"""

import collections
import itertools
from collections.abc import Callable, Iterable, Mapping
from functools import partial

from msgspec import Struct

from perdure.actors import calls, logs
from perdure.actors.accounts import Accounts
from perdure.actors.actor import Mailbox, Wake
from perdure.actors.admission import Admission
from perdure.actors.broker import Broker
from perdure.actors.catalog import Catalog
from perdure.actors.chores import Chores, Steps
from perdure.actors.clock import Clock, Timers
from perdure.actors.commits import Commits
from perdure.actors.desk import Desk
from perdure.actors.errors import SystemClosed
from perdure.actors.execution import Executor
from perdure.actors.fences import Dispatch, FenceActor
from perdure.actors.janitor import Janitor
from perdure.actors.purge.actor import PurgeActor, PurgeMeter, hooks_of
from perdure.actors.runs import Runs
from perdure.actors.schedules import Schedules
from perdure.actors.supervisor import Supervisor
from perdure.actors.tasks import Report
from perdure.actors.waiters import Waiters
from perdure.storage.backend import Backend
from perdure.storage.errors import PerdureError
from perdure.storage.records import RunRecord
from perdure.storage.store import Counter, Store

CALLS_PER_TURN = 256
TOKENS_PER_EPOCH = 2**40
TIME_TO_DIE = 3.0  # how long closing waits for killed steps
REST_AFTER_CRASHES = 1.0
DISPATCH = Dispatch()


class Options(Struct, frozen=True):
    flush_threshold: int = 256
    flush_interval: float = 0.05
    retention: float | None = None
    purge_timeout: float = 300.0
    passive: bool = False  # it answers calls, but runs no step and starts no scheduled run


class Engine:
    """`call`, `report` and `post` are for any thread. All else belongs to the one that turns."""

    def __init__(
        self,
        backend: Backend,
        clock: Clock,
        executors: Mapping[str, Executor],
        options: Options,
        wake: Callable[[], None] = lambda: None,
    ) -> None:
        self.store, self.committed = Store(backend), Store(backend)
        self.clock, self.options, self._wake = clock, options, wake
        self.timers = Timers(clock)
        self.tokens = itertools.count(self.store.allocate(Counter.EPOCH) * TOKENS_PER_EPOCH)
        self.tally: collections.Counter[type] = collections.Counter()  # events, by their class
        self.supervisor = Supervisor(self)
        self.tell = self.supervisor.tell
        self.catalog = Catalog(self.store)
        self.admission = Admission(self.store, clock, self.timers)
        self.broker = Broker(self, executors)
        self.commits = Commits(self)
        self.waiters = Waiters(self.timers)
        self.chores = Chores(self)
        self.accounts = Accounts(self)
        self.runs = Runs(self)
        self.janitor = Janitor(self)
        self.schedules = Schedules(self)
        self.purge_meter = PurgeMeter()
        self.fences = self.supervisor.mailbox("fences", partial(FenceActor, self))
        self.purges = self.supervisor.mailbox("purges", partial(PurgeActor, self))
        self.closed_runs: dict[int, RunRecord] = {}  # read ahead; good until the next commit
        self.closing = False
        self.ended: PerdureError | None = None  # what every call gets from now on
        self._desk = Desk(self)
        self._inbox: collections.deque[tuple[calls.Call[object], calls.Reply]] = collections.deque()
        self._posted: collections.deque[Callable[[], object]] = collections.deque()
        self._alarms = [self.runs.alarms, *self.janitor.alarms]
        if not options.passive:
            self._alarms.append(self.schedules.alarms)
        self._recovering = True
        self._out_of_patience = False

    def open(self, registrations: Iterable[calls.Register], reply: calls.Reply) -> None:
        """Recover the store. Code comes first, so that no run is blocked for want of it."""
        for registration in registrations:
            self.catalog.register(registration.graph, registration.code)
        if not self.options.passive:
            self.store.hooks.put(b"", hooks_of(self.catalog))
        self.commits.keep_staged()
        self.chores.add(self._recover(), reply)

    def call(self, call: calls.Call[object], reply: calls.Reply) -> None:
        if type(call) is calls.AwaitRun:
            record = self.closed_runs.pop(call.run.number, None)
            if record is not None and record.id == call.run.id:
                reply.set_result(record)
                return
        self._inbox.append((call, reply))
        if self.ended is None:
            self._wake()
        else:
            self._refuse_calls(self.ended)

    def report(self, report: Report) -> None:
        self.broker.reports.append(report)
        self._wake()

    def post(self, action: Callable[[], object]) -> None:
        """Have `action` run in the next turn."""
        self._posted.append(action)
        self._wake()

    def turn(self) -> float:
        """Do what is due. The result is how long the driver may sleep if nothing arrives."""
        commits, drain = self.commits, self.supervisor.drain
        while self._posted:
            self._posted.popleft()()
        self.broker.receive_reports()  # before the timers: a step that ended in time is not killed
        self.timers.fire()
        if commits.refusal is None:
            for alarms in self._alarms:
                alarms.ring_due()
        drain()
        for _ in range(min(len(self._inbox), CALLS_PER_TURN)):
            self._desk.receive(*self._inbox.popleft())
            drain()
        self._dispatch()
        if commits.delay() <= 0:
            commits.commit()
            drain()
            self._dispatch()
        if self.chores.may_step:
            self.chores.step()
            drain()
        return self._rest()

    @property
    def has_work(self) -> bool:
        return bool(self._inbox or self._posted or self.broker.reports)

    def give_up_on(self, mailbox: Mailbox, error: Exception) -> None:
        """Stop rebuilding an actor that cannot get past its crash."""
        if mailbox in (self.fences, self.purges):
            mailbox.crashes = 0
            self.timers.call_later(REST_AFTER_CRASHES, partial(self.tell, mailbox, Wake()))
        else:
            self.runs.quarantine(mailbox, error)

    def drop_uncommitted(self) -> None:
        """Go back to the last commit, as if every actor that has acted since had crashed."""
        logs.error("work that there is no room to commit is dropped, and will be done again")
        self.commits.drop_staged()
        self.runs.rebuild_touched()
        self.supervisor.discard(self.purges)
        self.tell(self.purges, Wake())
        self.janitor.wake()
        for alarms in self._alarms:
            alarms.expect(float("-inf"))
        # The commit that failed may have landed all the same, and what was to follow it is gone.
        self.commits.afterwards(self.accounts.sync_gates)
        self.commits.afterwards(self.runs.evict_erased)

    def begin_closing(self, timeout: float) -> None:
        """Dispatch nothing more, and kill what still runs after `timeout`."""

        def kill() -> None:
            self.broker.fence_off(self.broker.live.values(), kill=True)
            self.timers.call_later(TIME_TO_DIE, partial(setattr, self, "_out_of_patience", True))

        self.closing = True
        self.broker.recall()
        self.timers.call_later(timeout, kill)

    @property
    def may_close(self) -> bool:
        return self.closing and (self._out_of_patience or not self.broker.live)

    def close(self, failure: PerdureError | None = None) -> None:
        """Commit what is left, unless a `failure` has made it untrustworthy, and end all waits."""
        error = failure or SystemClosed("the system is closed; open the directory again to go on")
        try:
            if failure is None:
                self.commits.flush()
                self.commits.commit()
        finally:
            self.ended = error
            self.closed_runs.clear()
            self.commits.fail_replies(error)
            for reply in self.chores.abandon() + self.waiters.take_all():
                calls.answer(reply, type(error)(*error.args))
            self._refuse_calls(error)
            self.store.backend.close()

    def _recover(self) -> Steps:
        if not self.options.passive:
            yield from self.runs.revive_active()
            yield from self.runs.refresh_blocked(set(self.catalog.code))
        self._recovering = False  # until now, a run of higher priority could have been on its way
        self.janitor.wake()
        self.tell(self.purges, Wake())

    def _dispatch(self) -> None:
        halted = self.closing or self._recovering or self.commits.failure is not None
        if not halted and self.admission.has_steps:
            self.tell(self.fences, DISPATCH)
            self.supervisor.drain()
        for executor in self.broker.executors.values():
            executor.flush()

    def _rest(self) -> float:
        if self.has_work or self.chores.may_step or self.supervisor.busy:
            return 0.0
        rest = min(self.commits.delay(), self.timers.delay())
        if self.commits.refusal is None:
            for alarms in self._alarms:
                rest = min(rest, alarms.delay())
        return max(rest, 0.0)

    def _refuse_calls(self, error: PerdureError) -> None:
        try:
            while True:  # other threads may be emptying it too
                calls.answer(self._inbox.popleft()[1], type(error)(*error.args))
        except IndexError:
            pass
