from collections import defaultdict
from datetime import timedelta
from zoneinfo import ZoneInfo

import pytest

from perdure import AccountLocked, InvalidWorkflow, RunConflict, connect
from tests.end_to_end.durable.support import at, closed, kill, reaches, result_of, workflow_of
from tests.support import eventually

HOURLY = "0 * * * *"


@workflow_of
def job(ctx):
    if ctx.input == "wait":
        ctx.wait("go")
    return ctx.scheduled_at, ctx.input, ctx.account


def catch_up(system, clock):
    """Wait until every tick that is due has been dealt with."""
    eventually(lambda: all(s.next_at.timestamp() > clock.now() for s in system.schedules()))


def move(system, clock, when):
    clock.set(when)
    catch_up(system, clock)


def ticks(system, form="%H:%M"):
    """The ticks that have started a run, oldest first, in UTC."""
    runs = reversed(list(system.runs()))
    return [at(run.id.rpartition("@")[2]).strftime(form) for run in runs]


def test_each_tick_starts_a_run_with_the_input_the_account_and_the_time(system, clock):
    system.schedule("report", job, "30 9 * * mon-fri", tz="Asia/Kolkata", input=7, account="acme")
    (listed,) = system.schedules()
    assert (listed.id, listed.workflow, listed.tz) == ("report", "job", "Asia/Kolkata")
    assert (listed.missed, listed.overlap) == ("once", "skip")

    results = []
    for _ in range(4):
        move(system, clock, system.schedules()[0].next_at.isoformat())
        results.append(result_of(next(system.runs())))
    assert results == [(at(f"2031-01-0{day}T04:00Z"), 7, "acme") for day in (1, 2, 3, 6)]
    assert result_of(system.start(job)) == (None, None, None)


@pytest.mark.parametrize(
    ("cron", "day", "expected"),
    [
        # In Paris, 02:00 becomes 03:00 on 30 March 2031, at 01:00 UTC.
        ("30 2 * * *", "2031-03-29", ["29 01:30", "30 01:00", "31 00:30"]),
        ("0,30 2,3 30 * *", "2031-03-29", ["30 01:00", "30 01:30"]),
        ("30 * 30 * *", "2031-03-29", ["29 23:30", "30 00:30", "30 01:30", "30 02:30"]),
        # And 03:00 becomes 02:00 on 26 October, at 01:00 UTC.
        ("30 2 * * *", "2031-10-25", ["25 00:30", "26 00:30", "27 01:30"]),
        ("0 30 2 * * *", "2031-10-25", ["25 00:30", "26 00:30", "27 01:30"]),
        ("30 * 26 * *", "2031-10-25", ["25 22:30", "25 23:30", "26 00:30", "26 01:30", "26 02:30"]),
    ],
)
def test_a_time_of_day_is_due_once_and_an_interval_stays_even_through_daylight_saving(
    system, clock, cron, day, expected
):
    clock.set(f"{day}T00:00Z")
    system.schedule("job", job, cron, tz="Europe/Paris", overlap="allow")
    for _ in expected:
        move(system, clock, system.schedules()[0].next_at.isoformat())
    assert ticks(system, "%d %H:%M") == expected


def test_a_restart_in_the_repeated_hour_does_not_repeat_its_tick(open_system, clock):
    clock.set("2031-10-26T00:00Z")
    for when in ("00:30", "01:10", "01:30", "02:00"):
        with open_system() as system:
            system.schedule("job", job, "30 2 * * *", tz="Europe/Paris", overlap="allow")
            move(system, clock, f"2031-10-26T{when}Z")
    assert ticks(open_system()) == ["00:30"]


CHANGES = [
    ("Europe/Paris", "2031-03-30T01:00Z"),
    ("Europe/Paris", "2031-10-26T01:00Z"),
    ("America/Santiago", "2022-04-03T03:00Z"),  # at midnight
    ("America/Santiago", "2022-09-11T04:00Z"),
    ("Australia/Lord_Howe", "2022-04-02T15:00Z"),  # by half an hour
    ("Australia/Lord_Howe", "2022-10-01T15:30Z"),
    ("Pacific/Chatham", "2022-04-02T14:00Z"),  # at a quarter to the hour
]


@pytest.mark.parametrize(("tz", "change"), CHANGES)
def test_an_interval_is_due_whenever_the_wall_clock_matches(system, clock, tz, change):
    start = at(change) - timedelta(hours=3)
    clock.set(start.isoformat())
    every_hours = {"45 * * * *": 1, "45 */2 * * *": 2, "45 */3 * * *": 3}
    for line in every_hours:
        system.schedule(line, job, line, tz=tz, missed="all", overlap="allow")
    move(system, clock, (start + timedelta(hours=6)).isoformat())
    minutes = (start + timedelta(minutes=n) for n in range(1, 361))
    assert {run.id for run in system.runs()} == {
        f"{line}@{minute:%Y-%m-%dT%H:%M:%SZ}"
        for minute in minutes
        for line, hours in every_hours.items()
        if (wall := minute.astimezone(ZoneInfo(tz))).minute == 45 and wall.hour % hours == 0
    }


