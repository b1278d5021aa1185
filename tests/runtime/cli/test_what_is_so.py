"""The command line says what is so, where the log alone would mislead."""

import os

from perdure import Retry, Workflow
from tests.runtime.cli.test_functions import start_and_back_off
from tests.runtime.ui.support import DIES_IN_A_MAP
from tests.support import eventually

ONCE = {"retry": Retry(attempts=1), "executor": "threads"}
DIES_IN_A_STEP = """
    import os, sys, time
    from perdure import ActorSystem, Workflow

    built = Workflow("slow")
    built.step(lambda ctx: time.sleep(600), name="work", executor="threads")
    system = ActorSystem(sys.argv[1], [built])
    run = system.start(built, id="r")
    while run.info().steps["work"].status != "running":
        system.flush()
    os._exit(0)
"""


def test_a_step_whose_host_died_is_not_shown_as_running(hosts, directory, cli):
    hosts.run(DIES_IN_A_STEP, directory)
    line = cli("show", "r").line("work ")
    assert line.startswith("work interrupted") and "its host stopped" in line
    assert cli("ls", "--json").data["why"].startswith("no host is running; work: its host stopped")
    assert cli("show", "r", "--json").data["steps"]["work"]["status"] == "running"


def test_the_items_of_a_map_whose_host_died_are_counted_as_interrupted(hosts, directory, cli):
    hosts.run(DIES_IN_A_MAP, directory)
    line = cli("show", "r").line("each ")
    assert line.startswith("each interrupted") and "1 completed, 2 interrupted, 1 pending" in line
    assert "each  interrupted" in cli("watch", "r", "--timeout", "0").out


def test_a_caller_waits_for_its_activity_and_does_not_sleep(system, cli):
    start_and_back_off(system)
    assert cli("ls", "--json").data["why"].startswith("order: waits for its activity charge#2;")


def test_failed_items_and_undos_are_not_passed_off_as_successes(system, cli):
    built = Workflow("batch")
    built.step(lambda ctx: [0, 1], name="items", **ONCE)
    options = {"over": "items", "on_error": "collect", "undo": lambda *_: 1 / 0, **ONCE}
    built.map(lambda ctx, item: 1 / item, name="each", **options)
    built.step(lambda ctx: 1 / ctx.input, name="last", after="each", **ONCE)
    system.start(built, 1, id="completes").wait()
    assert cli("show", "completes").line("Why").endswith("1 item of each failed")
    assert cli("show", "completes").line("each ").endswith("items 1 failed, 1 completed")
    system.start(built, 0, id="fails").wait()
    assert cli("show", "fails").line("undo:each ").startswith("undo:each failed")
    assert "undo failed; items 1 failed" in cli("show", "fails").line("each ")
    assert cli("ls").line("completes ").endswith("1 item of each failed")


def test_the_last_loss_is_counted(open_system, cli):
    system, built = open_system(workers=1), Workflow("dies")
    built.step(lambda ctx: os._exit(1), name="work", retry=Retry(crashes=2))
    system.start(built).wait()
    stats = cli("stats", "--json").data
    assert (stats["steps_lost"], stats["losses"]) == (1, 2)
    assert "perdure_losses_total 2\n" in system.stats().prometheus()


def test_steps_that_wait_in_a_batch_are_not_counted_as_executing(open_system, cli, signals):
    system, built = open_system(workers=1), Workflow("batched")
    built.step(lambda ctx: list(range(600)), name="items")
    built.map(lambda ctx, item: item == 400 and signals.wait("end"), name="each", over="items")
    run = system.start(built)
    while run.info().steps["each"].items != {"completed": 400, "running": 1, "pending": 199}:
        assert cli("stats", "--json").data["steps_executing"] <= 1
    eventually(lambda: "perdure_steps_executing 1\n" in system.stats().prometheus())
    signals.set("end")


def test_a_repeat_or_a_likely_mistake_is_pointed_out(system, cli):
    run = start_and_back_off(system)
    assert "the value null" in cli("send", run.id, "note", "--id", "once").out
    assert cli("send", run.id, "note", "2", "--id", "once").out.startswith("nothing was sent")
    run.cancel()
    run.wait()
    first = cli("retry", run.id).out.strip()
    assert f"retried before, most recently as {first}" in cli("retry", run.id).err

    assert "holds no runs" in cli("gates", "take", "acne").err
    system.schedule("yearly", "order", "0 3 1 1 *", account="acme")
    assert cli("gates", "take", "acme", "--note", "unpaid").err == ""
    assert "replaced the note 'unpaid'" in cli("gates", "take", "acme").err
    assert "yearly (acme)" in cli("schedules").err
    assert cli("purge", "acme", "--yes", "--compact", "--json").data["compacted"] is True
