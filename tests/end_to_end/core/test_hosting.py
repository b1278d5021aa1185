"""Opening a system, its options, and closing it."""

import contextlib
import os
import signal
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from perdure import ActorSystem, ProcessExecutor, SystemClosed, ThreadExecutor
from tests.end_to_end.core.tools import (
    AT_ONCE,
    ask,
    echo,
    fail,
    failure,
    hold,
    let_others_run,
    on_each_executor,
    result,
    settled,
    single,
)
from tests.stores import exists
from tests.support import DEADLINE, is_alive


def pid(ctx):
    return os.getpid()


def test_a_new_directory_is_made_with_its_parents_and_is_private(open_system, tmp_path):
    path = tmp_path / "deep" / "dossier d'état"
    with open_system(path=str(path)) as system:
        result(system.start(single(echo)))
    assert stat.S_IMODE(path.stat().st_mode) == 0o700
    assert not [file for file in path.iterdir() if file.stat().st_mode & 0o077]


def test_workers_start_on_demand_are_reused_and_end_with_the_system(open_system):
    wf = single(pid, executor="processes")
    with open_system(wf, workers=1) as system:
        assert system.stats().workers == []
        [worker] = {result(run) for run in system.start_many(wf, range(20))}
        assert worker != os.getpid()
    assert not is_alive(worker)


def test_workers_is_the_most_processes_and_a_plain_step_has_one_to_itself(open_system, signals):
    system = open_system(workers=2)
    wf = single(lambda ctx: hold(ctx, signals) or os.getpid(), executor="processes")
    runs = system.start_many(wf, range(5))
    signals.wait("began", 2)
    let_others_run(system)
    steps = [worker.steps for worker in system.stats().workers if worker.executor == "processes"]
    assert (steps, signals.count("began")) == ([1, 1], 2)
    signals.set("go")
    assert len({result(run) for run in runs}) == 2


def test_worker_init_runs_once_in_each_worker_before_user_code_is_imported(hosts, tmp_path):
    (tmp_path / "app.py").write_text(
        "import os\nSEEN = os.environ.get('READY')\ndef step(ctx): return SEEN, os.environ['READY']"
    )
    output = hosts.run("""
        import os, app
        from perdure import ActorSystem, Workflow

        def init():
            os.environ["READY"] = os.environ.get("READY", "") + "once"

        wf = Workflow.sequence("flow", [app.step])
        with ActorSystem("state", worker_init=init, workers=1) as system:
            print(*{system.start(wf).result() for _ in range(3)}, os.environ.get("READY"))
    """)
    assert output == "('once', 'once') None\n"


@on_each_executor
def test_around_step_wraps_each_execution_and_sees_its_error(open_system, signals, executor):
    @contextlib.contextmanager
    def around(ctx):
        signals.set("log", f"enter {ctx.attempt}")
        try:
            yield
        except RuntimeError as error:
            signals.set("log", f"swallowed: {error}")
        else:
            signals.set("log", "left")

    wf = single(lambda ctx: ctx.attempt == 2 or fail(ctx), retry=AT_ONCE, executor=executor)
    assert result(open_system(around_step=around).start(wf)) is True
    assert signals.values("log") == ["enter 1", "swallowed: it broke", "enter 2", "left"]


def test_an_error_on_leaving_around_step_fails_the_step_and_drops_its_effects(open_system):
    @contextlib.contextmanager
    def transaction(ctx):
        yield
        raise OSError("the commit failed")

    system = open_system(around_step=transaction)
    run = system.start(single(lambda ctx: ctx.effects.put("k", "v")))
    assert (failure(run).error.message, system.kv.get("k")) == ("the commit failed", None)


def test_named_executors_have_room_of_their_own(open_system, signals):
    system = open_system(executors={"narrow": ThreadExecutor(1), "apart": ProcessExecutor(1)})
    system.start_many(single(lambda ctx: hold(ctx, signals), executor="narrow"), range(3))
    signals.wait("began")
    assert result(system.start(single(pid, "other", executor="apart"))) != os.getpid()
    assert signals.count("began") == 1


