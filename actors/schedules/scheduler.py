"""Starts the runs of schedules. A tick's run commits together with the schedule's next time."""

from datetime import UTC, datetime
from hashlib import blake2b

from msgspec.structs import replace

from perdure.actors.accounts import Accounts
from perdure.actors.core import logs
from perdure.actors.core.clock import Clock
from perdure.actors.core.durable_timers import DurableTimers
from perdure.actors.core.unit_of_work import UnitOfWork
from perdure.actors.protocol.errors import Refusal, RunConflict, ScheduleNotFound
from perdure.actors.run.catalog import Catalog
from perdure.actors.run.messages import NewRun
from perdure.actors.run.registry import RunRegistry
from perdure.actors.schedules.timetable import NEVER, count_ticks, last_tick, tick_after
from perdure.storage.schema.records import SHARED_SPACE, RunRecord, ScheduleRecord
from perdure.storage.store import Store
from perdure.storage.table import instant, u64

MISSED_AFTER = 60.0  # a tick that is this late was missed, though the store was open
LONGEST_ID_STEM = 100
MOST_MISSED_COUNTED = 100  # in a row, since counting them takes the dispatcher's time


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
        its next tick, even if that is overdue. Any keeps its pause and what it has done so far.
        """
        self._catalog.resolve(schedule.workflow)
        new = replace(schedule, space=self._accounts.space_to_write(schedule.account))
        if (old := self._find(new.id)) is not None:
            if old.space != new.space:
                raise RunConflict(
                    f"the id {new.id!r} is taken by another account's schedule; use another"
                )
            new = replace(new, seen_until=old.seen_until, paused=old.paused, skipped=old.skipped)
            new = replace(new, last_run=old.last_run, overlapped=old.overlapped)
            if (old.cron, old.tz) == (new.cron, new.tz):
                self._save(replace(new, next_at=old.next_at))
                return
        self._save(_advanced(new, self._clock.now()))

    def remove(self, schedule_id: str) -> None:
        if (old := self._store.schedules.get(schedule_id.encode())) is not None:
            self._write(old, None)

    def pause(self, schedule_id: str) -> None:
        schedule = self._require(schedule_id)
        if self._store.keeps_first_format:
            raise Refusal(
                "this store has the format of an earlier release, which would ignore the pause; "
                "open it once with an ActorSystem of this release, or use unschedule"
            )
        self._save(replace(schedule, paused=True, next_at=None))

    def resume(self, schedule_id: str) -> None:
        """The ticks that fell in the pause were not missed, so none of them is made up for."""
        if (schedule := self._require(schedule_id)).paused:
            self._save(_advanced(replace(schedule, paused=False), self._clock.now()))

    def trigger(self, schedule_id: str, call_id: bytes) -> RunRecord:
        """Start a run now, whatever the pause and the policies say. The ticks stay as they are."""
        run_id = _run_id(schedule_id, f"by-hand-{call_id[:6].hex()}")
        if (existing := self._runs.find(run_id)) is not None:
            return existing
        schedule = self._require(schedule_id)
        self._accounts.space_to_write(schedule.account)  # refuses a locked one
        record = self._start(schedule, run_id, self._clock.now())
        self._save(replace(schedule, last_run=record.number, overlapped=self._unclosed(schedule)))
        return record

    def _find(self, schedule_id: str) -> ScheduleRecord | None:
        found = self._store.schedules.get(schedule_id.encode())
        return None if found is None or self._store.erased.get(u64(found.space)) else found

    def _require(self, schedule_id: str) -> ScheduleRecord:
        if (schedule := self._find(schedule_id)) is None:
            raise ScheduleNotFound(f"there is no schedule {schedule_id!r}")
        return schedule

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
        skipped = schedule.skipped
        if schedule.missed != "all":
            first, tick = tick, last_tick(schedule.cron, schedule.tz, tick, now)
            skipped += count_ticks(schedule.cron, schedule.tz, first, tick, MOST_MISSED_COUNTED)
        missed = tick < self._opened_at or now - tick > MISSED_AFTER
        if self._is_wanted(schedule, missed):
            run_id = _run_id(schedule.id, f"{datetime.fromtimestamp(tick, UTC):%Y-%m-%dT%H:%M:%SZ}")
            record = self._runs.find(run_id) or self._start(schedule, run_id, tick)
            schedule = replace(schedule, last_run=record.number, overlapped=())
        else:
            skipped += 1
        self._save(_advanced(replace(schedule, skipped=skipped), tick))

    def _is_wanted(self, schedule: ScheduleRecord, missed: bool) -> bool:
        """Whether the gate and the policies `missed` and `overlap` let this tick start a run."""
        if self._accounts.gate_time(schedule.account)[1]:
            return False
        if missed and schedule.missed != "once":
            return schedule.missed == "all"
        return schedule.overlap == "allow" or not self._unclosed(schedule)

    def _unclosed(self, schedule: ScheduleRecord) -> tuple[int, ...]:
        """The runs that a tick would overlap."""
        numbers = () if schedule.last_run is None else (*schedule.overlapped, schedule.last_run)
        records = (self._store.runs.get(u64(number)) for number in numbers)
        return tuple(run.number for run in records if run is not None and run.closed_at is None)

    def _start(self, schedule: ScheduleRecord, run_id: str, tick: float) -> RunRecord:
        graph = self._catalog.resolve(schedule.workflow)
        run = NewRun(run_id, graph, schedule.input, schedule.account, schedule.space)
        run.scheduled_at = tick
        # Missed ticks that must not overlap take turns. No user's key holds a control character.
        if schedule.missed == "all" and schedule.overlap == "skip":
            run.serial_key = f"\1{schedule.id}"
        return self._runs.create(run)


def _advanced(schedule: ScheduleRecord, past: float) -> ScheduleRecord:
    """The schedule with its next tick set to the first one after `past`, unless it is paused."""
    past = max(past, schedule.seen_until)  # the clock may have been set back
    next_at = NEVER if schedule.paused else tick_after(schedule.cron, schedule.tz, past)
    return replace(schedule, seen_until=past, next_at=None if next_at == NEVER else next_at)


def _run_id(schedule_id: str, occasion: str) -> str:
    """The id of a schedule's run. A long schedule id is cut, and ends in a hash to stay unique."""
    stem = schedule_id.encode()
    if len(stem) > LONGEST_ID_STEM:
        stem = stem[: LONGEST_ID_STEM - 16] + blake2b(stem, digest_size=8).hexdigest().encode()
    return f"{stem.decode(errors='ignore')}@{occasion}"
