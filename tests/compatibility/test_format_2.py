"""A committed store of format 2 opens, and its runs finish: those of format 1, and functions."""

import re

import pytest

from perdure._cli.main import main
from tests.compatibility.test_stored_format import *  # noqa: F403
from tests.end_to_end.core.tools import result, settled
from tests.fixtures import format_1, format_2
from tests.support import eventually

DATE = format_1.WRITTEN_AT.date()


@pytest.fixture
def store(directory):
    return format_2.unpack(directory)


@pytest.fixture
def system(store):
    with format_2.open_today(store) as system:
        yield system


def test_the_store_holds_no_path_of_the_machine_that_wrote_it(tmp_path):
    content = b"".join(file.read_bytes() for file in format_2.unpack(tmp_path).iterdir())
    assert set(re.findall(rb'File "(.*?)"', content)) == {b"steps.py"}


def test_a_schedule_makes_up_for_its_missed_tick(system):
    [tick] = eventually(lambda: [run for run in system.runs() if "@" in run.id])
    assert tick.id.startswith("yearly@") and result(tick) == ("new", "new", "tick")


def test_the_store_is_sound(store):
    assert main(["--dir", str(store), "verify"]) == 0


def test_tags_unread_input_joins_and_a_paused_schedule_are_kept(stored):
    assert [run.id for run in stored.runs(tags={"shop": "north"})] == ["order to cancel", "order"]
    assert list(stored.run("order").info().unread) == ["other"]
    stored.run("order").cancel()
    again = stored.start(
        format_2.functions("new")["order"].bind(42, note="gift"),
        id="joiner",
        serial_key="order",
        busy="join",
    )
    assert again.id == "order"
    assert {each.id: each.paused for each in stored.schedules()}["resting"]


def test_a_function_goes_on_with_its_time_its_patch_its_answers_and_its_caught_error(system):
    system.run("order").send("go", "went")
    assert result(system.run("order")) == (DATE, True, "old", "old", "gift", "went", "new")


def test_an_undo_that_was_owed_is_given_the_old_result_and_arguments(system):
    system.run("order to cancel").cancel()
    settled(system.run("order to cancel"))
    assert system.kv.get("refunded order") == b"new old 42"


def test_branches_and_a_child_go_on(system):
    [child] = system.runs(parent="trip")
    system.run("trip").send("right", 1)
    child.send("go", "went")
    assert result(system.run("trip")) == [
        (DATE, True, "old", "old", None, "went", "new"),
        ("right", 1),
    ]


def test_an_activity_that_was_cut_short_keeps_its_key_and_a_blocked_one_is_resumed(system):
    key = next(system.run("stuck").stream()).value
    assert result(system.run("stuck")) == ("old", key)
    eventually(lambda: system.run("booking").status == "blocked")
    system.run("booking").resume()
    assert result(system.run("booking")) == ("old", "new")


def test_spawns_that_were_half_built_are_each_built_once(system):
    ids = result(system.run("spawner"))
    assert [result(system.run(each)) for each in ids] == list(range(format_2.SPAWNS))
    assert system.count(workflow="spawned") == format_2.SPAWNS


def test_children_that_were_half_cancelled_are_all_cancelled(system):
    eventually(lambda: system.count(parent="family", status="cancelled") == format_2.CHILDREN)
    assert system.run("family").status == "cancelled"
