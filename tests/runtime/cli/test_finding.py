"""Finding runs by filter, and acting on all that match."""

import asyncio
import json
from datetime import timedelta

import pytest

from perdure import Workflow
from perdure._client import bulk
from perdure._client.filters import query_for
from tests.runtime.cli.flows import ONCE, echo, failing, orders
from tests.support import DEADLINE, eventually


def ids(ended):
    return [row["id"] for row in ended.rows]


@pytest.fixture
def family(host):
    """The failed run `parent`, with a failed child of each kind."""
    parent = Workflow("parent")
    parent.step(lambda ctx: ctx.spawn(failing, id="spawned"), name="spawn", **ONCE)
    parent.step(lambda ctx: ctx.call(failing), name="call", after="spawn", **ONCE)
    host.start(parent, id="parent", tags={"order": "17"}).wait(DEADLINE)
    host.run("spawned").wait(DEADLINE)


@pytest.fixture
def waiting(host):
    for run_id, shop in (("a", "north"), ("b", "south"), ("c", "north")):
        host.start(orders, id=run_id, tags={"shop": shop}).wait(DEADLINE)
    host.start(echo, id="done", tags={"shop": "north"}).wait(DEADLINE)


def test_ls_and_count_take_the_same_filters(cli, host, family, hand_over):
    host.run("parent").retry(id="again").wait(DEADLINE)
    at = host.run("again").info().created_at.isoformat()
    hand_over()
    for filters, expected in [
        (["--tag", "order=17"], ["again", "parent"]),
        (["--tag", "order=17", "--tag", "shop=x"], []),
        (["--retry-of", "parent"], ["again"]),
        (["--tag", "order=17", "--since", at], ["again"]),
        (["--tag", "order=17", "--until", at, "--since", "2h"], ["parent"]),
        (["--workflow", "parent", "--status", "failed", "--unfinished"], ["again", "parent"]),
        (["--until", "1.5d"], []),
    ]:
        assert ids(cli("ls", "--json", *filters)) == expected
        assert cli("count", "--json", *filters).data == {"count": len(expected)}
    assert cli("count", "--parent", "parent").out == "2\n"
    row = cli("ls", "--json", "--retry-of", "parent").data
    assert (row["tags"], row["parent"], row["retry_of"]) == ({"order": "17"}, None, "parent")


@pytest.mark.parametrize("command", ["ls", "count", "cancel"])
@pytest.mark.parametrize(
    ("filters", "words"),
    [
        (["--tag", "order"], "NAME=VALUE"),
        (["--tag", "order="], "must not be empty"),
        (["--tag", "a=1", "--tag", "a=2"], "one value for 'a'"),
        (["--since", "2030-01-31"], "needs a time zone, as 2030-01-31T00:00:00Z"),
        (["--until", "yesterday"], "neither a time"),
        (["--since", "99999999999d"], "neither a time"),
        (["--account", ""], "must not be empty"),
    ],
)
def test_a_bad_filter_is_refused(cli, host, command, filters, words):
    assert cli(command, *filters).is_error(2, words)


def test_start_takes_tags_and_busy(cli, host):
    key = "orders", "--serial-key", "k"
    cli("start", *key, "--id", "first", "--delay", 3600, "--tag", "sum=1=1", "--tag", "a=b")
    assert host.run("first").info().tags == {"sum": "1=1", "a": "b"}
    assert cli("start", *key, "--busy", "join", "--json").data == {"id": "first"}
    assert cli("start", *key, "--busy", "replace", "--id", "second").out == "second\n"
    assert host.run("first").status == "cancelled"
    assert cli("start", "orders", "--busy", "join").is_error(2, "serial_key")
    assert cli("start", "orders", *(f"--tag={n}=x" for n in range(17))).is_error(2, "16 tags")
    assert host.count() == 2


def test_show_has_the_tags_the_family_and_unread_input_as_text(cli, host, family):
    run = host.start(orders, id="r", tags={"note": "\x1b[2J"})
    run.send("adress")
    assert cli("show", "r").line("Tags") == r"Tags note=\x1b[2J"
    assert cli("show", "r").line("Unread") == "Unread 1 under 'adress'"
    assert cli("show", "r", "--json").data["unread"] == {"adress": 1}
    assert cli("show", "spawned").line("Parent") == "Parent parent"
    host.run("spawned").retry(id="again")
    assert cli("show", "again").line("Retry of") == "Retry of spawned"
    assert cli("show", "spawned").line("Retried as").startswith("Retried as again (")


