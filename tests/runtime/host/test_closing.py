import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

from perdure import SystemClosed, Workflow
from tests.runtime.host import flows
from tests.support import eventually, is_alive

HANGING_HOST = """
import os, signal, sys, threading, time, traceback
from perdure import ActorSystem, Workflow
from tests.support import Signals, eventually

signals, hang = Signals(sys.argv[2]), Workflow("hang")

@hang.step
def forever(ctx):
    signals.set("began", os.getpid())
    time.sleep(600)

system = ActorSystem(sys.argv[1])
run = system.start(hang, id="r")
signals.wait("began")

def interrupt(function, handler):
    "Send a signal to the main thread, once that is waiting inside `function`."
    main = threading.get_ident()

    def is_waiting():
        frame = sys._current_frames()[main]
        return frame.f_code.co_name == "wait" and function in str(traceback.extract_stack(frame))

    def send():
        eventually(is_waiting)
        signal.pthread_kill(main, signal.SIGINT)

    signal.signal(signal.SIGINT, handler)
    threading.Thread(target=send).start()
"""


def is_refused(system):
    try:
        system.stats()
    except SystemClosed:
        return True
    return False


def test_closing_a_follower_ends_its_waits_and_leaves_the_owner(system, open_system):
    follower = open_system()
    run = follower.start(flows.ask)
    with ThreadPoolExecutor() as pool:
        wait = pool.submit(run.result)
        run.wait()
        follower.close()
        follower.close()
        assert isinstance(wait.exception(), SystemClosed)
    assert is_refused(follower)
    assert system.run(run.id).status == "waiting"


def test_while_it_closes_a_system_serves_only_its_steps_and_its_followers(system, connect, signals):
    workflow, client = Workflow("slow"), connect()

    @workflow.step(executor="threads")
    def finish(ctx):
        signals.set("began")
        signals.wait("go")
        return system.run(ctx.run_id).id

    system.start(workflow, id="r")
    signals.wait("began")
    with ThreadPoolExecutor() as pool:
        pool.submit(system.close, 60)
        eventually(lambda: is_refused(system))
        run = client.run("r")
        signals.set("go")
    assert run.result() == "r"


def test_a_step_can_close_its_own_system_and_still_settle(system, connect):
    workflow, client = Workflow("last"), connect()
    workflow.step(lambda ctx: system.close(60) or "done", name="only", executor="threads")
    system.register(workflow)
    assert client.start("last").result(timeout=30) == "done"
    assert is_refused(system)


@pytest.mark.parametrize(
    "ending",
    [
        """
        interrupt("in close", signal.default_int_handler)
        try:
            system.close(600)
            time.sleep(600)
        except KeyboardInterrupt:
            pass
        """,
        """
        interrupt("in close", lambda *_: system.close(0))
        system.close(600)
        """,
        """
        interrupt("in perform", lambda *_: system.close(0))
        try:
            run.result()
        except Exception as error:
            assert type(error).__name__ == "SystemClosed"
        """,
        "",
    ],
    ids=["Ctrl-C in close", "a handler in close", "a handler in a wait", "exit"],
)
def test_an_interrupted_host_ends_its_steps_at_no_cost(hosts, directory, signals, connect, ending):
    hosts.run(HANGING_HOST + textwrap.dedent(ending), directory, signals.folder)
    assert not is_alive(int(signals.values("began")[0]))
    assert (directory / "seal").exists()  # which only a clean close writes
    assert connect().run("r").info().steps["forever"].losses == 0


def test_a_follower_closes_although_the_owner_is_frozen(open_host, open_system, freeze):
    owner, follower = open_host(), open_system()
    freeze(owner)
    follower.close()
    assert is_refused(follower)
