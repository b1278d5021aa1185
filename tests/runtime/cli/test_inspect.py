"""What is stuck, and why?"""

import sys

from perdure import Queue, Retry, Workflow
from tests.runtime.cli.flows import echo, failing, orders, writer
from tests.support import eventually


def ids(ended):
    return [row["id"] for row in ended.rows]


def why(cli):
    return {row["id"]: row["why"] for row in cli("ls", "--json").rows}


def test_ls_says_what_each_run_waits_for(cli, host, hand_over):
    host.start(echo, id="done").wait()
    host.start(failing, "no stock", id="broken").wait()
    host.start(orders, id="first", serial_key="k", account="acme").wait()
    host.start(orders, id="second", serial_key="k", account="acme")
    host.start(echo, id="later", delay=3600)
    (held := host.start(orders, id="held")).wait()
    held.pause()
    hand_over()
    reasons = why(cli)
    assert reasons.pop("later").startswith("delayed until 2")
    assert "RuntimeError: no stock" in reasons.pop("broken")
    assert reasons == {
        "held": "until it is resumed; ship: waits for input 'address'",
        "second": "behind an earlier run with the same serial key",
        "first": "ship: waits for input 'address'",
        "done": None,
    }
    line = cli("ls").line("first")
    assert line.startswith("first orders acme waiting 2") and line.endswith("input 'address'")


def test_ls_tells_of_backoff_sleep_children_and_progress(cli, host, signals):
    def work(ctx):
        if ctx.input == "backoff":
            raise OSError("gateway down")
        if ctx.input == "sleep":
            ctx.sleep(3600)
        if ctx.input == "parent":
            ctx.call(orders)
        ctx.progress(3, 10, "files")
        signals.wait("go")

    jobs = Workflow("jobs")
    jobs.step(work, retry=Retry(delay=50), executor="threads")
    for kind in ("backoff", "sleep", "parent", "busy"):
        host.start(jobs, kind, id=kind)
    eventually(lambda: why(cli)["backoff"].endswith("after OSError: gateway down"))
    eventually(lambda: why(cli)["busy"].startswith("work: running, 3 of 10 files, first started"))
    eventually(lambda: why(cli)["sleep"].startswith("work: sleeps until 2"))
    eventually(lambda: why(cli)["parent"].startswith("work: waits for run '"))
    shown = cli("show", "backoff").out
    assert "attempt 2 is due at" in shown and 'raise OSError("gateway down")' in shown
    signals.set("go")


def test_ls_tells_of_a_full_queue_and_a_step_that_outlives_its_run(cli, host, signals):
    def work(ctx):
        signals.set("began")
        signals.wait("go")

    jobs = Workflow("jobs")
    jobs.step(work, executor="threads", queue=Queue("one", concurrency=1))
    first = host.start(jobs, id="first")
    signals.wait("began")
    host.start(jobs, id="second")
    first.cancel("too slow")
    assert why(cli) == {
        "first": "too slow; not yet closed",
        "second": "a step is ready, and waits for a worker or its queue",
    }
    signals.set("go")


def test_a_run_that_lacks_a_host_or_its_code_says_so(cli, host, open_system):
    host.close()
    started = cli("start", "echo", "--id", "a")
    assert started.out == "a\n" and "no host is running" in started.err
    assert why(cli) == {"a": "no host is running"}
    reason = open_system().run("a").wait().reason
    assert "echo" in reason and why(cli) == {"a": reason}
    assert cli("show", "a").line("Why") == f"Why {reason}"
    assert cli("resume", "a").out == f"a is blocked: {reason}\n"


def test_ls_filters_and_limits(cli, host, hand_over):
    host.start(echo, id="a", account="acme").wait()
    host.start(orders, id="b").wait()
    host.start(failing, id="c", account="acme").wait()
    host.start(echo, id="d").wait()
    hand_over()
    assert ids(cli("ls", "--json")) == ["d", "c", "b", "a"]
    assert ids(cli("ls", "--json", "--status", "failed", "--status", "completed")) == [*"dca"]
    assert ids(cli("ls", "--json", "--unfinished")) == ["b"]
    assert ids(cli("ls", "--json", "--workflow", "echo", "--account", "acme")) == ["a"]
    cut, whole = cli("ls", "--json", "--limit", 3), cli("ls", "--json", "--limit", 4)
    assert ids(cut) == [*"dcb"] and "--limit 0" in cut.err and not whole.err


def test_ls_lists_past_the_first_page(cli, host):
    runs = host.start_many(echo, range(300))
    assert ids(cli("ls", "--json", "--limit", 0)) == [run.id for run in reversed(runs)]


