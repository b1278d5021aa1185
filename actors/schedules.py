"""Cron schedules. A tick's run, and the note that the tick is spent, commit together."""

from datetime import UTC, datetime
from hashlib import blake2b
from typing import TYPE_CHECKING

from msgspec.structs import replace

from perdure.actors import logs
from perdure.actors.alarms import Alarms
from perdure.actors.errors import RunConflict
from perdure.actors.timetable import NEVER, last_tick, tick_after
from perdure.storage.records import SHARED_SPACE, ScheduleRecord
from perdure.storage.table import instant, u64

if TYPE_CHECKING:
    from perdure.actors.engine import Engine

MISSED_AFTER = 60.0  # a tick that is this late was missed, though the store was open
LONGEST_ID_STEM = 100


class Schedules:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._store = engine.store
        self._opened_at = engine.clock.now()
        self.alarms = Alarms(engine.store.ticks, engine.clock, self._ring)

    def put(self, schedule: ScheduleRecord) -> None:
        """A host declares its schedules at every start, so an unchanged one keeps its place."""
        self._engine.catalog.resolve(schedule.workflow)
        new = replace(schedule, space=self._engine.accounts.space_to_write(schedule.account))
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
        self._save(_advanced(new, self._engine.clock.now()))

    def remove(self, schedule_id: str) -> None:
        if (old := self._store.schedules.get(schedule_id.encode())) is not None:
            self._write(old, None)

    def _save(self, schedule: ScheduleRecord) -> None:
        self.remove(schedule.id)
        self._write(schedule, schedule)
        if schedule.next_at is not None:
            self.alarms.expect(schedule.next_at)

    def _write(self, schedule: ScheduleRecord, entry: ScheduleRecord | None) -> None:
        key, listing = schedule.id.encode(), None if entry is None else schedule.id
        self._store.schedules.put(key, entry)
        if schedule.space != SHARED_SPACE:
            self._store.schedules_by_space.put(u64(schedule.space) + key, listing)
        if schedule.next_at is not None:
            self._store.ticks.put(instant(schedule.next_at) + key, listing)

    def _ring(self, key: bytes) -> None:
        if (error := self._engine.supervisor.attempt(self._tick, key)) is not None:
            logs.error("schedule %r stops until it is declared again", key, exc_info=error)

    def _tick(self, key: bytes) -> None:
        schedule = self._store.schedules.require(key)
        tick, now = schedule.next_at, self._engine.clock.now()
        if tick is None or self._store.erased.get(u64(schedule.space)):
            return
        if schedule.missed != "all":
            tick = last_tick(schedule.cron, schedule.tz, tick, now)
        missed = tick < self._opened_at or now - tick > MISSED_AFTER
        if self._is_wanted(schedule, missed):
            schedule = replace(schedule, last_run=self._start(schedule, tick))
        self._save(_advanced(schedule, tick))

    def _is_wanted(self, schedule: ScheduleRecord, missed: bool) -> bool:
        if self._engine.accounts.gate_time(schedule.account)[1]:
            return False
        if missed and schedule.missed != "once":
            return schedule.missed == "all"
        if schedule.overlap == "allow" or schedule.last_run is None:
            return True
        last = self._store.runs.get(u64(schedule.last_run))
        return last is None or last.closed_at is not None

    def _start(self, schedule: ScheduleRecord, tick: float) -> int:
        runs, run_id = self._engine.runs, _run_id(schedule.id, tick)
        # Missed ticks that must not overlap take turns. No user's key holds a control character.
        in_turns = schedule.missed == "all" and schedule.overlap == "skip"
        record = runs.find(run_id) or runs.create(
            run_id,
            self._engine.catalog.resolve(schedule.workflow),
            schedule.input,
            schedule.account,
            schedule.space,
            serial_key=f"\1{schedule.id}" if in_turns else None,
            scheduled_at=tick,
        )
        return record.number


def _advanced(schedule: ScheduleRecord, past: float) -> ScheduleRecord:
    past = max(past, schedule.seen_until)  # the clock may have been set back
    next_at = tick_after(schedule.cron, schedule.tz, past)
    return replace(schedule, seen_until=past, next_at=None if next_at == NEVER else next_at)


def _run_id(schedule_id: str, tick: float) -> str:
    stem = schedule_id.encode()
    if len(stem) > LONGEST_ID_STEM:
        stem = stem[: LONGEST_ID_STEM - 16] + blake2b(stem, digest_size=8).hexdigest().encode()
    return f"{stem.decode(errors='ignore')}@{datetime.fromtimestamp(tick, UTC):%Y-%m-%dT%H:%M:%SZ}"