def test_history_lists_a_page_and_says_where_the_next_begins(cli, host):
    host.start(echo, "hello", id="r").wait(DEADLINE)
    whole = cli("show", "r", "--history", "--json").data["history"]
    first = cli("history", "r", "--json", "--limit", 2)
    rest = cli("history", "r", "--json", "--after", 2, "--limit", len(whole) - 2)
    assert "--after 2" in first.err and rest.err == ""
    assert first.rows + rest.rows == whole == cli("history", "r", "--json", "--limit", 0).rows
    assert cli("history", "r").line("1 ").endswith("run_started - priority=0 'hello'")


def test_pause_resume_and_cancel_act_on_the_matches(cli, waiting, hand_over):
    hand_over()
    north = "--tag", "shop=north", "--yes"
    paused = cli("pause", *north)
    assert paused.out == "c is paused\na is paused\n"
    assert "3 runs match; skipping 1 already ended" in paused.err
    assert cli("resume", "--unfinished", "--yes", "--json").rows == [
        {"id": "a", "status": "waiting"},
        {"id": "c", "status": "waiting"},
    ]
    assert ids(cli("cancel", *north, "--json", "--reason", "closed down")) == ["c", "a"]
    assert cli("show", "a", "--json").data["reason"] == "closed down"
    assert ids(cli("ls", "--unfinished", "--json")) == ["b"]


def test_filters_ask_first_and_ids_never_do(cli, host, waiting, on_terminal):
    unasked = cli("cancel", "--unfinished")
    assert unasked.code == 2 and "3 runs match" in unasked.err and "add --yes" in unasked.err
    code, shown = on_terminal("cancel", "--tag", "shop=north", typed=b"\n")
    assert code == 4 and "3 runs match" in shown and "Cancel 2 runs? [y/N]" in shown
    assert host.count(status="cancelled") == 0
    assert on_terminal("cancel", "--tag", "shop=north", typed=b"y\n")[0] == 0
    assert cli("cancel", "b") == (0, "b is cancelled\n", "")
    assert cli("cancel", "--unfinished") == (0, "", "perdure: 0 runs match\n")


@pytest.mark.parametrize("command", ["pause", "resume", "cancel", "retry"])
def test_a_command_needs_either_ids_or_filters(cli, host, waiting, command):
    assert cli(command, "--yes").is_error(2, "give RUN, or filters")
    assert cli(command, "a", "--unfinished", "--yes").is_error(2, "not both")
    assert host.count(status="waiting") == 3


def test_cancelling_a_line_of_runs_lets_none_of_them_begin(cli, host):
    runs = [host.start(orders, serial_key="k") for _ in range(bulk.RUNS_AT_ONCE + 5)]
    assert len(cli("cancel", "--unfinished", "--yes", "--json").rows) == len(runs)
    assert [run for run in runs if run.info().started_at] == runs[:1]


def test_a_run_that_has_changed_since_it_was_counted_is_skipped(host, waiting):
    async def main():
        selection = await bulk.select(host, bulk.Cancel(), [query_for(status="waiting")])
        await host.run("a").aio.pause()
        await host.aio.start(orders, id="late")
        return {done.id: bool(done.result) async for done in bulk.apply(host, selection)}

    assert asyncio.run(main()) == {"a": False, "b": True, "c": True}
    assert [run.id for run in host.runs(status="cancelled")] == ["c", "b"]


def test_a_filtered_cancel_does_not_fail_a_parent_by_taking_its_child_first(host, monkeypatch):
    monkeypatch.setattr(bulk, "RUNS_AT_ONCE", 1)
    wf = Workflow("parent")
    wf.step(lambda ctx: ctx.call(orders), name="call", **ONCE)
    parent = host.start(wf)
    eventually(lambda: host.count(status="waiting") == 2)

    async def main():
        async for _ in bulk.apply(host, await bulk.select(host, bulk.Cancel(), [query_for()])):
            await asyncio.to_thread(eventually, lambda: parent.info().closed_at)

    asyncio.run(main())
    assert [run.status for run in host.runs()] == ["cancelled", "cancelled"]


