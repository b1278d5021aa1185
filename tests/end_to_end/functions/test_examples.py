"""The examples that are workflow functions, run as scripts and killed inside their activities."""

import runpy
import sqlite3
from contextlib import closing

from perdure.testing import SimulatedSystem
from tests.end_to_end.durable.support import kill
from tests.support import DEADLINE, ROOT

EXAMPLES = ROOT / "examples"

# Runs an example unchanged, but each activity and undo signals its key once its work is done. The
# first whose signal is called `hang_at` never returns.
HOST = """
    import contextlib, functools, runpy, sys, threading
    import perdure
    from tests.support import Signals

    _, folder, hang_at, *sys.argv = sys.argv
    signals, decorate = Signals(folder), perdure.activity

    def watched(fn):
        @functools.wraps(fn)
        def call(*args):
            result = fn(*args)
            signals.set(fn.__name__, perdure.current().idempotency_key)
            if fn.__name__ == hang_at:
                with contextlib.suppress(FileExistsError):
                    (signals.folder / f"first-{hang_at}").mkdir()
                    signals.set(f"hung-{hang_at}")
                    threading.Event().wait()
            return result

        return call

    def watched_activity(fn=None, undo=None, **options):
        if fn is None:
            return functools.partial(watched_activity, undo=undo, **options)
        return decorate(watched(fn), undo=undo and watched(undo), **options)

    perdure.activity = watched_activity
    exec(compile(open(sys.argv[0]).read(), sys.argv[0], "exec"))
"""


class Example:
    def __init__(self, hosts, signals, name):
        self._hosts, self._signals, self._script = hosts, signals, EXAMPLES / f"{name}.py"

    def kill_in(self, name, *arguments):
        host = self._hosts.start(HOST, self._signals.folder, name, self._script, *arguments)
        self._signals.wait(f"hung-{name}")
        kill(host)

    def finish(self, *arguments):
        output = self._hosts.run(HOST, self._signals.folder, "", self._script, *arguments)
        return output.splitlines()

    def calls_and_keys(self, name):
        keys = self._signals.values(name)
        return len(keys), len(set(keys))


def test_checkout_charges_once_and_refunds_once_though_it_is_killed_thrice(
    hosts, signals, tmp_path
):
    checkout = Example(hosts, signals, "checkout")
    for name in ("charge", "ship", "refund"):
        checkout.kill_in(name)
    assert checkout.finish() == [
        "order-1: lamp shipped to Norway; paid 4200 cents in all",
        "order-2: no courier goes to Atlantis; paid 0 cents in all",
        "lamps reserved: 1",
    ]
    assert {
        name: checkout.calls_and_keys(name) for name in ("reserve", "charge", "refund", "release")
    } == {"reserve": (2, 2), "charge": (3, 2), "refund": (2, 1), "release": (1, 1)}
    with closing(sqlite3.connect(tmp_path / "example-state/checkout-bank.db")) as bank:
        payments = bank.execute("SELECT reference, cents FROM payments ORDER BY rowid").fetchall()
    assert payments == [("order-1", 4200), ("order-2", 4200), ("order-2", -4200)]


def test_the_agent_repeats_no_model_call_and_no_approval_though_it_is_killed(hosts, signals):
    agent = Example(hosts, signals, "support_agent")
    agent.kill_in("find_order")
    assert agent.finish()[0] == "agent: may I call refund(order-7)?"
    assert signals.count("refund") == 0
    agent.kill_in("refund", "approve")
    assert agent.finish() == ["agent: Done: order-7 is refunded."]
    assert agent.calls_and_keys("ask_model") == (3, 3)
    assert agent.calls_and_keys("refund") == (2, 1)


def test_the_agent_pays_nothing_that_is_refused_or_left_unanswered():
    support = runpy.run_path(EXAMPLES / "support_agent.py")["support"]
    with SimulatedSystem([support]) as system:
        refused, forgotten = system.start_many(support, ["It broke", "Mine too"])
        refused.send("decision", "too much")
        assert refused.result(timeout=DEADLINE) == "I cannot refund it: too much."
        assert forgotten.result() == "I cannot refund it: nobody approved it in time."
        assert "refund" not in refused.info().steps | forgotten.info().steps
