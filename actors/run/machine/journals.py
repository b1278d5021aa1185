"""The journals of a run's nodes: one entry for each durable call. It is pure.

An entry is open until it has its answer. Open entries wait side by side, each for its own input,
time or child, whether or not their node is executing. Every change to an entry takes the run's next
number, which is how a replay learns in what order the answers came.
"""

import heapq
from collections.abc import Collection, Iterator

from msgspec import Struct
from msgspec.structs import replace

from perdure.actors.protocol.journal_keys import RAISED, parts_of
from perdure.actors.run.machine.items import Container
from perdure.actors.run.machine.node import FIRST_SETTLED, Node
from perdure.storage.schema.events import Entry


class Journals(Struct, eq=False, gc=False):
    """Changes the nodes' journals, and indexes their open entries.

    A journal is over when its node settles or begins a round, so the indexes may list
    entries that no longer count. Those are pruned as they are met.
    """

    _nodes: list[Node]
    changes: int = 0
    answered: dict[int, None] = {}  # nodes with new answers, until their actor clears it
    _open: dict[int, dict[str, None]] = {}
    _listeners: dict[str, dict[tuple[int, str], None]] = {}  # longest waiting first
    timers: list[tuple[float, int, str]] = []

    @classmethod
    def restore(cls, nodes: list[Node], changes: int) -> "Journals":
        self = cls(nodes, changes)
        entries = [
            (entry.order, index, key, entry)
            for index, node in enumerate(nodes)
            if node.phase < FIRST_SETTLED
            for key, entry in (node.journal or {}).items()
            if _is_awaited(entry)
        ]
        for _, index, key, entry in sorted(entries):
            self._index(index, key, entry)
        return self

    def containers(self) -> list[Container]:
        return [self._open, self.timers, *self._listeners.values()]

    def entry(self, index: int, key: str) -> Entry | None:
        node = self._nodes[index]
        return (
            None if node.journal is None or node.phase >= FIRST_SETTLED else node.journal.get(key)
        )

    def record(self, index: int, key: str, entry: Entry) -> bool:
        """Put an entry in its node's journal. True if that lets the node go on."""
        node = self._nodes[index]
        if node.phase >= FIRST_SETTLED:
            return False
        if node.journal is None:
            node.journal = {}
        self.changes = order = self.changes + 1
        if (old := node.journal.pop(key, None)) is None:  # popped, so that the journal is in order
            entry = replace(entry, born=order, order=order)
        else:
            entry = replace(entry, site=old.site, born=old.born, order=order)
            self._unindex(index, key, old)
        node.journal[key] = entry
        if _is_awaited(entry):
            self._index(index, key, entry)
        backoff_ended = old is not None and old.is_held_back and not entry.is_held_back
        if entry.cancelled or not (entry.is_answered or backoff_ended):
            return False
        node.last_answer, self.answered[index] = order, None
        if entry.is_answered and entry.site is not None and entry.site.replayed:
            node.losses = 0
        return True

    def forget_raised(self, index: int) -> None:
        """An attempt has ended by raising, so the next calls again what it had caught errors of."""
        journal = self._nodes[index].journal or {}
        for key in [key for key, entry in journal.items() if entry.error is not None]:
            if parts_of(key)[0] == RAISED:
                del journal[key]

    def awaited(self, index: int) -> list[tuple[str, Entry]]:
        """A node's entries that have no answer yet, and are not cancelled."""
        if index not in self._open or self._nodes[index].phase >= FIRST_SETTLED:
            return []
        journal = self._nodes[index].journal or {}
        found = [(key, journal[key]) for key in self._open[index] if key in journal]
        self._open[index] = dict.fromkeys(key for key, _ in found)
        return found

    def changes_after(self, index: int, order: int) -> dict[str, Entry]:
        """A node's entries that have changed since, in order. It takes time by their number."""
        changed = []
        for item in reversed((self._nodes[index].journal or {}).items()):
            if item[1].order <= order:
                break
            changed.append(item)
        return dict(reversed(changed))

    def listeners(self, name: str) -> Iterator[tuple[int, str]]:
        """The node and key of each wait for input under `name`, the longest waiting first."""
        return (wait for wait in self._listeners.get(name, ()) if self.entry(*wait) is not None)

    def drop_timers(self, keep: Collection[int]) -> Container:
        """Those of all other nodes, which may be too many to prune. It gives the old heap."""
        old = self.timers
        self.timers = sorted(timer for timer in old if timer[1] in keep) if keep else []
        return old

    def next_timer(self) -> tuple[float, int, str] | None:
        """The time, node and key of the first entry that time alone will change."""
        timers = self.timers
        while timers:
            at, index, key = timers[0]
            entry = self.entry(index, key)
            if entry is not None and entry.until == at and _is_awaited(entry):
                return timers[0]
            heapq.heappop(timers)
        return None

    def _index(self, index: int, key: str, entry: Entry) -> None:
        self._open.setdefault(index, {})[key] = None
        for name in entry.site.inputs if entry.site else ():
            self._listeners.setdefault(name, {})[index, key] = None
        if entry.until is not None:
            heapq.heappush(self.timers, (entry.until, index, key))

    def _unindex(self, index: int, key: str, entry: Entry) -> None:
        if _is_awaited(entry):
            del self._open[index][key]
            for name in entry.site.inputs if entry.site else ():
                del self._listeners[name][index, key]
                if not self._listeners[name]:
                    del self._listeners[name]


def _is_awaited(entry: Entry) -> bool:
    return not (entry.is_answered or entry.cancelled)
