import msgspec

from perdure.actors.run.machine.node import Phase
from perdure.actors.run.machine.state import Frozen, RunState
from perdure.storage.schema import events as e
from tests.actors.run.machine.tools import (
    COMPLETED,
    ERROR,
    PAIR,
    answered,
    cancelled,
    done,
    fold,
    opens,
    retries,
    waits,
)
from tests.actors.tables import table

LOSS = e.StepLost(1, 0, "died", True)

# The node waits for the entry "key", until the time 9.
# fmt: off
ENTRIES = {
    "the awaited value wakes the node": ("key", e.Entry(b"v"), Phase.READY),
    "the end of the wait's time wakes it": ("key", e.Entry(), Phase.READY),
    "a child's end wakes it": ("key", e.Entry(child="c", verdict=COMPLETED), Phase.READY),
    "the end of a backoff wakes it": ("key", e.Entry(open=True), Phase.READY),
    "the answer of another branch wakes it": ("other", e.Entry(b"v"), Phase.READY),
    "a child's start does not": ("other", e.Entry(child="c"), Phase.WAITING),
    "another open call does not": ("other", e.Entry(open=True), Phase.WAITING),
    "the end of a cancelled child does not": (
        "key", e.Entry(child="c", verdict=COMPLETED, cancelled=True), Phase.WAITING),
}

# The keys that node 0 awaits, the waits for input under "x", and the next timer.
INDEXES = {
    "open calls wait side by side": (
        [opens("a", "x", until=7), opens("b", until=5), opens("c", "y", "x")],
        ["a", "b", "c"], [(0, "a"), (0, "c")], (5, 0, "b")),
    "the longest waiting comes first, whichever its node": (
        [opens("b", "x", node=1), opens("a", "x")], ["a"], [(1, "b"), (0, "a")], None),
    "an answered call waits no more": (
        [opens("a", "x", until=5), opens("b", until=7), answered("a")], ["b"], [], (7, 0, "b")),
    "nor does a cancelled one": ([opens("a", "x", until=5), cancelled("a")], [], [], None),
    "nor one of a settled node": ([opens("a", "x", until=5), done(0)], [], [], None),
    "nor one of an earlier round": (
        [opens("a", "x", until=5), e.StepContinued(1, 0, b"s", None)], [], [], None),
    "a wait outlasts a failed attempt": ([opens("a", "x"), retries(0)], ["a"], [(0, "a")], None),
    "format 1's wait is an open call": ([waits(0, "x", 5)], ["key"], [(0, "key")], (5, 0, "key")),
}

CHANGES = {
    "all come in the order of their last change": (0, {"b": (2, 2), "a": (1, 3), "c": (4, 4)}),
    "only the later ones are given": (2, {"a": (1, 3), "c": (4, 4)}),
    "there may be none": (4, {}),
}

LOSSES = {
    "a function's answer resets its losses": (e.Entry(b"v", site=e.Site(replayed=True)), 0),
    "a call without one does not": (e.Entry(open=True, site=e.Site(replayed=True)), 1),
    "nor does the answer of a graph's step": (e.Entry(b"v", site=e.Site()), 1),
}
# fmt: on


@table(ENTRIES)
def test_an_entry_joins_the_journal_of_a_waiting_node(key, entry, phase):
    node = fold(PAIR, [waits(0, "answer", 9), e.EntryRecorded(1, 0, key, entry)]).nodes[0]
    assert node.phase is phase
    assert msgspec.structs.replace(node.journal[key], site=None, born=0, order=0) == entry


def test_a_settled_node_takes_no_entry():
    node = fold(PAIR, [done(0), answered("key")]).nodes[0]
    assert (node.phase, node.journal) == (Phase.COMPLETED, None)


def test_the_end_of_a_child_of_an_earlier_round_joins_no_journal():
    called, ended = (e.Entry(child="c", verdict=verdict) for verdict in (None, COMPLETED))
    log = [e.EntryRecorded(1, 0, "key", called), e.StepContinued(1, 0, b"s", None)]
    state = fold(PAIR, [*log, e.EntryRecorded(1, 0, "key", ended)])
    assert (state.nodes[0].journal, state.children) == (None, {})


def test_an_answer_keeps_the_site_of_its_call():
    assert fold(PAIR, [opens("a", "x"), answered("a")]).journals.entry(0, "a").site.inputs == ("x",)


@table(INDEXES)
def test_open_calls_are_found_the_same_folded_and_from_a_snapshot(log, awaited, listeners, timer):
    state = fold(PAIR, log)
    thawed = RunState.thaw(PAIR, msgspec.msgpack.decode(state.freeze(), type=Frozen))
    for journals in (state.journals, thawed.journals):
        assert [key for key, _ in journals.awaited(0)] == awaited
        assert (list(journals.listeners("x")), journals.next_timer()) == (listeners, timer)


@table(CHANGES)
def test_the_changes_after_one(seen, expected):
    state = fold(PAIR, [opens("a"), answered("b"), answered("a"), opens("c")])
    changes = state.journals.changes_after(0, seen)
    assert [(key, (c.born, c.order)) for key, c in changes.items()] == list(expected.items())


@table(LOSSES)
def test_the_losses_after_an_entry(entry, losses):
    assert fold(PAIR, [LOSS, e.EntryRecorded(1, 0, "key", entry)]).nodes[0].losses == losses


def test_a_failed_attempt_forgets_the_caught_errors_of_memos_but_not_of_activities():
    keys = "0/raised/0/memo", "0/activity/0/charge"
    log = [e.EntryRecorded(1, 0, key, e.Entry(b"error", error=ERROR)) for key in keys]
    assert list(fold(PAIR, [*log, retries(0)]).nodes[0].journal) == [keys[1]]