def test_show_gives_values_steps_and_history(cli, host, hand_over):
    run = host.start(orders, {"total": 42}, id="o")
    run.send("address", "1 Main St")
    run.wait()
    hand_over()
    text = cli("show", "o", "--history")
    assert text.line("Input") == "Input {'total': 42}"
    assert text.line("Result") == "Result Parcel(address='1 Main St')"
    assert text.line("charge").endswith("{'paid': {'total': 42}}")
    assert "input_sent" in text.out and "input_sent" not in cli("show", "o").out
    data = cli("show", "o", "--history", "--json").data
    assert data["input"] == {"preview": "{'total': 42}", "data": {"total": 42}}
    assert data["result"] == {"preview": "Parcel(address='1 Main St')"}
    assert data["results"]["charge"]["data"] == {"paid": {"total": 42}}
    assert data["steps"]["ship"]["after"] == ["charge"]
    assert [e["value"]["data"] for e in data["history"] if e["kind"] == "input_sent"] == [
        "1 Main St"
    ]


def test_show_gives_the_traceback_of_each_failed_item(cli, host):
    batch = Workflow("batch")
    batch.step(lambda ctx: [1, *[0] * 7], name="list", executor="threads")
    options = {"executor": "threads", "retry": Retry(attempts=1), "on_error": "collect"}
    batch.map(lambda ctx, n: 1 / n, name="divide", over="list", **options)
    host.start(batch, id="b").wait()
    text = cli("show", "b")
    assert text.line("divide[1]") == "divide[1] failed:" and "other 2 errors" in text.out
    failures = cli("show", "b", "--json").data["failures"]
    assert [(f["item"], f["error"]["type"]) for f in failures] == [
        (item, "ZeroDivisionError") for item in range(1, 8)
    ]


def test_show_never_imports_the_module_of_a_value(cli, host, tmp_path, monkeypatch):
    (tmp_path / "secretive.py").write_text("class Secret: pass")
    monkeypatch.syspath_prepend(tmp_path)
    host.start(echo, __import__("secretive").Secret(), id="s").wait()
    del sys.modules["secretive"]
    assert cli("show", "s").line("Result") == "Result Secret()"
    assert cli("show", "s", "--json", "--history").data["input"] == {"preview": "Secret()"}
    assert "secretive" not in sys.modules


def test_kv_reads_each_account_apart(cli, host, hand_over):
    host.start(writer, {"a/1": "one\n", "a/2": b"\xff\x00", "b": "é"}).result()
    host.start(writer, {"a/1": "theirs"}, account="acme").result()
    hand_over()
    assert cli("kv", "get", "a/1").out == "one\n"
    assert cli("kv", "get", "a/1", "--account", "acme").out == "theirs"
    assert cli("kv", "--json", "get", "b").data == {"key": "b", "value": "é"}
    assert cli("kv", "ls").out == "a/1\tone\\n\na/2\t\\xff\\x00\nb\té\n"
    assert cli("kv", "ls", "a/", "--json").rows == [
        {"key": "a/1", "value": "one\n"},
        {"key": "a/2", "value_base64": "/wA="},
    ]
    assert cli("kv", "get", "c").is_error(3, "no key 'c'")


def test_stats_and_schedules(cli, host, hand_over):
    host.start(echo).wait()
    host.schedule("yearly", echo, "0 0 29 2 *", tz="Europe/Paris")
    hosted = hand_over()
    data = cli("stats", "--json").data
    assert (data["hosted"], data["runs"]["completed"]) == (hosted, 1)
    assert cli("stats").line("host") == ("host running" if hosted else "host none")
    assert cli("schedules").line("yearly").startswith("yearly echo - 0 0 29 2 * Europe/Paris 2")
    assert cli("schedules", "--json").data["cron"] == "0 0 29 2 *"


def test_watch_ends_as_the_run_does(cli, host, hand_over):
    host.start(echo, id="good").wait()
    host.start(failing, "no stock", id="bad").wait()
    host.start(orders, id="stuck").wait()
    hand_over()
    assert cli("watch", "good", "--json").data["status"] == "completed"
    assert cli("watch", "bad").is_error(1, "no stock")
    stuck = cli("watch", "stuck", "--timeout", 0.01)
    assert stuck.is_error(7, "still waiting")
    assert stuck.out.count("step ship  waiting  waits for input 'address'") == 1


def test_watch_lets_a_host_in_and_follows_the_run_to_its_end(host, open_system, launch):
    host.start(orders, id="o").wait()
    host.close()
    watcher = launch("watch", "o")
    next(line for line in watcher.stdout if "run o  waiting" in line)
    open_system(orders).run("o").send("address", "1 Main St")
    assert watcher.stdout.read().endswith("run o  completed\n")
    assert watcher.wait() == 0
