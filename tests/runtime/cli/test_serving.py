"""The commands that stay up, in real processes."""

import re
import sys
import textwrap

import httpx
import pytest

import perdure
from tests.stores import exists

SHOP = """
    import logging

    from perdure import ActorSystem, Workflow
    from tests.support import Signals

    jobs = Workflow("jobs")
    several = [jobs]
    number = 3

    @jobs.step
    def work(ctx):
        logging.getLogger("shop").warning("two\\nlines\\x07")
        Signals("signals").set("began")
        Signals("signals").wait("go")
        return ctx.input * 2

    def open_given(directory):
        return ActorSystem(directory, [jobs], workers=1)

    def open_own():
        return ActorSystem("own", [jobs])

    def forgetful(directory):
        pass

    def broken(directory):
        raise KeyError("DATABASE_URL")
"""


@pytest.fixture(autouse=True)
def shop(tmp_path, monkeypatch):
    (tmp_path / "shop.py").write_text(textwrap.dedent(SHOP))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield
    sys.modules.pop("shop", None)


def test_sigterm_lets_a_running_step_finish(cli, launch, signals):
    server = launch("serve", "shop:jobs")
    assert server.stdout.readline() == "serving shop:jobs\n"
    assert cli("start", "jobs", "21", "--id", "a") == (0, "a\n", "")
    signals.wait("began")
    assert server.stderr.readline().endswith("WARNING shop: two\\nlines\\x07\n")
    server.terminate()
    assert "stopping" in server.stderr.readline()
    signals.set("go")
    assert (server.wait(), server.stderr.read()) == (0, "")
    assert cli("show", "a", "--json").data["result"]["data"] == 42


def test_a_step_that_outlasts_the_grace_runs_under_the_next_host(cli, launch, signals, directory):
    server = launch("serve", "shop:several", "--grace", 0)
    server.stdout.readline()
    cli("start", "jobs", "21", "--id", "a")
    signals.wait("began")
    server.terminate()
    assert server.wait() == 0
    signals.set("go")
    server = launch("serve", "shop:open_given")
    with perdure.connect(directory) as client:
        assert client.run("a").result(timeout=30) == 42
        assert client.run("a").info().steps["work"].attempt == 1
    server.stdout.readline()
    server.terminate()
    assert server.wait() == 0


def test_a_function_may_choose_its_own_directory(cli, hosts, tmp_path, monkeypatch):
    monkeypatch.delenv("PERDURE_DIR")
    server = hosts.launch(sys.executable, "-m", "perdure", "serve", "shop:open_own")
    server.stdout.readline()
    assert cli("stats", "--dir", tmp_path / "own").line("host") == "host running"
    server.terminate()
    assert server.wait() == 0


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ("shop", "not MODULE:ATTRIBUTE"),
        ("./shop.py:jobs", "not MODULE:ATTRIBUTE"),
        ("shop.py:jobs", "not MODULE:ATTRIBUTE"),
        ("shop:work", "is a step; serve its workflow, shop:jobs"),
        ("shopp:jobs", "No module named 'shopp'"),
        ("shop:job", "no attribute 'job'; its workflows are jobs"),
        ("shop:number", "must be a Workflow"),
        ("shop:forgetful", "returned NoneType"),
        ("shop:broken", "shop.py, line 28)"),
        ("shop:open_own", "no parameter to take --dir"),
    ],
)
def test_a_bad_target_is_named_and_creates_no_store(cli, directory, target, words):
    assert cli("serve", target, "--dir", directory).is_error(2, words)
    assert not exists(directory)


def test_ui_serves_the_store_to_whoever_has_the_token(host, launch, monkeypatch):
    host.start("echo", id="shown-here").wait()
    monkeypatch.setenv("PERDURE_UI_TOKEN", "a-token-from-the-environment")
    server = launch("ui", "--port", 0)
    url = re.search(r"http://127\.0\.0\.1:\S+", server.stdout.readline())[0]
    assert "a-token-from-the-environment" in url
    with httpx.Client(trust_env=False, follow_redirects=True) as browser:
        assert browser.get(url.partition("?")[0]).status_code in (401, 403)
        assert "shown-here" in browser.get(url).text
