"""Journals that 28c3fd9 left half-way in items and rounds finish, and who raises their format."""

import pytest

import perdure
from perdure._cli.main import main
from tests.compatibility import half_way_store as stored
from tests.support import DEADLINE


@pytest.fixture
def directory(directory):
    return stored.unpack(directory)


def format_of(directory):
    return int((directory / "format").read_text())


@pytest.mark.parametrize("run_id", stored.RUN_IDS)
def test_a_journal_goes_on_under_its_old_keys(open_system, directory, run_id):
    stop = run_id.partition(", ")[2]
    with perdure.connect(directory) as client:
        for child in list(client.runs(workflow="child", status="waiting")):
            child.send("go", "went")
        run = client.run(run_id)
        if stop == "timed wait":
            run.send("early", "early")
        run.send("right", "right")
        run.send("left", "second left")
    system = open_system(*stored.workflows("new"))
    first, seen = system.run(run_id).result(timeout=DEADLINE)

    assert first == "first"
    assert seen["memo"] == ("old", seen["key"], seen["spawned"])
    assert seen["inputs"] == ["early", "first left", "right", "second left"]
    assert seen["children"] == {
        "call": [("new", "went"), ("new", None)],
        "named call": [("old", None), ("new", "went")],
        "gathered waits": [("old", None), ("old", None)],
    }.get(stop, [("new", None), ("new", None)])
    spawned = [system.run(id).result(timeout=DEADLINE) for id in set(seen["spawned"])]
    assert spawned == [("new", None)] * 2


def test_connect_and_the_command_line_leave_the_format_and_a_system_raises_it(
    open_system, directory
):
    with perdure.connect(directory) as client:
        client.start("round", "call", id="by connect").send("early")
        client.run("item, call").cancel()
        client.compact()
    assert format_of(directory) == 1
    for command in (
        ["ls"],
        ["send", "round, timed wait", "early", "1"],
        ["cancel", "round, sleep"],
        ["start", "item", '"call"', "--id", "by command"],
    ):
        assert main(["--dir", str(directory), *command]) == 0
        assert format_of(directory) == 1, command

    system = open_system(*stored.workflows("new"))
    assert system.run("by command").wait(DEADLINE).status == "waiting"
    assert format_of(directory) == 2
