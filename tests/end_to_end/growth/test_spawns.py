"""A step's many spawns commit as one, and are built a slice at a time."""

import pytest

from perdure import Retry, RunFailed, Workflow, activity, current, workflow
from perdure.testing import SimulatedSystem, context
from tests.stores import files_holding
from tests.support import DEADLINE, eventually

MANY = 350
BULKY = 6000  # bytes, so that one slice is enough to be sent ahead
child = Workflow.sequence("child", [lambda ctx: ctx.input + 1])
other = Workflow.sequence("other", [lambda ctx: None])
echo = Workflow.sequence("echo", [lambda ctx: ctx.input.rstrip()])


def spawn_all(ctx):
    return [ctx.spawn(child, n, id=f"child-{n}" if n % 2 else None) for n in range(ctx.input)]


parent = Workflow.sequence("parent", [spawn_all])


@pytest.fixture
def system(open_system):
    return open_system(child)


def test_no_turn_builds_more_than_a_few_slices(system, turns):
    wide = Workflow.sequence("wide", [lambda ctx: [ctx.spawn(child, n) for n in range(700)]])
    for run in system.start_many(wide, range(2)):
        run.result(timeout=DEADLINE)

    assert system.count(workflow="child") == 1400
    assert turns.most("created") <= 400


def test_a_parent_is_not_loaded_again_for_each_slice(turns, monkeypatch):
    monkeypatch.setattr("perdure._step.spawns.SLICE", 1)
    with SimulatedSystem([child]) as system:
        system.start(parent, 200).result()
    assert turns.total("folded") <= 10 * 200


def spawn_large(ctx):
    for n in range(MANY):
        ctx.spawn(echo, f"<{ctx.attempt}:{n}>".ljust(BULKY))
    if ctx.attempt < ctx.input:
        raise OSError("try again")


def test_bulky_spawns_are_stored_ahead_in_parts(open_system, turns):
    system = open_system(echo)
    system.start(Workflow.sequence("bulky", [spawn_large]), 1).result(timeout=DEADLINE)

    inputs = [run.result(timeout=DEADLINE) for run in system.runs(workflow="echo")]
    assert inputs == [f"<1:{n}>" for n in reversed(range(MANY))]
    assert turns.most("blobs") <= 2 * 25  # a run's input is one too


def test_what_a_failed_attempt_stored_ahead_is_deleted(open_system, directory):
    bulky = Workflow("bulky")
    bulky.step(spawn_large, retry=Retry(attempts=2, delay=0))
    with open_system(echo) as system:
        system.start(bulky, 2).result(timeout=DEADLINE)
        assert system.count(workflow="echo") == MANY
        system.compact()

    assert files_holding(directory, "<2:100>") and not files_holding(directory, "<1:100>")


def test_a_context_for_tests_keeps_bulky_spawns():
    spawn_large(ctx := context(1))
    assert len(ctx.spawned) == MANY


@pytest.mark.parametrize("step", [None, "spawn_all"])
def test_a_result_comes_once_every_child_exists(system, step):
    ids = system.start(parent, MANY, id="parent").result(step, timeout=DEADLINE)

    assert [run.id for run in system.runs(parent="parent")] == ids[::-1]
    assert [system.run(id).result(timeout=DEADLINE) for id in ids] == list(range(1, MANY + 1))
    assert not [each for each in system.run("parent").history() if "spawn" in each.kind]


def test_the_next_step_begins_once_every_child_exists(system):
    def spawn(ctx):
        for n in range(MANY):
            ctx.spawn("child", n, serial_key="k", tags={"n": str(n)}, delay=3600)

    ordered = Workflow.sequence("ordered", [spawn, lambda ctx: ctx.spawn(child, 0, id="last")])
    system.start(ordered, account="acme").result(timeout=DEADLINE)

    last, before, *_ = system.runs(workflow="child", account="acme")
    assert (last.id, before.status, before.info().tags) == ("last", "queued", {"n": str(MANY - 1)})


def test_an_activity_spawns_as_many(system):
    @activity
    def fan_out():
        return len([current().spawn(child, n, id=f"child-{n}") for n in range(MANY)])

    @workflow
    def caller():
        return fan_out() + 1

    assert system.start(caller).result(timeout=DEADLINE) == MANY + 1
    assert system.count(workflow="child") == MANY


@pytest.mark.parametrize("taken", [1, 201, MANY - 1])
def test_an_id_of_another_workflow_fails_the_step_and_nothing_is_spawned(system, taken):
    system.start(other, id=f"child-{taken}")
    with pytest.raises(RunFailed, match=f"RunConflict: the id 'child-{taken}' is taken"):
        system.start(parent, MANY).result(timeout=DEADLINE)

    assert system.count(workflow="child") == 0


def test_an_unknown_workflow_in_a_later_slice_fails_the_step(system):
    def spawn(ctx):
        for n in range(MANY):
            ctx.spawn("unknown" if n == 250 else child, n)

    with pytest.raises(RunFailed, match="no workflow named 'unknown'"):
        system.start(Workflow.sequence("mixed", [spawn])).result(timeout=DEADLINE)
    assert system.count(workflow="child") == 0


def test_a_spawn_beyond_the_limit_fails_the_step(monkeypatch):
    monkeypatch.setattr("perdure._step.spawns.MAX_SPAWNS", 5)
    with SimulatedSystem([child]) as system:
        assert len(system.start(parent, 5).result()) == 5
        with pytest.raises(RunFailed, match="StepMisuse: one execution can spawn 5 runs"):
            system.start(parent, 6).result()


@pytest.fixture
def half_built(open_system, monkeypatch):
    """A system that is stuck after a step's first slice. One that is opened later is not."""
    monkeypatch.setattr("perdure.actors.run.spawning.build_slice", lambda *_: None)
    system = open_system(child)
    system.start(parent, MANY, id="parent", account="acme")
    eventually(lambda: system.count(workflow="child"))
    assert (system.count(workflow="child"), system.run("parent").status) == (25, "running")
    return system


def test_building_goes_on_after_a_cancel_and_a_restart(half_built, open_system, monkeypatch):
    assert half_built.run("parent").cancel()
    half_built.close()
    monkeypatch.undo()

    system = open_system(parent, child)
    system.run("parent").wait(timeout=DEADLINE)
    assert system.count(workflow="child") == MANY


def test_an_id_that_is_taken_before_its_slice_is_built_is_logged(half_built, monkeypatch, caplog):
    half_built.start(other, id=f"child-{MANY - 1}")
    monkeypatch.undo()
    half_built.run("parent").result(timeout=DEADLINE)

    assert half_built.count(workflow="child") == MANY - 1
    eventually(lambda: "a spawn of run 'parent' is dropped" in caplog.text)


def test_a_purge_erases_the_spawns_that_were_not_built(half_built, directory):
    last = f"child-{MANY - 1}"
    assert files_holding(directory, last)
    half_built.purge("acme", compact=True).result(DEADLINE)
    half_built.close()

    assert not files_holding(directory, last)