def test_a_step_on_an_unknown_executor_is_blocked_until_a_host_has_it(open_system):
    wf = single(echo, executor="gpu")
    with open_system() as system:
        info = settled(system.start(wf, 1, id="r"))
        assert (info.status, "'gpu'" in info.reason) == ("blocked", True)
    assert result(open_system(wf, executors={"gpu": ThreadExecutor()}).run("r")) == 1


@pytest.mark.parametrize(
    ("error", "option", "value"),
    [
        (TypeError, "workflows", single(echo)),
        (TypeError, "workflows", [echo]),
        (ValueError, "workflows", [single(echo), single(ask)]),
        (ValueError, "workers", 0),
        (TypeError, "workers", "4"),
        (TypeError, "worker_init", "app:init"),
        (TypeError, "around_step", 1),
        (TypeError, "executors", {"gpu": ThreadExecutor}),
        (TypeError, "executors", [ThreadExecutor()]),
        (ValueError, "flush_threshold", 0),
        (ValueError, "flush_interval", -1),
        (TypeError, "retention", "7d"),
        (TypeError, "purge_runner", 1),
        (TypeError, "gate_release", 1),
        (ValueError, "purge_timeout", 0),
    ],
)
def test_a_bad_option_is_named_and_creates_nothing(open_system, directory, error, option, value):
    with pytest.raises(error, match=option.removesuffix("s")):
        ActorSystem(directory, **{option: value}).close()
    assert not exists(directory)


def test_every_call_on_a_closed_system_says_so(system):
    run = system.start(single(ask))
    system.close()
    system.close()
    for call in [
        lambda: system.start(single(echo)),
        lambda: system.run(run.id),
        lambda: list(system.runs()),
        lambda: system.kv.get("k"),
        lambda: system.fences.issue("w", "a"),
        lambda: system.purge("acme"),
        lambda: run.status,
        system.flush,
        system.stats,
        system.compact,
        run.result,
        run.cancel,
    ]:
        with pytest.raises(SystemClosed):
            call()


def test_close_wakes_those_who_wait(system):
    run = system.start(single(ask))
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(result, run)
        settled(run)
        system.close()
        assert isinstance(waiting.exception(DEADLINE), SystemClosed)


@pytest.mark.parametrize("ending", ["ctrl-c", "exit"])
def test_ctrl_c_and_exit_close_the_system_at_no_cost(
    hosts, directory, signals, open_system, ending
):
    source = """
        import os, signal, sys, time
        from perdure import ActorSystem, Retry, Workflow
        from tests.support import Signals

        signal.signal(signal.SIGINT, signal.default_int_handler)
        signals, wf = Signals(sys.argv[2]), Workflow("flow")

        @wf.step(retry=Retry(attempts=1, crashes=1))
        def only(ctx):
            signals.set("pid", os.getpid())
            time.sleep(600)

        system = ActorSystem(sys.argv[1])
        run = system.start(wf, id="r")
        signals.wait("pid")
        system.flush()
        if sys.argv[3] == "ctrl-c":
            with system:
                signals.set("waiting")
                run.result()
    """
    host = hosts.start(source, directory, signals.folder, ending)
    if ending == "ctrl-c":
        signals.wait("waiting")
        host.send_signal(signal.SIGINT)
    assert host.wait(DEADLINE) == (0 if ending == "exit" else -signal.SIGINT)
    assert not is_alive(int(signals.values("pid")[0]))
    assert result(open_system(single(lambda ctx: "again")).run("r")) == "again"


def test_stats_count_runs_and_steps(system):
    runs = [system.start(single(fn, fn.__name__, retry=AT_ONCE)) for fn in (echo, fail, ask)]
    for run in runs:
        settled(run)
    stats = system.stats()
    counted = {status: count for status, count in stats.runs.items() if count}
    assert counted == {"completed": 1, "failed": 1, "waiting": 1}
    assert (stats.steps_completed, stats.steps_failed, stats.steps_retried) == (1, 1, 2)
    assert (stats.steps_running, stats.steps_ready) == (0, 0)
