"""The examples, run as scripts, and killed between a step's work and the commit of its outcome."""

import json
import runpy
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

import perdure
from perdure.testing import SimulatedSystem
from tests.end_to_end.durable.support import kill, result_of
from tests.support import DEADLINE, ROOT, eventually

EXAMPLES = ROOT / "examples"

# Runs an example unchanged, but for an `around_step` that signals each execution whose work is
# done, and never returns from the first one that is called `hang_at`.
HOST = """
    import contextlib, functools, runpy, sys, threading
    import perdure
    from tests.support import Signals

    _, folder, hang_at, *sys.argv = sys.argv
    signals = Signals(folder)

    @contextlib.contextmanager
    def watch(ctx):
        yield
        name = f"{'undo-' if ctx.outcome else ''}{ctx.step}-{ctx.round}"
        signals.set(name)
        if name == hang_at:
            with contextlib.suppress(FileExistsError):
                (signals.folder / f"first-{name}").mkdir()
                threading.Event().wait()

    perdure.ActorSystem = functools.partial(perdure.ActorSystem, workers=2, around_step=watch)
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


class Example:
    def __init__(self, hosts, signals, name, *arguments):
        self._hosts, self._signals = hosts, signals
        self._command = EXAMPLES / f"{name}.py", *arguments

    def hang_at(self, name):
        process = self._hosts.start(HOST, self._signals.folder, name, *self._command)
        self._signals.wait(name)
        return process

    def finish(self, *options):
        process = self._hosts.start(HOST, self._signals.folder, "", *self._command, *options)
        output, _ = process.communicate(timeout=DEADLINE)
        return process.returncode, output.splitlines()


def test_the_saga_charges_once_and_refunds_once_though_it_is_killed_after_each(
    hosts, signals, tmp_path
):
    saga = Example(hosts, signals, "order_saga")
    kill(saga.hang_at("charge-0"))
    kill(saga.hang_at("undo-charge-0"))
    assert saga.finish() == (
        0,
        [
            "order-1: shipped to Norway; paid 4200 cents in all",
            "order-2: no courier goes to Atlantis; paid 0 cents in all",
            "lamps reserved: 1",
        ],
    )
    assert (signals.count("charge-0"), signals.count("undo-charge-0")) == (3, 2)
    with closing(sqlite3.connect(tmp_path / "example-state/bank.db")) as bank:
        payments = bank.execute("SELECT reference, cents FROM payments ORDER BY rowid").fetchall()
    assert payments == [("order-1", 4200), ("order-2", 4200), ("order-2", -4200)]


def test_the_agent_asks_for_no_reply_and_no_approval_twice_though_it_is_killed(hosts, signals):
    agent = Example(hosts, signals, "agent_loop")
    kill(agent.hang_at("turn-2"))
    assert agent.finish() == (
        0,
        [
            "Let me look. [free_tables: tonight]",
            "I will take 19:00. [book: 19:00]",
            "  human: Too early, make it 20:30",
            "I will take 20:30. [book: 20:30]",
            "  human: go ahead",
            "Your table is booked for 20:30.",
            "result: Your table is booked for 20:30.",
        ],
    )
    assert [signals.count(f"turn-{round}") for round in range(4)] == [1, 1, 2, 1]


@pytest.fixture
def build_agent():
    return runpy.run_path(EXAMPLES / "agent_loop.py")["build_agent"]


def test_a_human_cuts_in_before_a_tool_that_needs_no_approval(build_agent):
    def model(messages):
        if len(messages) == 1:
            run.send("human", "stop")
            yield {"tool": "erase", "argument": "all"}
        yield f"heard {messages[-1]}"

    erased = []
    agent = build_agent(model, {"erase": lambda what, key: erased.append(what)})
    with SimulatedSystem([agent]) as system:
        run = system.start(agent, "tidy up", delay=1)
        assert result_of(run) == "heard ('human', 'stop')"
    assert not erased


def test_an_agent_that_never_answers_keeps_to_its_rate_and_is_stopped(build_agent):
    agent = build_agent(lambda messages: [{"tool": "nope", "argument": ""}], {}, per_minute=5)
    with SimulatedSystem([agent]) as system:
        run = system.start(agent, "go")
        assert "no answer in 20 rounds" in run.wait().reason
        starts = [event.at for event in run.history() if event.kind == "step_started"]
    minutes = [round((start - starts[0]).total_seconds() / 60) for start in starts]
    assert minutes == [round // 5 for round in range(21)]


def test_the_nightly_job_reads_again_only_the_file_in_hand_at_a_kill_and_the_one_that_failed(
    hosts, signals, tmp_path
):
    folder = tmp_path / "sales"
    folder.mkdir()
    sale = json.dumps([{"product": "thé", "cents": 10}], ensure_ascii=False)
    for number, encoding in enumerate(["utf-8", "utf-8-sig", "utf-16"] * 3):
        (folder / f"{number}.json").write_text(sale, encoding)
    (folder / "bad.json").write_text('[{"product": "thé"}]', "utf-8")
    nightly = Example(hosts, signals, "nightly_files", folder)

    host = nightly.hang_at("read_file-0")
    with perdure.connect(folder / ".perdure") as client:
        [run] = client.runs()
        all_but_one = {"completed": 8, "failed": 1}.items()
        eventually(lambda: all_but_one <= run.info().steps["read_file"].items.items())
    kill(host)

    code, (totals, complaint) = nightly.finish()
    assert (code, totals) == (1, "9 of 10 files: {'thé': 90}")
    assert complaint.startswith("'bad.json': Object missing required field `cents`")
    assert signals.count("read_file-0") == 9 + 1

    (folder / "bad.json").write_text(sale, "utf-8")
    assert nightly.finish("--retry") == (0, ["10 of 10 files: {'thé': 100}"])
    assert (signals.count("find_files-0"), signals.count("read_file-0")) == (1, 9 + 1 + 1)


def test_the_nightly_job_serves_its_schedule_until_it_is_interrupted(hosts, tmp_path):
    script = EXAMPLES / "nightly_files.py"
    server = hosts.launch(sys.executable, script, "--serve", stderr=subprocess.STDOUT)
    assert server.stdout.readline().startswith("next run: ")
    with perdure.connect(tmp_path / "example-state/sales/.perdure") as client:
        assert [(each.cron, each.tz) for each in client.schedules()] == [
            ("30 2 * * *", "Europe/Paris")
        ]
    server.send_signal(signal.SIGINT)
    assert (server.communicate(timeout=DEADLINE)[0], server.returncode) == ("", 0)
