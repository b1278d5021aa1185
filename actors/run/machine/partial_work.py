"""What a retry keeps of a step that did not complete: rounds, answers, keys and inputs. It is pure.

A call is made anew, under a new key, if it was undone or completed after one that was. Any other
keeps its key and, if it completed, its answer. A workflow function must replay the answers that it
had before the *cut*: the first call that was undone, or that failed it. What came after the cut,
and all calls of a graph's step, it is free to make or not.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from perdure.actors.protocol.journal_keys import ACTIVITY, NOW, PATCH, parts_of, round_of
from perdure.actors.run.machine.decide import Events
from perdure.actors.run.machine.node import FIRST_SETTLED, Node
from perdure.actors.run.machine.state import RunState
from perdure.actors.run.machine.waits import stored
from perdure.storage.schema import events
from perdure.storage.schema.events import (
    NO_ITEM,
    EarlierCall,
    Entry,
    PartialWork,
    RunEvent,
    RunStatus,
    Site,
    Verdict,
)
from perdure.storage.schema.values import Value

T = TypeVar("T")

CHILD = "call"
WORK_OF_STEPS = {ACTIVITY, CHILD}  # their memos start empty, and their spawns had not happened
WORK_OF_FUNCTIONS = {*WORK_OF_STEPS, "once", "spawn"}
NEVER = float("inf")
NO_SITE = Site()


class Round(NamedTuple):
    """What a node had at the end of one of its rounds."""

    state: Value | None
    journal: dict[str, Entry]


class Past(NamedTuple):
    """A run's final state, with what that has dropped."""

    state: RunState
    rounds: dict[int, dict[int, Round]]  # by node and number
    failed_by: dict[int, str]  # by node, the key of the call whose error ended it
    done_items: dict[int, dict[int, Value]] | None = None  # by map, of those that were read ahead

    def entries(self, index: int) -> dict[str, Entry]:
        """A node's calls in all its rounds."""
        rounds = self.rounds.get(index, {}).values()
        return {key: entry for round in rounds for key, entry in round.journal.items()}


class PastRecorder:
    """Watches the fold of a log, and keeps what its state drops."""

    def __init__(self) -> None:
        self._rounds: dict[int, dict[int, Round]] = {}
        self._failed_by: dict[int, str] = {}

    def note(self, state: RunState, event: RunEvent) -> None:
        """`state` has just applied `event`."""
        if isinstance(event, events.StepFailed) and event.call is not None:
            self._failed_by[event.node] = event.call
        elif isinstance(event, events.NodeEvent):
            node = state.nodes[event.node]
            if node.phase < FIRST_SETTLED and (node.journal or node.round):
                kept = Round(node.state, node.journal or {})
                self._rounds.setdefault(event.node, {})[node.round] = kept

    def past(self, final: RunState, done_items: dict[int, dict[int, Value]] | None = None) -> Past:
        return Past(final, self._rounds, self._failed_by, done_items)


def of_node(past: Past, index: int, anew: Collection[str], salt: int) -> PartialWork | None:
    """`anew` has the keys of the calls that were undone, or that a person wants made again."""
    before, rounds = past.state.partial_work(past.state.nodes[index]), past.rounds.get(index)
    if not rounds:
        return before
    number = min(map(round_of, anew), default=max(rounds))
    entries = _from_round(number, past.entries(index))
    is_function = any(entry.site and entry.site.replayed for entry in entries.values())
    causes = [*anew, *_failing(entries, past.failed_by.get(index))]
    cut = min((entries[key].born for key in causes), default=NEVER)
    journal = dict(_before(cut, entries)) if is_function else _patches(rounds[number].journal)
    # What an older run had done holds for the calls that this one did not reach.
    older = {} if before is None else _from_round(number, before.earlier)
    earlier = {key: call for key, call in older.items() if key not in entries}
    calls = _earlier_calls(entries, anew, salt, cut, is_function=is_function)
    earlier |= {key: call for key, call in calls if key not in journal}
    inputs = inputs_of(past, {key: each for key, each in entries.items() if key not in journal})
    return PartialWork(number, rounds[number].state, journal, earlier, inputs)


def inputs_of(past: Past, entries: dict[str, Entry]) -> list[tuple[str, Value]]:
    """The inputs that a function's waits took, and those that it was yet to be given again."""
    replayed = [entry for entry in entries.values() if entry.site and entry.site.replayed]
    found = [(*entry.input, entry.value) for entry in replayed if entry.input]
    # A function is node 0, and the inputs that it inherits have the first numbers.
    if (before := past.state.inherited(0).partial.get(NO_ITEM)) is not None and before.inputs:
        for name, kept in past.state.inbox.items():
            found += [(name, at, value) for at, value in kept if at <= len(before.inputs)]
    found.sort(key=lambda input: input[1])
    return [(name, value) for name, _, value in found if value is not None]


def to_inherit(state: RunState, node: Node) -> PartialWork | None:
    """What a node of a retry has yet to be given."""
    return None if node.has_inherited or node.executions else state.partial_work(node)


def earlier_calls(state: RunState, node: Node) -> dict[str, EarlierCall]:
    """The calls of the run that is retried, in the round that the node is in."""
    calls = {} if (work := state.partial_work(node)) is None else work.earlier
    return {key: call for key, call in calls.items() if round_of(key) == node.round}


