"""One caller's fault stays with that caller."""

import asyncio
from enum import StrEnum

import pytest

from perdure import ActorCrashed
from perdure.actors.protocol import commands
from perdure.storage.schema.records import ScheduleRecord
from tests.end_to_end.core.tools import ask, echo, hold, let_others_run, result, settled, single
from tests.support import DEADLINE


class Text(str):
    pass


@pytest.fixture
def bystander(system, signals):
    """A step that is in flight throughout the test, and must run once."""
    run = system.start(single(lambda ctx: hold(ctx, signals) or "done", "holds"))
    signals.wait("began")
    yield
    signals.set("go")
    assert (result(run), signals.count("began")) == ("done", 1)
    let_others_run(system)


def test_a_record_that_cannot_be_encoded_fails_only_the_call_that_brought_it(system, bystander):
    system.register(single(echo))
    schedule = ScheduleRecord("id", "flow", "0 0 * * *", "UTC", b"n", None, "\ud800", "skip")
    with pytest.raises(UnicodeError):
        system._port.perform(commands.PutSchedule(schedule))
    assert system.schedules() == []


def test_an_event_that_cannot_be_encoded_fails_only_the_call_that_brought_it(system, bystander):
    run = system.start(single(ask))
    with pytest.raises(ActorCrashed, match="changed nothing"):
        system._port.perform(commands.Cancel(run._ref, "\ud800", False, b"id"))
    run.send("answer", 1)
    assert result(run) == 1


@pytest.mark.parametrize("kind", [Text, lambda text: StrEnum("Choice", {"ONE": text}).ONE])
def test_a_subclass_of_str_is_stored_as_its_text(system, bystander, kind):
    options = {"tz": kind("UTC"), "missed": kind("all"), "overlap": kind("allow")}
    system.schedule(kind("yearly"), single(echo), kind("0 0 1 1 *"), **options)
    [schedule] = system.schedules()
    assert (schedule.cron, schedule.tz, schedule.missed) == ("0 0 1 1 *", "UTC", "all")


@pytest.mark.parametrize("call", ["start", "info", "result", "timeout"])
def test_a_loop_that_raises_when_it_is_answered_harms_no_other_caller(system, bystander, call):
    run, refused = system.start(single(ask)), asyncio.Event()
    settled(run)
    calls_by_name = {
        "start": lambda: system.aio.start("flow"),
        "info": run.aio.info,
        "result": run.aio.result,
        "timeout": lambda: run.aio.result(timeout=0.01),
    }

    async def wait_in_vain():
        loop = asyncio.get_running_loop()
        sound = loop.call_soon_threadsafe

        def refuse(*arguments):
            sound(refused.set)
            raise OSError("this loop is broken")

        loop.call_soon_threadsafe = refuse
        waiter = asyncio.ensure_future(calls_by_name[call]())
        await asyncio.sleep(0)
        if call == "result":
            run.cancel()
        await asyncio.wait_for(refused.wait(), DEADLINE)
        waiter.cancel()

    asyncio.run(wait_in_vain())
