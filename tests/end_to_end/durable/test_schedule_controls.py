"""Pausing, resuming and triggering schedules, and what a schedule says of its past."""

import asyncio
import pickle

import pytest

from perdure import AccountLocked, PerdureError, ScheduleInfo, connect, workflow
from perdure.testing import SimulatedSystem
from tests.end_to_end.durable.support import at, closed, result_of
from tests.end_to_end.durable.test_schedules import HOURLY, job, move, ticks
from tests.fixtures import format_1
from tests.support import DEADLINE

CONTROLS = ["pause_schedule", "resume_schedule", "trigger_schedule"]


@workflow
def double(n):
    return 2 * n


def only(system):
    [schedule] = system.schedules()
    return schedule


@pytest.mark.parametrize("missed", ["skip", "once", "all"])
def test_the_ticks_of_a_pause_start_no_run_then_or_later(system, clock, missed):
    system.schedule("job", job, HOURLY, missed=missed, overlap="allow")
    system.pause_schedule("job")
    system.pause_schedule("job")
    assert (only(system).paused, only(system).next_at) == (True, None)
    clock.set("2031-01-01T03:30Z")
    system.resume_schedule("job")
    assert (only(system).paused, only(system).next_at) == (False, at("2031-01-01T04:00Z"))
    move(system, clock, "2031-01-01T04:00Z")
    assert (ticks(system), only(system).skipped) == (["04:00"], 0)


def test_resuming_a_schedule_that_is_not_paused_keeps_its_overdue_tick(
    open_system, directory, clock
):
    with open_system(job) as system:
        system.schedule("job", job, HOURLY)
    clock.set("2031-01-01T01:30Z")
    with connect(directory) as client:
        client.resume_schedule("job")
        assert only(client).next_at == at("2031-01-01T01:00Z")


@pytest.mark.parametrize("cron", [HOURLY, "30 * * * *"])
def test_a_pause_outlasts_a_restart_and_a_declaration(open_system, directory, clock, cron):
    with open_system(job) as system:
        system.schedule("job", job, HOURLY)
        last = system.trigger_schedule("job")
    with connect(directory) as client:
        client.pause_schedule("job")
    clock.set("2031-01-01T05:10Z")
    system = open_system(job)
    system.schedule("job", job, cron)
    listed = only(system)
    assert (listed.cron, listed.paused, listed.next_at) == (cron, True, None)
    assert [run.id for run in system.runs()] == [listed.last_run] == [last.id]
    system.unschedule("job")
    system.schedule("job", job, cron)
    assert (only(system).paused, only(system).last_run) == (False, None)


def test_a_trigger_starts_a_run_despite_a_pause_and_moves_no_tick(system, clock):
    system.schedule("job", job, HOURLY, input=7, account="acme")
    clock.set("2031-01-01T00:20Z")
    when, input, account = result_of(system.trigger_schedule("job"))
    assert (f"{when:%H:%M}", input, account) == ("00:20", 7, "acme")
    assert only(system).next_at == at("2031-01-01T01:00Z")
    system.pause_schedule("job")
    second = closed(system.trigger_schedule("job"))
    assert second.id.startswith("job@by-hand-")
    assert (only(system).paused, only(system).last_run) == (True, second.id)
    system.run(second.id).delete()
    assert only(system).last_run is None


def test_a_tick_overlaps_neither_a_triggered_run_nor_the_run_before_that(system, clock):
    system.schedule("job", job, HOURLY, input="wait")
    move(system, clock, "2031-01-01T01:00Z")
    first, triggered = system.run(only(system).last_run), system.trigger_schedule("job")
    for hour, run in enumerate([triggered, first], 2):
        move(system, clock, f"2031-01-01T0{hour}:00Z")
        run.send("go")
        closed(run)
    assert (only(system).skipped, only(system).last_run) == (2, triggered.id)
    move(system, clock, "2031-01-01T04:00Z")
    system.schedule("job", job, HOURLY)
    assert (only(system).skipped, only(system).last_run) == (2, "job@2031-01-01T04:00:00Z")


@pytest.mark.parametrize(
    ("missed", "back", "skipped"),
    [
        ("skip", "01-01T03:30", 3),
        ("once", "01-01T03:30", 2),
        ("all", "01-01T03:30", 0),
        ("once", "12-01T03:30", 100),
    ],
)
def test_missed_ticks_that_start_no_run_count_as_skipped(system, clock, missed, back, skipped):
    system.schedule("job", job, HOURLY, missed=missed)
    move(system, clock, f"2031-{back}Z")
    assert only(system).skipped == skipped


def test_a_locked_account_can_be_paused_but_not_triggered_and_skips_its_ticks(system, clock):
    system.schedule("job", job, HOURLY, account="acme")
    system.gates.take("acme", "operator")
    with pytest.raises(AccountLocked):
        system.trigger_schedule("job")
    clock.set("2031-01-01T01:00:01Z")
    system.flush()
    system.pause_schedule("job")
    system.gates.release("acme", "operator")
    assert (only(system).paused, only(system).skipped, ticks(system)) == (True, 1, [])


@pytest.mark.parametrize("control", CONTROLS)
def test_an_unknown_or_purged_schedule_is_refused(system, control):
    system.schedule("purged", job, HOURLY, account="acme")
    system.purge("acme").result(DEADLINE)
    for unknown in ("nope", "purged"):
        with pytest.raises(LookupError, match=f"no schedule '{unknown}'"):
            getattr(system, control)(unknown)
    with pytest.raises(TypeError):
        getattr(system, control)(7)


def test_a_trigger_that_is_sent_twice_starts_one_run(system, monkeypatch):
    system.schedule("x" * 128, job, HOURLY)
    monkeypatch.setattr("perdure._client.client.new_call_id", lambda: b"the same call")
    run = system.trigger_schedule("x" * 128)
    assert system.trigger_schedule("x" * 128) == run == system.run(run.id)
    assert len(list(system.runs())) == 1


def test_the_controls_are_awaitable_and_start_functions(system):
    async def control():
        await system.aio.schedule("twice", double.bind(21), HOURLY)
        await system.aio.pause_schedule("twice")
        paused = only(system).paused
        await system.aio.resume_schedule("twice")
        return paused, only(system).paused, result_of(await system.aio.trigger_schedule("twice"))

    assert asyncio.run(control()) == (True, False, 42)


def test_a_simulated_system_has_the_controls():
    with SimulatedSystem() as system:
        system.schedule("twice", double.bind(2), HOURLY)
        system.pause_schedule("twice")
        system.advance(7200)
        assert system.trigger_schedule("twice").result() == 4
        system.resume_schedule("twice")
        system.advance(3600)
        assert len(list(system.runs())) == 2


def test_a_store_of_the_first_format_takes_a_trigger_but_no_pause_until_it_is_hosted(directory):
    with connect(format_1.unpack(directory)) as client:
        with pytest.raises(PerdureError, match="would ignore the pause"):
            client.pause_schedule("yearly")
        client.resume_schedule("yearly")
        run = client.trigger_schedule("yearly")
        assert (only(client).paused, only(client).last_run) == (False, run.id)
    assert (directory / "format").read_text() == "1\n"
    format_1.open_today(directory).close()
    with connect(directory) as client:
        client.pause_schedule("yearly")
        assert only(client).paused


def test_a_schedule_that_was_pickled_with_the_released_fields_loads():
    fields = ("job", "job", HOURLY, "UTC", None, "once", "skip", None)

    class Released:
        def __reduce__(self):
            return ScheduleInfo, fields

    assert pickle.loads(pickle.dumps(Released())) == ScheduleInfo(*fields, False, None, 0)