def on_inherit(index: int, work: PartialWork, now: float) -> Events:
    """Bring a node of the retry to where it was, with its calls in their old order."""
    yield events.StepInherited(now, index, work.round, work.state)
    by_birth = sorted(work.journal, key=lambda key: work.journal[key].born)
    by_answer = sorted(work.journal, key=lambda key: work.journal[key].order)
    overlap = by_birth != by_answer
    for key in by_birth if overlap else ():
        yield events.EntryChanged(now, index, key, Entry(site=work.journal[key].site, open=True))
    for key in by_answer:
        old = work.journal[key]
        # An input that it took in an earlier run goes before any that this one has.
        input = old.input and (old.input[0], 0)
        entry = replace(stored(old), site=None if overlap else old.site, input=input)
        yield (events.EntryChanged if old.open else events.EntryRecorded)(now, index, key, entry)


def with_values(work: PartialWork, convert: Callable[[Value], Value]) -> PartialWork:
    """The same with each value converted, since a large one is stored under its run."""

    def entry_with(entry: Entry) -> Entry:
        verdict = entry.verdict
        if verdict is not None and verdict.result is not None:
            verdict = replace(verdict, result=convert(verdict.result))
        return replace(entry, value=entry.value and convert(entry.value), verdict=verdict)

    return PartialWork(
        work.round,
        work.state and convert(work.state),
        {key: entry_with(entry) for key, entry in work.journal.items()},
        {
            key: replace(call, answer=call.answer and entry_with(call.answer))
            for key, call in work.earlier.items()
        },
        [(name, convert(value)) for name, value in work.inputs],
    )


def _from_round(number: int, by_key: dict[str, T]) -> dict[str, T]:
    return {key: each for key, each in by_key.items() if round_of(key) >= number}


def _patches(journal: dict[str, Entry]) -> dict[str, Entry]:
    return {key: entry for key, entry in journal.items() if parts_of(key)[0] == PATCH}


def _earlier_calls(
    entries: dict[str, Entry], anew: Collection[str], salt: int, cut: float, *, is_function: bool
) -> Iterator[tuple[str, EarlierCall]]:
    """What becomes of each call, should the retry make it again."""
    undone_at = min((entries[key].order for key in anew), default=NEVER)
    worked = (entry.order for key, entry in entries.items() if _has_worked(key, entry))
    last_kept = max((order for order in worked if order < undone_at), default=0)
    places = Counter[tuple[int, str, str]]()
    for key, entry in sorted(entries.items(), key=lambda item: item[1].born):
        (kind, name), site = parts_of(key), entry.site or NO_SITE
        is_done, is_early = _has_completed(entry), is_function and entry.born < cut
        is_work = kind in (WORK_OF_FUNCTIONS if is_function else WORK_OF_STEPS)
        # A time is kept only for the sake of later work, whose arguments may hold it.
        is_work |= is_function and kind == NOW and entry.order < last_kept
        if not (is_work or is_early):
            continue
        if kind == CHILD and not is_function:  # what became of the child decides, at the call
            call = EarlierCall(site, None, entry.child, is_done and entry.order < cut)
        elif not is_work or key in anew or (is_done and entry.order > undone_at):
            call = EarlierCall(replace(site, salt=salt, nonce=None))
        elif is_done:
            answer = replace(stored(entry), cancelled=False)
            call = EarlierCall(site, answer, entry.child, entry.order < cut)
        else:
            call = EarlierCall(site, None, entry.child)
        yield key, replace(call, is_early=is_early, place=places[round_of(key), kind, name])
        places[round_of(key), kind, name] += 1


def _failing(entries: dict[str, Entry], named: str | None) -> list[str]:
    """The call whose error left the step; else those that failed after the last that worked."""
    if named is not None and named in entries:
        return [named]
    worked = (entry.order for key, entry in entries.items() if _has_worked(key, entry))
    last = max(worked, default=0)
    return [key for key, entry in entries.items() if entry.order > last and _has_failed(entry)]


def _before(cut: float, entries: dict[str, Entry]) -> Iterator[tuple[str, Entry]]:
    """The answers from before the cut, and the calls that the function cancelled and outlived."""
    given = {
        key: entry
        for key, entry in entries.items()
        if entry.order < cut and entry.is_answered and not entry.cancelled
    }
    yield from given.items()
    last_call = max((entry.born for entry in given.values()), default=0)
    for key, entry in entries.items():
        if entry.cancelled and entry.born < last_call and entry.order < cut:
            is_out = entry.child is not None and entry.verdict is None
            yield key, replace(entry, verdict=Verdict(RunStatus.CANCELLED)) if is_out else entry


def _has_failed(entry: Entry) -> bool:
    timed_out = entry.site is not None and bool(entry.site.inputs) and entry.input is None
    return entry.is_answered and not entry.cancelled and (timed_out or not _has_completed(entry))


def _has_completed(entry: Entry) -> bool:
    has_result = entry.verdict is None or entry.verdict.result is not None
    return entry.is_answered and entry.error is None and has_result


def _has_worked(key: str, entry: Entry) -> bool:
    is_work = parts_of(key)[0] in WORK_OF_FUNCTIONS or entry.input is not None
    return is_work and _has_completed(entry)