def test_a_filtered_retry_skips_called_children_and_runs_that_have_one(cli, host, family):
    host.close()
    first = cli("retry", "--status", "failed", "--yes", "--json")
    assert [row["retry_of"] for row in first.rows] == ["parent", "spawned"]
    assert "skipping 1 called by a parent" in first.err and "no host is running" in first.err
    second = cli("retry", "--status", "failed", "--yes")
    assert (second.code, second.out) == (0, "") and "2 already retried" in second.err
    assert cli("retry", "--status", "failed", "--yes", "--id", "x").is_error(2, "--id")


@pytest.fixture
def charges(signals):
    """Its runs fail until the signal `mended`, and set `charged` after that."""

    def charge(ctx):
        assert signals.count("mended")
        signals.set("charged", ctx.input)

    workflow = Workflow("charges")
    workflow.step(charge, **ONCE)
    return workflow


def test_filtered_retries_at_the_same_time_charge_nobody_twice(host, charges, signals, launch):
    for run in host.start_many(charges, range(200)):
        run.wait(DEADLINE)
    signals.set("mended")
    command = "retry", "--workflow", "charges", "--from-step", "charge", "--yes", "--json"

    async def main():
        """Each selects every run before any acts."""
        everything = [query_for(workflow="charges")]
        selections = [await bulk.select(host, bulk.Retry(), everything) for _ in range(2)]
        process = launch(*command)

        async def apply(selection):
            return [done.id async for done in bulk.apply(host, selection) if done.result]

        ours = await asyncio.gather(*map(apply, selections))
        theirs = [json.loads(line)["retry_of"] for line in process.communicate()[0].splitlines()]
        assert process.returncode == 0
        return [*ours[0], *ours[1], *theirs]

    retried = asyncio.run(main())
    assert len(retried) == len(set(retried)) == 200
    eventually(lambda: host.count(status="completed") == 200)
    assert launch(*command).communicate()[0] == ""
    assert sorted(map(int, signals.values("charged"))) == list(range(200))


def test_a_run_whose_retry_has_expired_is_not_retried_again(cli, open_system, charges, signals):
    host = open_system(charges, retention={"completed": 0, "failed": timedelta(days=30)})
    host.start(charges, "once").wait(DEADLINE)
    signals.set("mended")
    assert cli("retry", "--status", "failed", "--yes", "--json").data
    eventually(lambda: host.count() == 1)
    assert cli("retry", "--status", "failed", "--yes", "--json").rows == []
    assert signals.values("charged") == ["once"]


@pytest.mark.parametrize("by_hand", [[0, 0], [0, 1, 0], [0, 0, 1]])
def test_a_filtered_retry_skips_a_retry_that_a_later_one_has_superseded(
    cli, open_system, charges, signals, by_hand
):
    host = open_system(charges, retention={"completed": 0})
    runs = [host.start(charges, "once")]
    for position in by_hand[:-1]:
        runs[-1].wait(DEADLINE)
        runs.append(runs[position].retry())
    runs[-1].wait(DEADLINE)
    signals.set("mended")
    runs[by_hand[-1]].retry()
    eventually(lambda: host.count() == len(runs))  # it has completed, and expired
    assert cli("retry", "--status", "failed", "--yes", "--json").rows == []
    assert signals.values("charged") == ["once"]


def test_a_refusal_of_one_match_does_not_stop_the_others(cli, host, family):
    ended = cli("retry", "--status", "failed", "--from-step", "fail", "--yes")
    assert ended.code == 2 and "parent: workflow 'parent' has no step 'fail'" in ended.err
    assert ended.out.startswith("spawned is retried as ")


def test_a_filtered_retry_skips_a_run_that_a_newer_one_replaced(cli, host):
    for _ in range(2):
        host.start(orders, serial_key="k", busy="replace", delay=3600)
    cli("retry", "--status", "cancelled", "--yes")
    assert (host.count(), host.count(status="cancelled")) == (2, 1)
