from collections import Counter

import pytest

from perdure.actors.run.machine.state import RunState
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
