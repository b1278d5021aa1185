"""Starts the runs of schedules. A tick's run commits together with the schedule's next time."""

from datetime import UTC, datetime
from hashlib import blake2b

from msgspec.structs import replace

from perdure.actors.accounts import Accounts
from perdure.actors.core import logs
from perdure.actors.core.clock import Clock
from perdure.actors.core.durable_timers import DurableTimers
from perdure.actors.core.unit_of_work import UnitOfWork
from perdure.actors.protocol.errors import RunConflict
from perdure.actors.run.catalog import Catalog
from perdure.actors.run.messages import NewRun
from perdure.actors.run.registry import RunRegistry
from perdure.actors.schedules.timetable import NEVER, last_tick, tick_after
from perdure.storage.schema.records import SHARED_SPACE, ScheduleRecord
from perdure.storage.store import Store
from perdure.storage.table import instant, u64

MISSED_AFTER = 60.0  # a tick that is this late was missed, though the store was open
LONGEST_ID_STEM = 100


class Scheduler:
    """Keeps the stored schedules, and starts a run when one's durable timer fires."""

    def __init__(
        self,
        store: Store,
        clock: Clock,
        work: UnitOfWork,
        catalog: Catalog,
        accounts: Accounts,
        runs: RunRegistry,
    ) -> None:
        self._store, self._clock, self._work = store, clock, work
        self._catalog, self._accounts, self._runs = catalog, accounts, runs
        self._opened_at = clock.now()
        self.timers = DurableTimers(store.ticks, clock, self._timer_fired)

    def put(self, schedule: ScheduleRecord) -> None:
        """Create or replace a schedule.

        A host declares its schedules at every start, so one whose line and zone are unchanged keeps
        its next tick, even if that is overdue.
        """
        self._catalog.resolve(schedule.workflow)
        new = replace(schedule, space=self._accounts.space_to_write(schedule.account))
        old = self._store.schedules.get(new.id.encode())
        if old is not None and not self._store.erased.get(u64(old.space)):
            if old.space != new.space:
                raise RunConflict(
                    f"the id {new.id!r} is taken by another account's schedule; use another"
                )
            new = replace(new, seen_until=old.seen_until, last_run=old.last_run)
            if (old.cron, old.tz) == (new.cron, new.tz):
                self._save(replace(new, next_at=old.next_at))
                return
        self._save(_advanced(new, self._clock.now()))

    def remove(self, schedule_id: str) -> None:
        if (old := self._store.schedules.get(schedule_id.encode())) is not None:
            self._write(old, None)

    def _save(self, schedule: ScheduleRecord) -> None:
        self.remove(schedule.id)
        self._write(schedule, schedule)
        if schedule.next_at is not None:
            self.timers.expect(schedule.next_at)

    def _write(self, schedule: ScheduleRecord, entry: ScheduleRecord | None) -> None:
        """Write `entry` under the keys and index entries of `schedule`; None deletes them."""
        key, listing = schedule.id.encode(), None if entry is None else schedule.id
        self._store.schedules.put(key, entry)
        if schedule.space != SHARED_SPACE:
            self._store.schedules_by_space.put(u64(schedule.space) + key, listing)
        if schedule.next_at is not None:
            self._store.ticks.put(instant(schedule.next_at) + key, listing)

    def _timer_fired(self, key: bytes) -> None:
        if (error := self._work.attempt(self._tick, key)) is not None:
            logs.error("schedule %r stops until it is declared again", key, exc_info=error)

    def _tick(self, key: bytes) -> None:
        """Handle a due tick: start its run if the policies allow, and set the next timer."""
        schedule = self._store.schedules.require(key)
        tick, now = schedule.next_at, self._clock.now()
        if tick is None or self._store.erased.get(u64(schedule.space)):
            return
        if schedule.missed != "all":
            tick = last_tick(schedule.cron, schedule.tz, tick, now)
        missed = tick < self._opened_at or now - tick > MISSED_AFTER
        if self._is_wanted(schedule, missed):
            schedule = replace(schedule, last_run=self._start(schedule, tick))
        self._save(_advanced(schedule, tick))

    def _is_wanted(self, schedule: ScheduleRecord, missed: bool) -> bool:
        """Whether the gate and the policies `missed` and `overlap` let this tick start a run."""
        if self._accounts.gate_time(schedule.account)[1]:
            return False
        if missed and schedule.missed != "once":
            return schedule.missed == "all"
        if schedule.overlap == "allow" or schedule.last_run is None:
            return True
        last = self._store.runs.get(u64(schedule.last_run))
        return last is None or last.closed_at is not None

    def _start(self, schedule: ScheduleRecord, tick: float) -> int:
        """Start the tick's run, unless it exists, and give its number."""
        run_id = _run_id(schedule.id, tick)
        if (existing := self._runs.find(run_id)) is not None:
            return existing.number
        graph = self._catalog.resolve(schedule.workflow)
        run = NewRun(run_id, graph, schedule.input, schedule.account, schedule.space)
        run.scheduled_at = tick
        # Missed ticks that must not overlap take turns. No user's key holds a control character.
        if schedule.missed == "all" and schedule.overlap == "skip":
            run.serial_key = f"\1{schedule.id}"
        return self._runs.create(run).number


def _advanced(schedule: ScheduleRecord, past: float) -> ScheduleRecord:
    """The schedule with its next tick set to the first one after `past`."""
    past = max(past, schedule.seen_until)  # the clock may have been set back
    next_at = tick_after(schedule.cron, schedule.tz, past)
    return replace(schedule, seen_until=past, next_at=None if next_at == NEVER else next_at)


def _run_id(schedule_id: str, tick: float) -> str:
    """The id of a tick's run. A long schedule id is cut, and ends in a hash to stay unique."""
    stem = schedule_id.encode()
    if len(stem) > LONGEST_ID_STEM:
        stem = stem[: LONGEST_ID_STEM - 16] + blake2b(stem, digest_size=8).hexdigest().encode()
    return f"{stem.decode(errors='ignore')}@{datetime.fromtimestamp(tick, UTC):%Y-%m-%dT%H:%M:%SZ}"
