"""Matches the calls of a replay to the entries that an earlier execution recorded.

A call *claims* its entry. Entries are found by what the call is, and not by when it is made, since
concurrent branches may make their calls in another order. The key that an entry was given when it
was first recorded stays its identity.
"""

from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from perdure.actors.protocol.journal_keys import PATCH, RAISED, occurrence_of, parts_of
from perdure.actors.protocol.tasks import Missing
from perdure.storage.schema.events import Entry, Site
from perdure.storage.schema.values import storable

WHAT = {"wait": "wait for", "wait_any": "wait for", "call": "child", "once": "once", "now": "now()"}


class Wanted(NamedTuple):
    """A call that looks for its entry."""

    kind: str
    names: tuple[str, ...]  # its name, and then its aliases
    digest: bytes
    after: str

    def __str__(self) -> str:
        return _describe(self.kind, self.names[0])


class Matcher:
    """Knows which entries of a journal are still unclaimed, oldest first.

    A workflow function must claim them all before it makes a new call. A graph's step need only
    claim those of the same name.
    """

    def __init__(
        self, entries: Mapping[str, Entry], claimed: set[str], accepted_until: int, replayed: bool
    ) -> None:
        self._entries, self._claimed, self._replayed = entries, claimed, replayed
        self.accepted_until = accepted_until
        self._by_age: deque[str] = deque()
        self._by_shape: dict[tuple[object, ...], deque[str]] | None = None  # built at first use
        for key in sorted(entries, key=lambda key: entries[key].born):
            self.add(key)

    def add(self, key: str) -> None:
        if key not in self._claimed and parts_of(key)[0] not in (PATCH, RAISED):
            self._by_age.append(key)
            if self._by_shape is not None:
                self._index(self._by_shape, key)

    def oldest(self) -> str | None:
        return self._first(self._by_age)

    def next_in_order(self, wanted: Wanted) -> str | Missing | None:
        """For code with one branch: the next entry, why that does not fit, or None at the end."""
        if (key := self.oldest()) is None:
            return None
        kind, name = parts_of(key)
        if kind != wanted.kind or name not in wanted.names:
            return self.mismatch(f"now calls {wanted}")
        return key if self._site(key).digest == wanted.digest else self._leniently(key, wanted)

    def exact(self, wanted: Wanted) -> str | None:
        """The oldest entry that is just like the call, from the same branch if there is one."""
        if self.oldest() is None:
            return None
        return self._find(wanted, wanted.digest, wanted.after) or self._find(wanted, wanted.digest)

    def is_new(self, wanted: Wanted) -> bool:
        """Whether a call with no exact entry can only be one that was never made."""
        return self.oldest() is None or not (self._replayed or self._find(wanted))

    def settle(self, wanted: Wanted) -> str | Missing:
        """For a call that is neither exact nor new, once no other branch can claim anything."""
        key = self._find(wanted)
        return self.mismatch(f"now calls {wanted}") if key is None else self._leniently(key, wanted)

    def contradicts_branch(self, wanted: Wanted) -> bool:
        """Whether the call's own branch had gone on in another way."""
        rivals = filter(None, (self.oldest(), self._find(wanted)))
        return not self._replayed or any(self._site(key).after == wanted.after for key in rivals)

    def mismatch(self, instead: str, traceback: str = "") -> Missing:
        """Why the run is blocked, when the function does `instead` of its next recorded call."""
        recorded = _describe(*parts_of(self.oldest() or ""))
        reason = (
            f"its replay does not match: the run had called {recorded} next, but the code "
            f"{instead}; bring the old code back, or put the change behind current().patched(...)"
        )
        return Missing(storable(reason), traceback)

    def _leniently(self, key: str, wanted: Wanted) -> str | Missing:
        if self._entries[key].born <= self.accepted_until:
            return key
        return other_arguments(wanted)

    def _find(self, wanted: Wanted, *more: object) -> str | None:
        if self._by_shape is None:
            self._by_shape = {}
            for key in sorted(self._by_age, key=occurrence_of):  # a retry records some late
                self._index(self._by_shape, key)
        queues = (self._by_shape.get((wanted.kind, name, *more)) for name in wanted.names)
        found = filter(None, map(self._first, filter(None, queues)))
        return min(found, key=lambda key: self._entries[key].born, default=None)

    def _index(self, by_shape: dict[tuple[object, ...], deque[str]], key: str) -> None:
        site = self._site(key)
        shape = *parts_of(key), site.digest, site.after
        for length in (2, 3, 4):
            by_shape.setdefault(shape[:length], deque()).append(key)

    def _first(self, keys: deque[str]) -> str | None:
        while keys and keys[0] in self._claimed:
            keys.popleft()
        return keys[0] if keys else None

    def _site(self, key: str) -> Site:
        return self._entries[key].site or Site()


def other_arguments(wanted: Wanted) -> Missing:
    reason = (
        f"its replay does not match: {wanted} is called with other arguments than were "
        "recorded; bring the old code back, or resume the run to accept the recorded answers. "
        "If no code has changed, they depend on time, chance or I/O, which belong in an activity"
    )
    return Missing(reason, only_arguments=True)


def _describe(kind: str, name: str) -> str:
    return f"{WHAT.get(kind, kind)} {name!r}" if name else WHAT.get(kind, kind)
