"""`perdure check`: which stored runs a version of the code would block."""

import json
import subprocess
import sys

import pytest

APP = """
import sys
from dataclasses import dataclass
from pathlib import Path
from perdure import ActorSystem, ThreadExecutor, Workflow, activity, current, workflow

def note(what):
    with Path("work").open("a") as file:
        print(what, file=file)

@dataclass
class Basket:
    total: int

@activity(undo=lambda receipt, total: note("refund"))
def charge(total):
    note("charge")

@activity
async def email(text):
    note("email")

@workflow
def order(total):
    print("a function's own output")
    charge(total)
    current().wait("go")
    current().once("memo", note, "memo")
    charge(1)

@workflow
async def letters():
    import asyncio
    await asyncio.gather(email("hello"), email("thanks"), current().aio.wait("go"))
    await email("goodbye")

graph = Workflow("graph")
graph.step(lambda ctx: ctx.wait("go"), name="first")
graph.step(lambda ctx: note("step"), name="second", after=["first"], executor="extra")

def open_system(path="state"):
    system = ActorSystem(path, [order, letters], workers=1, executors={"extra": ThreadExecutor()})
    system.register(graph)
    system.start(order, 5, id="started at every opening")
    return system
"""
HOST = """
import sys, app
with app.open_system() as system:
    system.start(app.letters, id="letters").wait()
    system.start(app.graph, app.Basket(1), id="graph").wait()
    system.start(app.order, 7, id="answered").wait()
    system.run("answered").pause()
    system.run("answered").send("go")
    system.run("started at every opening").wait()
    print("ready", flush=True)
    sys.stdin.read()
"""
ORDERS = {"started at every opening", "answered"}
CHANGES = {
    "    charge(total)\n": ("    charge(total + 1)\n", ORDERS, "other arguments"),
    "def order(total)": ("def order(total, email)", ORDERS, "arguments do not fit"),
    '(undo=lambda receipt, total: note("refund"))': (
        "",
        ORDERS,
        "no activity 'charge' with an undo",
    ),
    'email("thanks"), ': ("", {"letters"}, "replay does not match"),
    'name="second"': ('name="last"', {"graph"}, "has no step 'second'"),
    'executors={"extra"': ('executors={"other"', {"graph"}, "no executor 'extra'"),
    "class Basket": ("class Cart", {"graph"}, "Basket"),
    "    system.register(graph)\n": ("", {"graph"}, "'graph' is not registered"),
}


def check(folder, source, *options):
    (folder / "app.py").write_text(source)
    command = [sys.executable, "-B", "-m", "perdure", "check", "app:open_system", *options]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def contents(folder):
    return {file: file.read_bytes() for file in (folder / "work", *folder.glob("state/*"))}


@pytest.fixture(scope="module")
def deployed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deployed")
    (folder / "app.py").write_text(APP)
    subprocess.run([sys.executable, "-B", "-c", HOST], cwd=folder, check=True, input=b"")
    return folder


def test_the_same_code_blocks_nothing_and_the_check_does_no_work_and_writes_nothing(deployed):
    before = contents(deployed)
    done = check(deployed, APP)
    assert (done.returncode, done.stdout) == (0, "none of 4 unfinished runs would block\n")
    assert contents(deployed) == before


@pytest.mark.parametrize("old", CHANGES, ids=[reason for _, _, reason in CHANGES.values()])
def test_each_run_that_would_block_is_listed_with_its_reason(deployed, old):
    new, runs, reason = CHANGES[old]
    source = APP.replace(old, new).replace("system.start(order, 5,", "dict(")
    done = check(deployed, source, "--json", "--dir", "state")
    found = {line["id"]: line["reason"] for line in map(json.loads, done.stdout.splitlines())}
    assert done.returncode == 1 and found.keys() == runs, done.stderr
    assert all(reason in each for each in found.values())


def test_it_works_beside_a_live_host(hosts, tmp_path):
    (tmp_path / "app.py").write_text(APP)
    host = hosts.launch(sys.executable, "-B", "-c", HOST, stdin=subprocess.PIPE)
    while host.stdout.readline().strip() != "ready":
        assert host.poll() is None
    done = check(tmp_path, APP.replace('email("hello")', 'email("hi")'))
    assert done.returncode == 1 and "letters" in done.stdout
    assert "1 of 4 unfinished runs would block" in done.stderr
    assert sorted((tmp_path / "work").read_text().split()) == 2 * ["charge"] + 2 * ["email"]


def test_a_retry_that_has_not_begun_is_held_against_the_answers_that_it_will_keep(tmp_path):
    host = """if True:
        import app
        with app.open_system() as system:
            (run := system.start(app.letters, serial_key="one at a time")).wait()
            run.cancel()
            run.wait()
            system.start(app.graph, serial_key="one at a time").wait()
            assert run.retry(id="retry").status == "queued"
    """
    (tmp_path / "app.py").write_text(APP)
    subprocess.run([sys.executable, "-B", "-c", host], cwd=tmp_path, check=True)
    assert check(tmp_path, APP).returncode == 0
    done = check(tmp_path, APP.replace('email("hello")', 'email("hi")'), "--json")
    assert json.loads(done.stdout)["id"] == "retry"