@pytest.mark.parametrize(("tz", "change"), CHANGES)
def test_once_makes_up_for_just_the_last_tick_around_any_change(system, clock, tz, change):
    lines = [
        "45 1 * * *",
        "15 2 * * *",
        "30 23 * * *",
        "0 0 * * *",
        "45 */2 * * *",
        "*/50 23 * * *",
    ]
    for minutes in (0, 10):
        now = at(change) + timedelta(minutes=minutes)
        clock.set((now - timedelta(hours=49)).isoformat())
        for line in lines:
            for missed in ("once", "all"):
                id = f"{minutes} {line} {missed}"
                system.schedule(id, job, line, tz=tz, missed=missed, overlap="allow")
        move(system, clock, now.isoformat())
        started = defaultdict(list)
        for run in system.runs():
            id, _, tick = run.id.partition("@")
            started[id].append(tick)
        for line in lines:
            assert started[f"{minutes} {line} once"] == started[f"{minutes} {line} all"][:1] != []
        for schedule in system.schedules():
            system.unschedule(schedule.id)


@pytest.mark.parametrize("overlap", ["skip", "allow"])
@pytest.mark.parametrize(
    ("missed", "made_up"), [("skip", []), ("once", ["03:00"]), ("all", ["01:00", "02:00", "03:00"])]
)
@pytest.mark.parametrize("away", ["closed", "suspended"])
def test_missed_says_which_ticks_are_made_up_for(
    open_system, clock, away, missed, made_up, overlap
):
    system = open_system()
    system.schedule("job", job, HOURLY, missed=missed, overlap=overlap)
    if away == "closed":
        system.close()
    clock.set("2031-01-01T03:30Z")
    if away == "closed":
        system = open_system()
        system.schedule("job", job, HOURLY, missed=missed, overlap=overlap)
    catch_up(system, clock)
    assert [f"{result_of(run)[0]:%H:%M}" for run in system.runs()] == made_up[::-1]
    move(system, clock, "2031-01-01T04:00Z")
    assert ticks(system) == [*made_up, "04:00"]


@pytest.mark.parametrize(
    ("overlap", "expected"), [("skip", ["01:00", "03:00"]), ("allow", ["01:00", "02:00", "03:00"])]
)
def test_overlap_says_whether_a_tick_starts_beside_the_last_run(
    open_system, clock, overlap, expected
):
    with open_system() as system:
        system.schedule("job", job, HOURLY, input="wait", overlap=overlap)
        move(system, clock, "2031-01-01T01:00Z")
    system = open_system(job)
    move(system, clock, "2031-01-01T02:00Z")
    first = system.run("job@2031-01-01T01:00:00Z")
    first.send("go")
    closed(first)
    move(system, clock, "2031-01-01T03:00Z")
    assert ticks(system) == expected


def test_missed_ticks_that_must_not_overlap_take_turns(system, clock):
    system.schedule("job", job, HOURLY, input="wait", missed="all")
    move(system, clock, "2031-01-01T03:30Z")
    third, second, first = system.runs()
    reaches(first, "waiting").send("go")
    reaches(second, "waiting")
    assert third.status == "queued"


def test_a_clock_that_is_set_back_repeats_no_tick(open_system, clock):
    with open_system() as system:
        system.schedule("job", job, HOURLY, missed="all", overlap="allow")
        move(system, clock, "2031-01-01T02:00Z")
        for run in list(system.runs()):
            closed(run).delete()  # so that no id can stand in the way
        move(system, clock, "2031-01-01T00:30Z")
        move(system, clock, "2031-01-01T01:00Z")
    system = open_system()
    system.schedule("job", job, "0,30 * * * *", missed="all", overlap="allow")
    move(system, clock, "2031-01-01T03:00Z")
    assert ticks(system) == ["02:30", "03:00"]


def test_the_same_id_replaces_a_schedule_and_unschedule_ends_it(system, clock):
    system.schedule("job", job, HOURLY)
    system.schedule("job", job, "30 * * * *", input="wait")
    move(system, clock, "2031-01-01T00:30Z")
    move(system, clock, "2031-01-01T01:00Z")
    system.unschedule("job")
    system.unschedule("job")
    move(system, clock, "2031-01-01T05:30Z")
    (run,) = system.runs()
    run.send("go")
    assert result_of(run) == (at("2031-01-01T00:30Z"), "wait", None)
    assert system.schedules() == []


