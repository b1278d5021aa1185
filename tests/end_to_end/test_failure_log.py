"""Nothing fails in silence, and no log handler can hold up the engine."""

import logging
import os
import threading

import pytest

from perdure import Fail, PurgeFailed, Retry, RetryAfter, Workflow
from perdure.testing import SimulatedSystem, crash_actor
from tests.end_to_end.core.tools import (
    Quick,
    ask,
    echo,
    fail,
    on_each_executor,
    result,
    settled,
    single,
)
from tests.support import DEADLINE, eventually


def logged(caplog):
    return [(r.levelname, r.run_id, r.step) for r in caplog.records if hasattr(r, "run_id")]


@on_each_executor
def test_each_failed_attempt_and_the_failed_run_are_logged(system, caplog, executor):
    workflow = single(fail, retry=Retry(attempts=2, delay=0), executor=executor)
    settled(system.start(workflow, id="order-17"))
    system.close()
    assert logged(caplog) == [(level, "order-17", "only") for level in ("WARNING", *["ERROR"] * 2)]
    assert [record.attempt for record in caplog.records[:2]] == [1, 2]
    for record in caplog.records:
        text = logging.Formatter().format(record)
        assert all(part in text for part in ("'order-17'", "'only'", "in fail\n", "it broke"))


def test_a_lost_worker_is_logged(system, caplog):
    workflow = single(lambda ctx: os._exit(3), retry=Retry(crashes=2), executor="processes")
    settled(system.start(workflow, id="r"))
    system.close()
    assert "was lost, and runs again" in caplog.messages[0]
    assert all("exited with status 3" in message for message in caplog.messages)


def test_items_undos_and_deadlines_are_logged(caplog):
    saga, late = Quick("saga"), Quick("late", timeout=5)
    saga.step(lambda ctx: [1, 0], name="sizes", undo=fail)
    saga.map(lambda ctx, size: 1 / size, name="divide", over="sizes", retry=Retry(attempts=1))
    late.step(ask)
    with SimulatedSystem([saga, late]) as system:
        system.start(saga, id="s").wait()
        system.start(late, id="l")
        system.advance(10)
    assert "item 1 of step 'divide' of run 's'" in caplog.messages[0]
    assert logged(caplog)[-2:] == [("ERROR", "s", "undo:sizes"), ("ERROR", "l", None)]


def test_what_is_no_failure_is_not_logged(system, caplog, signals):
    def patient(ctx):
        signals.set("tried")
        if signals.count("tried") == 1:
            raise RetryAfter(0)

    result(system.start(single(patient)))
    system.start(single(ask, "asks")).cancel()
    system.close()
    assert caplog.messages == []


def test_a_failure_is_not_logged_again_when_its_run_is_rebuilt(system, caplog):
    settled(system.start(single(lambda ctx: Fail("declined")), id="r"))
    crash_actor(system, "run/r")
    system.close()
    assert logged(caplog) == [("ERROR", "r", "only")] * 2


def test_a_blocked_run_is_logged_with_its_id_and_step(system, caplog):
    settled(system.start(single(echo, executor="none"), id="order-17"))
    system.close()
    assert logged(caplog) == [("WARNING", "order-17", "only")]
    assert "run 'order-17', at step 'only'" in caplog.text


def test_a_run_that_is_blocked_by_a_missing_class_is_logged_with_the_traceback(
    system, caplog, monkeypatch
):
    gone = type("Gone", (), {"__module__": __name__})
    with monkeypatch.context() as patch:
        patch.setitem(globals(), "Gone", gone)
        run = system.start(single(lambda ctx: (ask(ctx), ctx.input)), gone())
    run.send("answer")
    eventually(lambda: run.status == "blocked")
    system.close()
    assert "Traceback" in caplog.text and "AttributeError" in caplog.text


def test_a_reason_that_blocks_a_run_much_later_is_logged_again(caplog):
    parent = single(lambda ctx: ctx.call(Workflow.sequence("absent", [echo])), "parent")
    with SimulatedSystem([parent]) as system:
        for rest in (1, 3600, 1):
            system.start(parent)
            system.advance(rest)
    assert len(caplog.messages) == 2


def test_a_failed_purge_is_logged(open_system, caplog):
    system = open_system(purge_runner=fail)
    with pytest.raises(PurgeFailed):
        system.purge("acme").result(DEADLINE)
    system.close()
    assert "purge job 1" in caplog.text and "in fail\n" in caplog.text


@pytest.fixture
def handle():
    """Has a function handle every record of Perdure's, and of a logger `shop`."""
    handler = logging.Handler()
    logging.root.addHandler(handler)
    yield lambda emit: setattr(handler, "emit", emit)
    logging.root.removeHandler(handler)


def complain(ctx):
    logging.getLogger("shop").error("out of stock")
    raise RuntimeError("it broke")


def test_a_handler_may_start_a_run_for_a_record_of_a_step_or_of_the_engine(system, handle):
    alert = single(echo, "alert")
    results = []
    handle(lambda record: results.append(result(system.start(alert, record.name))))
    settled(system.start(single(complain, executor="processes")))
    eventually(lambda: len(results) == 3)
    assert results == ["shop", "perdure", "perdure"]


def test_a_handler_that_hangs_holds_up_no_run_and_what_is_dropped_is_counted(
    system, handle, caplog, monkeypatch
):
    monkeypatch.setattr("perdure._host.log_writer.MOST_WAITING", 5)
    free = threading.Event()
    handle(lambda record: free.wait(DEADLINE))
    try:
        runs = system.start_many(single(fail), range(10))
        assert {settled(run).status for run in runs} == {"failed"}
    finally:
        free.set()
    system.close()
    [notice] = [record for record in caplog.records if "were dropped" in record.msg]
    assert len(logged(caplog)) + notice.args[0] == 20
