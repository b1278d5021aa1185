"""An executor's fault holds up its own steps, with a reason, and disturbs nothing else."""

import os
import selectors
import stat
import time

import pytest

from perdure import ProcessExecutor, RemoteExecutor, ThreadExecutor
from perdure._os.framing import put_message
from perdure.actors.protocol import tasks
from tests.runtime.executors.support import flow, hang, result, step_of
from tests.runtime.worker.support import ONCE, cost, error_of, only, own_pid
from tests.support import eventually


class Faulty:
    """Passes everything on to `inner`, but raises in the members named in `broken`."""

    def __init__(self, *broken, inner=None):
        self.inner, self.broken, self.faults = inner or ThreadExecutor(), set(broken), 0

    def __getattr__(self, name):
        if name in self.broken:
            self.fail()
        return getattr(self.inner, name)

    def open(self, host):
        self.host = host
        self.__getattr__("open")(host)

    def submit(self, task):
        return self.__getattr__("submit")(task)

    def fail(self):
        self.faults += 1
        raise ConnectionError("the cluster is down")


def answer(ctx):
    return 42


def logged_once(caplog, words):
    eventually(lambda: words in caplog.text)
    [record] = [record for record in caplog.records if words in record.getMessage()]
    return record.exc_info is not None


@pytest.mark.parametrize("method", ["open", "submit", "flush"])
def test_steps_wait_with_the_reason_while_others_go_on(open_system, signals, caplog, method):
    def stand_by(ctx):
        signals.set("began")
        signals.wait("may end")

    executor = Faulty(method, inner=ProcessExecutor(1))
    system = open_system(executors={"tested": executor})
    neighbour = system.start(only(stand_by, executor="threads"))
    signals.wait("began")
    run = system.start(flow(answer, retry=ONCE))
    words = f"executor 'tested' failed in {method}: ConnectionError: the cluster is down"
    eventually(lambda: executor.faults > 1 and step_of(run).reason == words)
    signals.set("may end")
    result(neighbour)
    executor.broken.clear()
    assert (result(run), cost(run), signals.count("began")) == (42, (1, 0), 1)
    assert logged_once(caplog, words)


def test_an_answer_that_notify_dropped_is_sent_again(open_system, caplog):
    executor = Faulty("notify")
    run = open_system(executors={"tested": executor}).start(
        flow(lambda ctx: ctx.once("n", lambda: 7), retry=ONCE)
    )
    eventually(lambda: executor.faults > 1)
    executor.broken.clear()
    assert result(run) == 7
    assert logged_once(caplog, "failed in notify")


def test_a_task_ends_though_kill_raises(open_system, signals, caplog):
    system = open_system(executors={"tested": Faulty("kill")})
    run = system.start(flow(lambda ctx: hang(signals, ctx), timeout=0.05, retry=ONCE))
    assert error_of(run).type == "StepTimeout"
    assert logged_once(caplog, "failed in kill")


@pytest.mark.parametrize("member", ["recall", "workers", "close"])
def test_a_system_answers_and_closes_whatever_raises(open_system, caplog, member):
    system = open_system(executors={"tested": Faulty(member)})
    assert system.stats().workers == []
    system.start(only(answer, executor="threads"), id="1").result()
    system.close()
    assert logged_once(caplog, f"failed in {member}")
    assert open_system().run("1").result(timeout=0) == 42


def test_a_delay_that_raises_is_the_reason(open_system):
    executor = Faulty("delay")
    executor.submit = lambda task: False
    run = open_system(executors={"tested": executor}).start(flow(answer))
    eventually(lambda: "failed in delay" in (step_of(run).reason or ""))


@pytest.mark.parametrize("way", ["post", "call_later", "watch"])
def test_an_action_that_raises_is_logged_and_steps_go_on(open_system, caplog, way):
    executor = Faulty()
    system = open_system(executors={"tested": executor})
    host = eventually(lambda: vars(executor).get("host"))
    with readable_pipe() as pipe:
        readable = pipe.fileno()
        arguments = {"post": [], "call_later": [0], "watch": [readable, selectors.EVENT_READ]}
        host.post(lambda: getattr(host, way)(*arguments[way], executor.fail))
        assert logged_once(caplog, f"an action given to {way}")
        if way == "watch":
            eventually(lambda: executor.faults > 1)
            host.post(lambda: host.watch(readable, 0, executor.fail))
        assert result(system.start(flow(answer))) == 42
    assert executor.faults < 20, "a descriptor that stays ready must not make it spin"


def readable_pipe():
    reading, writing = os.pipe()
    os.close(writing)  # its end is there to be read
    return open(reading, "rb")


@pytest.mark.parametrize("outcome", [None, tasks.Returned("not bytes")])
def test_a_report_that_is_nonsense_is_a_loss_with_a_reason(open_system, outcome):
    executor = Faulty()

    def submit(task):
        executor.host.report("done")
        executor.host.report(tasks.Ended(task.token, outcome))
        return True

    executor.submit = submit
    system = open_system(executors={"tested": executor})
    assert "failed in report" in error_of(system.start(flow(answer, retry=ONCE))).message
    assert result(system.start(only(answer, executor="threads"))) == 42


def frames(*messages):
    buffer = bytearray()
    for message in messages:
        put_message(buffer, message)
    return bytes(buffer)


GARBAGE = [b"Welcome to our server\n", frames(tasks.Ended(1, tasks.Killed()))]


@pytest.mark.parametrize("garbage", GARBAGE, ids=["text", "an unknown task"])
def test_a_worker_that_sends_garbage_loses_only_its_own_step(system, garbage):
    def babble(ctx):
        os.write(reports_pipe(), garbage)
        time.sleep(600)

    assert "not a message" in error_of(system.start(only(babble, retry=ONCE))).message
    assert result(system.start(only(own_pid)))


def reports_pipe():
    for descriptor in range(3, 1024):
        try:
            if stat.S_ISFIFO(os.fstat(descriptor).st_mode):
                os.write(descriptor, b"")
                return descriptor
        except OSError:
            pass


@pytest.mark.parametrize("garbage", GARBAGE, ids=["text", "an unknown task"])
def test_a_remote_worker_that_sends_garbage_is_dropped(open_system, caplog, garbage):
    class Babbler(RemoteExecutor):
        def run_worker(self, connection):
            connection.sendall(garbage)
            connection.recv(1)

    run = open_system(executors={"tested": Babbler()}).start(flow(answer))
    eventually(lambda: "not a message" in (step_of(run).reason or ""))
