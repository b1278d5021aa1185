from collections import Counter

import pytest

from perdure.actors.dispatch.tracker import TaskTracker
from perdure.actors.engine import Engine
from perdure.actors.run.machine.state import RunState
from perdure.actors.run.registry import RunRegistry
from perdure.storage.store import Store
from tests.end_to_end.dispatch.conftest import anywhere

__all__ = ["anywhere"]


@pytest.fixture
def work(monkeypatch):
    """Counts the events that are folded, and the parts of the snapshots that are read."""
    counts, apply, thaw = Counter(), RunState.apply, RunState.thaw

    def counted_apply(state, event):
        counts["folded"] += 1
        apply(state, event)

    def counted_thaw(plan, frozen):
        counts["folded"] += len(frozen.nodes) + sum(map(len, frozen.inbox.values()))
        counts["folded"] += sum(len(node.journal or ()) for node in frozen.nodes)
        return thaw(plan, frozen)

    monkeypatch.setattr(RunState, "apply", counted_apply)
    monkeypatch.setattr(RunState, "thaw", counted_thaw)
    return counts


class Turns(list):
    """What each turn of the engine did, as counts."""

    def most(self, what):
        return max(turn[what] for turn in self)

    def total(self, what):
        return sum(turn[what] for turn in self)

    def clear(self):
        self[:] = [Counter()]


@pytest.fixture
def turns(monkeypatch):
    """Counts the runs created, the steps offered, the events folded and the blobs stored."""
    turns = Turns([Counter()])

    def watch(owner, method, note):
        original = getattr(owner, method)

        def watched(*arguments, **options):
            note()
            return original(*arguments, **options)

        monkeypatch.setattr(owner, method, watched)

    watch(Engine, "turn", lambda: turns.append(Counter()))
    watch(RunRegistry, "create", lambda: turns[-1].update(["created"]))
    watch(TaskTracker, "offer", lambda: turns[-1].update(["offered"]))
    watch(RunState, "apply", lambda: turns[-1].update(["folded"]))
    watch(Store, "add_blob", lambda: turns[-1].update(["blobs"]))
    return turns