def test_one_account_cannot_replace_the_schedule_of_another(system):
    system.schedule("nightly", job, HOURLY, account="acme")
    for account in ("other", None):
        with pytest.raises(RunConflict, match="another account"):
            system.schedule("nightly", job, HOURLY, account=account)
    assert [schedule.account for schedule in system.schedules()] == ["acme"]


def test_a_gated_account_has_no_ticks_and_takes_no_schedule(system, clock):
    system.schedule("job", job, HOURLY, account="acme", missed="all")
    system.schedule("witness", job, "0 1 * * *")
    system.gates.take("acme", "operator")
    with pytest.raises(AccountLocked):
        system.schedule("another", job, HOURLY, account="acme")
    move(system, clock, "2031-01-01T01:00Z")
    system.gates.release("acme", "operator")
    move(system, clock, "2031-01-01T02:00Z")
    assert [run.id for run in system.runs(account="acme")] == ["job@2031-01-01T02:00:00Z"]


def test_long_ids_that_differ_only_at_the_end_keep_apart(system, clock):
    for id in ("é" * 63 + "a", "é" * 63 + "b"):
        system.schedule(id, job, HOURLY)
    move(system, clock, "2031-01-01T01:00Z")
    assert len({system.run(run.id) for run in system.runs()}) == 2


def test_a_schedule_made_with_no_owner_alive_waits_for_one(open_system, directory, clock):
    open_system(job).close()
    with connect(directory) as client:
        client.schedule("job", "job", HOURLY)
        clock.set("2031-01-01T02:30Z")
        assert ticks(client) == []
    system = open_system()
    catch_up(system, clock)
    (run,) = system.runs()
    reaches(run, "blocked")
    system.register(job)
    assert result_of(run)[0] == at("2031-01-01T02:00Z")


def test_a_bad_schedule_gets_a_clear_error_and_leaves_the_old_one(system):
    system.schedule("job", job, " 0\t9  * * Mon\r\n")
    before = system.schedules()
    for cron in (
        "",
        "* * * *",
        "60 * * * *",
        "*/0 * * * *",
        "0 0 30 2 *",
        "@reboot",
        "0 0 */31 2 1#5",
    ):
        with pytest.raises(ValueError, match="is not a cron line"):
            system.schedule("job", job, cron)
    for tz in ("Mars/Olympus", "Europe", "+02:00", "zone.tab"):
        with pytest.raises(ValueError, match="no time zone"):
            system.schedule("job", job, HOURLY, tz=tz)
    with pytest.raises(ValueError, match="missed must be one of skip, once, all"):
        system.schedule("job", job, HOURLY, missed="never")
    with pytest.raises(ValueError, match="overlap must be one of skip, allow"):
        system.schedule("job", job, HOURLY, overlap="queue")
    with pytest.raises(TypeError, match="cron must be of type str"):
        system.schedule("job", job, 60)
    with pytest.raises(InvalidWorkflow, match="'unknown'"):
        system.schedule("job", "unknown", HOURLY)
    assert system.schedules() == before


def test_a_schedule_whose_next_date_is_years_away_is_accepted(system, clock):
    system.schedule("leap", job, "0 0 29 2 *")
    system.schedule("last friday", job, "0 18 * * 5L")
    assert [s.next_at for s in system.schedules()] == [
        at("2031-01-31T18:00Z"),
        at("2032-02-29T00:00Z"),
    ]


def test_each_tick_starts_one_run_through_a_kill_and_a_takeover(hosts, directory, signals):
    source = """
        import os, sys, time
        from perdure import ActorSystem, Workflow
        from tests.support import Signals

        signals, wf = Signals(sys.argv[2]), Workflow("job")

        @wf.step(executor="threads")
        def step(ctx):
            signals.set("ran in", os.getpid())
            return ctx.scheduled_at.timestamp()

        system = ActorSystem(sys.argv[1], [wf])
        system.schedule("job", wf, "* * * * * *", missed="all", overlap="allow")
        signals.set("open")
        time.sleep(600)
    """
    owner = hosts.start(source, directory, signals.folder)
    signals.wait("open")
    heir = hosts.start(source, directory, signals.folder)
    signals.wait("open", 2)
    assert signals.wait("ran in")[0] == str(owner.pid)
    kill(owner)
    with connect(directory) as client:
        eventually(lambda: len(list(client.runs())) > 1)
        eventually(lambda: str(heir.pid) in signals.values("ran in"))
        seconds = sorted(result_of(run) for run in list(client.runs()))
    assert seconds == [seconds[0] + n for n in range(len(seconds))]
