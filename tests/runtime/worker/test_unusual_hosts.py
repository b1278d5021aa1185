"""Hosts that gevent has patched, that reap orphans, that treat signals or streams their own way."""

import socket
import sys
import textwrap
import urllib.request

import pytest

from tests.runtime.executors.support import COMMAND_EXAMPLE
from tests.support import DEADLINE

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

PRELUDE = """
import asyncio, logging, os, signal, subprocess, sys, time
import psutil
from perdure import ActorSystem, Retry, Workflow, connect
from tests.support import DEADLINE, eventually
from tests.runtime.worker.support import ONCE, error_of, only, own_pid, result
"""


def script(body, before=""):
    return before + PRELUDE + COMMAND_EXAMPLE + textwrap.dedent(body)


PATCH = "from gevent import monkey; monkey.patch_all()\n"


@pytest.mark.parametrize("before", [PATCH, "from perdure import ActorSystem\n" + PATCH])
def test_a_host_that_gevent_has_patched_runs_every_kind_of_step(hosts, before):
    body = """
        import gevent

        def plain(ctx):
            logging.getLogger("shop").warning("heard")
            return ctx.once("n", lambda: 2 * ctx.input)

        async def awaited(ctx):
            await asyncio.sleep(0.01)
            return 2 * ctx.input

        def crash(ctx):
            os._exit(3)

        forks = []
        os.register_at_fork(before=lambda: forks.append(1))
        with ActorSystem("state", executors={"far": executor}) as system:
            jobs = [
                gevent.spawn(result, system, step, 21, executor=name)
                for step, name in [(plain, "processes"), (awaited, "threads")]
            ]
            assert [job.get() for job in jobs] == [42, 42]
            assert result(system, plain, 21, executor="threads") == 42
            assert result(system, awaited, 21) == 42
            assert "status 3" in error_of(system.start(only(crash, retry=ONCE))).message
            assert not forks
            assert result(system, plain, 21, executor="far") == 42
            system.start(only(own_pid, executor="unknown"))  # the engine logs that
            with connect("state") as client:
                assert client.start("awaited", 4).result(timeout=DEADLINE) == 8
            heir = ActorSystem("state")
        with heir:
            print(result(heir, plain, 1))
        assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])
    """
    assert hosts.run(script(body, before)) == "2\n"


@pytest.mark.parametrize("options", [[], ["--preload"]], ids=["plain", "preload"])
def test_gunicorns_gevent_worker_runs_steps(hosts, tmp_path, options):
    (tmp_path / "web.py").write_text(
        textwrap.dedent("""
            from perdure import ActorSystem, Workflow

            double = Workflow("double")
            double.step(lambda ctx: 2 * ctx.input, name="double")
            system = ActorSystem("state", [double])

            def app(environ, start_response):
                start_response("200 OK", [])
                return [b"%d" % system.start(double, 21).result(timeout=30)]
        """)
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "gunicorn", "-k", "gevent", *options, "web:app"]
        server = hosts.launch(
            *command, "-b", f"fd://{listener.fileno()}", pass_fds=[listener.fileno()]
        )
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(f"http://127.0.0.1:{listener.getsockname()[1]}", None, DEADLINE) as r:
                assert r.read() == b"42"
        finally:
            server.terminate()
    assert server.wait(DEADLINE) == 0


@linux_only
def test_a_host_that_inherits_orphans_reaps_its_workers_and_not_its_own(hosts):
    body = """
        import ctypes
        assert ctypes.CDLL(None).prctl(36, 1, 0, 0, 0) == 0  # PR_SET_CHILD_SUBREAPER, as PID 1 is

        def leave_an_orphan(ctx):
            return int(subprocess.check_output("true & echo $!", shell=True))

        def die_with_a_family(ctx):
            family = subprocess.Popen("sleep 600 & echo; wait", shell=True, stdout=subprocess.PIPE)
            family.stdout.readline()
            if ctx.input:
                os._exit(1)

        def children():
            return [child.pid for child in psutil.Process().children()]

        own = subprocess.Popen(["sh", "-c", "exit 7"])
        with ActorSystem("state", workers=1) as system:
            orphan = result(system, leave_an_orphan)
            eventually(lambda: not psutil.pid_exists(orphan))
            error_of(system.start(only(die_with_a_family, retry=ONCE), True))
            assert children() == [own.pid]
            result(system, die_with_a_family)
        assert children() == [own.pid]
        print(own.wait())
    """
    assert hosts.run(script(body)) == "7\n"


def test_a_host_that_ignores_sigchld_or_blocks_signals_passes_neither_on(hosts):
    body = """
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

        def look(ctx):
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
            return subprocess.call("exit 4", shell=True), mask

        def crash(ctx):
            os._exit(3)

        with ActorSystem("state") as system:
            assert "SIGCHLD" in error_of(system.start(only(crash, retry=ONCE))).message
            print(*result(system, look))
    """
    assert hosts.run(script(body)) == "4 set()\n"


@pytest.mark.parametrize("where", ["processes", "far"])
def test_a_host_that_does_not_ignore_sigpipe_survives_a_workers_death(hosts, where):
    body = """
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        where, ballast = sys.argv[1], bytes(2**21)  # more than a socket holds

        def peer(ctx):
            return os.getppid() if where == "far" else os.getpid()

        def weigh(ctx):
            return len(ballast)

        executors = {"far": CommandExecutor(sys.executable, workers=1)}
        with ActorSystem("state", workers=1, executors=executors) as system:
            os.kill(pid := result(system, peer, executor=where), signal.SIGSTOP)
            run = system.start(only(weigh, executor=where))
            eventually(lambda: system.stats().steps_running)
            os.kill(pid, signal.SIGKILL)
            print(run.result(timeout=DEADLINE))
        assert signal.getsignal(signal.SIGPIPE) == signal.SIG_DFL
    """
    assert hosts.run(script(body), where) == f"{2**21}\n"


@pytest.mark.parametrize("when", ["at the start", "later"])
def test_nothing_of_ours_takes_the_place_of_a_closed_standard_stream(hosts, signals, when):
    body = """
        from tests.support import Signals

        def streams(ctx=None):
            return [os.path.samestat(os.fstat(n), os.stat(os.devnull)) for n in range(3)]

        with ActorSystem("state", executors={"far": executor}) as system:
            if sys.argv[2] == "later":
                os.closerange(0, 3)
            found = result(system, streams) + result(system, streams, executor="far") + streams()
            Signals(sys.argv[1]).set("found", all(found))
    """
    closing = "<&- >&- 2>&-" if when == "at the start" else ""
    command = ["sh", "-c", f'exec "$@" {closing}', "sh", sys.executable, "-c", script(body)]
    assert hosts.launch(*command, signals.folder, when).wait(DEADLINE) == 0
    assert signals.values("found") == ["True"]
