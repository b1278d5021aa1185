"""Which worker gets a task that resumes a parked function, and a cancellation of that function."""

import socket
from queue import SimpleQueue

import pytest
from msgspec.msgpack import Decoder

from perdure import RemoteExecutor
from perdure._executors.guard import GuardedExecutor
from perdure._executors.remote import wire
from perdure._os.framing import put_message
from perdure._os.poller import Poller
from perdure._os.sockets import receive_frame
from perdure.actors.core.clock import SystemClock, Timers
from perdure.actors.protocol import tasks
from perdure.actors.protocol.code import Code
from tests.support import DEADLINE, eventually

PARKED = tasks.Suspended(0, parked=True)
DONE = tasks.Returned(b"")


class Pool:
    """A real pool of two workers, "a" and "b". The test is both its host and its agents."""

    lock = 0

    def __init__(self):
        connections, self._may_return = SimpleQueue(), SimpleQueue()
        self._poller, self._code, self.ended = Poller(), Code("w", {}, b""), set()
        self.watch, self.call_later = self._poller.watch, Timers(SystemClock()).call_later
        may_return = self._may_return

        class Executor(RemoteExecutor):
            def run_worker(self, connection):
                connections.put(connection)
                may_return.get()

        self.executor = GuardedExecutor("tested", Executor(workers=2))
        self.executor.open(self)
        self.agents = {}
        for name, token in (("a", 1), ("b", 2)):
            assert not self.submit(token)
            self.agents[name] = connections.get(timeout=DEADLINE)
            self._say(name, wire.Hello(name, wire.DIALECT))
            self._poll_until(lambda name=name: name in self.executor.workers())
            assert self.submit(token) == name

    def code(self, workflow):
        return self._code

    def post(self, action):
        """Only the return of `run_worker` is posted, after the pool has closed."""

    def report(self, report):
        self.ended.add(report.token)

    def submit(self, token, *, shares_loop=False, duration_key="slow", resumes=0):
        """The name of the worker that it went to."""
        task = tasks.Task(
            token, "w", "f", duration_key, shares_loop, False, "s", "r", None, b"", b""
        )
        task.resumes, before = resumes, self.executor.workers()
        self.executor.submit(task)
        self.executor.flush()  # as the engine does at the end of each turn
        return next((n for n, held in self.executor.workers().items() if held > before[n]), None)

    def end(self, name, token, outcome, seconds=0.0):
        self._say(name, tasks.Ended(token, outcome, seconds))
        self._poll_until(lambda: token in self.ended)

    def cancellations(self, name):
        self.executor.flush()
        agent, decode, heard = self.agents[name], Decoder(wire.ToAgent).decode, []
        try:
            while agent.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT):
                heard.append(decode(receive_frame(agent)))
        except BlockingIOError:
            return [each.token for each in heard if isinstance(each, tasks.Cancelled)]

    def close(self):
        for _ in self.agents:
            self._may_return.put(None)
        self.executor.close()
        self._poller.close()

    def _say(self, name, message):
        put_message(frame := bytearray(), message)
        self.agents[name].sendall(frame)

    def _poll_until(self, condition):
        eventually(lambda: self._poller.poll(0) or condition())


@pytest.fixture
def pool():
    """Both workers are idle, and "b" has parked the function of task 2."""
    pool = Pool()
    pool.end("a", 1, DONE)
    pool.end("b", 2, PARKED)
    yield pool
    pool.close()


def test_a_task_goes_to_the_idle_worker_that_parked_its_function_once(pool):
    assert pool.submit(3, resumes=2) == "b"
    pool.end("b", 3, tasks.Recalled())
    assert pool.submit(4, resumes=2) == "b"
    pool.end("b", 4, DONE)
    assert pool.submit(5, resumes=2) == "a"


def test_a_task_does_not_wait_behind_a_slow_one_for_its_function(pool):
    assert (pool.submit(3), pool.submit(4)) == ("a", "b")
    pool.end("a", 3, DONE)
    assert pool.submit(5, resumes=2) == "a"


@pytest.mark.parametrize(
    ("ahead", "shares_loop", "chosen"),
    [
        ({"shares_loop": True}, True, "b"),
        ({"shares_loop": True}, False, "a"),
        ({"duration_key": "tiny"}, False, "b"),
        ({"duration_key": "tiny"}, True, "a"),
    ],
)
def test_a_task_joins_async_or_tiny_tasks_of_its_own_kind(pool, ahead, shares_loop, chosen):
    assert pool.submit(3, duration_key="tiny") == "a"
    assert pool.submit(4, **ahead) == "b"
    pool.end("a", 3, DONE, seconds=1e-6)
    if "duration_key" in ahead:  # it was given before it was known to be tiny
        assert pool.submit(5) == "a"
        pool.end("b", 4, DONE)
        assert pool.submit(6, **ahead) == "b"
        pool.end("a", 5, DONE)
    assert pool.submit(7, shares_loop=shares_loop, resumes=2) == chosen


def test_a_cancellation_reaches_the_worker_that_parked_the_function_once(pool):
    for token in (1, 2, 2):
        pool.executor.notify(tasks.Cancelled(token))
    assert (pool.cancellations("a"), pool.cancellations("b")) == ([], [2])
    assert pool.submit(3, resumes=2) == "a"
