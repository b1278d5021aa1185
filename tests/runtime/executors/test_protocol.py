from perdure import ThreadExecutor
from tests.runtime.executors.support import flow, result, step_of
from tests.support import eventually


class Valve:
    """A rule in front of another executor, written with no more than the docs describe."""

    def __init__(self, inner):
        self._inner, self._is_open, self.refusals = inner, False, 0

    def __getattr__(self, name):
        return getattr(self._inner, name)

    def open(self, host):
        self._host = host
        self._inner.open(host)

    def submit(self, task):
        self.refusals += not self._is_open
        return self._is_open and self._inner.submit(task)

    def let_through(self):
        self._host.post(lambda: setattr(self, "_is_open", True))


def test_an_executor_in_front_of_another_can_hold_its_steps_back(open_system):
    valve = Valve(ThreadExecutor())
    run = open_system(executors={"tested": valve}).start(flow(lambda ctx: "through"))
    eventually(lambda: valve.refusals)
    assert step_of(run).status == "pending"
    valve.let_through()
    assert result(run) == "through"
