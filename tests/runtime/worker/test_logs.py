"""A step's log records reach the host's handlers."""

import gc
import importlib
import logging
import sys
import threading

import pytest

from perdure import Workflow
from tests.runtime.worker.support import ONCE, TWICE, error_of, only, result, results, segfault
from tests.support import DEADLINE

logger = logging.getLogger("shop")


class Collector(logging.Handler):
    def __init__(self):
        super().__init__()
        self.records = []

    def emit(self, record):
        self.records.append(record)

    @property
    def messages(self):
        return [record.getMessage() for record in self.records]


@pytest.fixture
def log():
    collector = Collector()
    logger.addHandler(collector)
    logger.setLevel(logging.INFO)
    yield collector
    logger.handlers.clear()
    logger.setLevel(logging.NOTSET)


def test_a_record_is_tagged_with_run_step_and_attempt(system, log):
    def charge(ctx):
        logger.info("charging %d%%", 100)
        assert ctx.attempt == 2

    system.start(only(charge, retry=TWICE), id="order-1").result(timeout=DEADLINE)
    tags = [(r.getMessage(), r.run_id, r.step, r.attempt, r.funcName) for r in log.records]
    assert tags == [("charging 100%", "order-1", "charge", n, "charge") for n in (1, 2)]


def test_async_steps_on_one_loop_each_have_their_own_tags(system, log):
    async def chat(ctx):
        import asyncio

        for _ in range(3):
            logger.info(ctx.run_id)
            await asyncio.sleep(0.001)
        await asyncio.to_thread(logger.info, ctx.run_id)

    results(system.start_many(only(chat), range(10)))
    assert len(log.records) == 40
    assert all(record.run_id == record.getMessage() for record in log.records)


def test_the_hosts_levels_apply_and_may_change(open_system, log):
    def speak(ctx):
        logger.debug("debug")
        logger.getChild("db").info("info")
        logger.error("error")
        return logger.getEffectiveLevel()

    system = open_system(workers=1)
    assert result(system, speak) == logging.INFO
    assert log.messages == ["info", "error"]
    logger.setLevel(logging.DEBUG)
    assert any(result(system, speak) == logging.DEBUG for _ in range(1000))
    assert log.messages[-3:] == ["debug", "info", "error"]


def test_an_exception_arrives_with_its_traceback(system, log):
    def divide(ctx):
        try:
            return 1 / 0
        except ZeroDivisionError:
            logger.exception("no luck")

    result(system, divide)
    text = logging.Formatter().format(log.records[0])
    assert text.startswith("no luck\nTraceback")
    assert "in divide" in text
    assert text.endswith("ZeroDivisionError: division by zero")


def test_any_argument_or_extra_can_be_logged(system, log):
    class Celsius(float):
        pass

    def odd(ctx):
        extra = {"lock": threading.Lock(), "huge": 2**80, "warm": Celsius(21.5), 7: "seven"}
        logger.info("%s and \udcff", threading.Lock(), extra=extra | {"paid": True})

    result(system, odd, retry=ONCE)
    [record] = log.records
    assert "lock" in record.getMessage()
    assert (record.warm, record.huge) == (21.5, str(2**80))
    assert record.paid is True


def test_the_last_words_before_a_crash_arrive_in_order(system, log):
    def doomed(ctx):
        for number in range(200):
            logger.info("%d", number)
        segfault()

    error_of(system.start(only(doomed, retry=ONCE)))
    assert log.messages == [str(number) for number in range(200)]


def test_a_handler_may_call_the_system_or_fail(system, log):
    class Meddler(logging.Handler):
        def emit(self, record):
            system.run(record.run_id).send("note", record.getMessage())
            sys.exit()

    def talk(ctx):
        logger.info("hello")
        return ctx.wait("note")

    logger.addHandler(Meddler())
    assert result(system, talk) == "hello"


def test_a_finaliser_may_log_on_whichever_thread_collects_it(system, log):
    def litter(ctx):
        def complain(phase, _):
            if threading.current_thread() is not threading.main_thread():
                gc.callbacks.remove(complain)
                logger.warning("never closed")

        gc.callbacks.append(complain)
        gc.set_threshold(1)
        while complain in gc.callbacks:
            logger.info("working")
        logger.info("done")

    result(system, litter)
    assert {"never closed", "done"} <= set(log.messages)


SETS_UP_LOGGING = """
import logging, pathlib

logger = logging.getLogger("configured")
logger.addHandler(logging.FileHandler(pathlib.Path(__file__).with_suffix(".log")))
logger.setLevel(logging.ERROR)
logger.propagate = {propagate}

def speak(ctx):
    logger.info("once")
"""


@pytest.mark.parametrize("propagate", [True, False])
def test_a_module_that_sets_up_logging_on_import_logs_once(
    system, tmp_path, monkeypatch, propagate
):
    (tmp_path / "configured.py").write_text(SETS_UP_LOGGING.format(propagate=propagate))
    monkeypatch.syspath_prepend(tmp_path)
    module, collector = importlib.import_module("configured"), Collector()
    module.logger.addHandler(collector)
    module.logger.setLevel(logging.INFO)
    try:
        system.start(Workflow.sequence("speak", [module.speak])).result(timeout=DEADLINE)
    finally:
        del sys.modules["configured"]
        while module.logger.handlers:
            module.logger.handlers.pop().close()
    assert collector.messages == ["once"]
    assert (tmp_path / "configured.log").read_text() == "once\n"


def test_what_a_step_prints_is_not_lost_when_its_worker_is_killed(hosts):
    source = """
        import os
        from perdure import ActorSystem, Retry, Workflow

        def shout(ctx):
            print("heard")
            os._exit(1)

        with ActorSystem("state") as system:
            system.start(Workflow.sequence("shout", [shout], retry=Retry(crashes=1))).wait()
    """
    assert hosts.run(source) == "heard\n"
