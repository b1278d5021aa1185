"""What a start does about the undecided runs with its workflow, account and serial key."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import perdure
from perdure import RunCancelled, RunConflict, RunNotFound, activity
from tests.end_to_end.core.tools import HOUR, Quick, echo, result, settled, single
from tests.end_to_end.finding.tools import WORKFLOWS, found


def test_a_join_gives_the_newest_undecided_run_and_changes_nothing_of_it(client):
    first = client.start("asks", "first", serial_key="k", busy="join")
    assert client.start("asks", "other", serial_key="k", busy="join", tags={"a": "b"}) == first
    second = client.start("asks", serial_key="k")
    joined = client.start("asks", id="unused", serial_key="k", busy="join")
    assert (joined, joined.id, joined.info().tags) == (second, second.id, {})
    with pytest.raises(RunNotFound):
        client.run("unused")
    first.cancel(), second.cancel()
    assert client.start("asks", serial_key="k", busy="join") not in (first, second)


@pytest.mark.parametrize("busy", ["join", "replace"])
def test_runs_of_another_workflow_account_or_key_do_not_count(client, busy):
    others = [
        client.start("echoes", serial_key="k", delay=HOUR),
        client.start("asks", serial_key="k", account="acme", delay=HOUR),
        client.start("asks", serial_key="k2", delay=HOUR),
        client.start("asks", delay=HOUR),
    ]
    assert client.start("asks", serial_key="k", busy=busy) not in others
    assert client.count(status="queued") == 5


def test_a_run_that_only_has_its_clean_up_left_is_not_joined(system, signals):
    wf = Quick(on_finish=lambda ctx: signals.set("cleaning") or signals.wait("go"))
    wf.step(echo)
    first = system.start(wf, serial_key="k")
    signals.wait("cleaning")
    second = system.start(wf, serial_key="k", busy="join")
    assert second != first and second.status == "queued"
    signals.set("go")
    result(second)


def test_a_join_that_comes_again_finds_its_run_even_after_that_has_ended(open_system):
    def join(system, account=None):
        return system.start("asks", id="j", serial_key="k", busy="join", account=account)

    system = open_system(*WORKFLOWS)
    system.start("asks", id="first", serial_key="k")
    system.start("asks", id="theirs", serial_key="k", account="acme")
    join(system).send("answer")
    settled(system.run("first"))
    system.close()
    system = open_system(*WORKFLOWS)
    assert (join(system, "acme").id, join(system).id, system.count()) == ("theirs", "first", 2)
    system.run("first").delete()
    assert join(system).id == "j"


@pytest.mark.parametrize("busy", ["join", "replace"])
def test_an_existing_id_wins(client, busy):
    old = client.start("asks", 1, id="old", serial_key="k", delay=HOUR)
    new = client.start("asks", 2, id="new", serial_key="k", delay=HOUR)
    assert client.start("asks", 1, id="old", serial_key="k", busy=busy) == old
    with pytest.raises(RunConflict):
        client.start("asks", 3, id="old", serial_key="k", busy=busy)
    assert (old.status, new.status) == ("queued", "queued")


def test_racing_joins_from_several_clients_start_one_run(open_system, directory):
    system = open_system(*WORKFLOWS)
    with perdure.connect(directory) as other, ThreadPoolExecutor(4) as pool:
        ids = pool.map(
            lambda c: c.start("asks", serial_key="k", busy="join").id, [system, other] * 8
        )
        assert list(set(ids)) == found(system)


def test_replace_cancels_the_runs_that_have_not_begun_paused_or_not(client):
    begun, queued, paused = (client.start("asks", serial_key="k") for _ in range(3))
    settled(begun)
    begun.pause(), paused.pause()
    new = client.start("asks", id="new", serial_key="k", busy="replace")
    statuses = [run.status for run in (begun, queued, paused, new)]
    assert statuses == ["paused", "cancelled", "cancelled", "queued"]
    with pytest.raises(RunCancelled, match="run 'new' replaced it"):
        result(queued)
    begun.cancel()
    new.send("answer", 1)
    assert result(new) == 1


def test_no_replaced_run_gets_the_turn_of_the_one_ahead_of_it(client):
    old = [client.start("echoes", serial_key="k", delay=delay) for delay in (HOUR, 0, 0)]
    assert result(client.start("echoes", "new", serial_key="k", busy="replace")) == "new"
    assert [(run.status, run.info().started_at) for run in old] == [("cancelled", None)] * 3


def test_replace_with_a_delay_is_a_debounce(simulated):
    saved = []
    save = activity(name="save")(lambda text: saved.append(text))
    for text, pause in (("h", 5), ("he", 9), ("hey", 11), ("hey!", 11)):
        simulated.start(save.bind(text), serial_key="doc", busy="replace", delay=10)
        simulated.advance(pause)
    assert saved == ["hey", "hey!"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"busy": "join"}, "needs a serial_key"),
        ({"busy": "replace"}, "needs a serial_key"),
        ({"busy": "skip", "serial_key": "k"}, "one of queue, join, replace"),
        ({"busy": "replace", "serial_key": "k", "tags": {"a": ""}}, "must not be empty"),
    ],
)
def test_a_bad_start_changes_nothing(simulated, options, message):
    run = simulated.start(wf := single(echo), serial_key="k", delay=HOUR)
    with pytest.raises(ValueError, match=message):
        simulated.start(wf, **options)
    assert (list(simulated.runs()), run.status) == ([run], "queued")
