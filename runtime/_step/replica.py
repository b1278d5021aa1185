"""An execution's copy of its step's journal."""

import threading
from collections.abc import Callable
from functools import cached_property
from hashlib import blake2b

import msgspec

from perdure._step.earlier_calls import EarlierCalls
from perdure._step.matching import Matcher, Wanted
from perdure._step.session import Session
from perdure.actors.protocol import tasks
from perdure.actors.protocol.journal_keys import key_of


def fingerprint(task: tasks.Task, *parts: object) -> str:
    """The same for every execution of one round of one node, and for nothing else.

    Other services keep it as an idempotency key, so no release may compute it differently.
    """
    identity = (task.nonce, task.function, task.salt, task.item, task.round, *parts)
    return blake2b(msgspec.msgpack.encode(identity), digest_size=16).hexdigest()


class Replica:
    """The entries that the engine has sent, and which of them this execution's calls have claimed.

    A parked function keeps its replica, and is given the session of each later execution.
    """

    replayed = False  # it is a workflow function's, and not a graph's step's
    busy = 0  # activities, memos and requests that are under way on an event loop
    follows = False  # the engine sends it new answers unasked
    earlier: EarlierCalls | None = None  # in a retry, once they have been read
    on_change: Callable[[str], None] | None = None
    _cancels: tuple[str, ...] = ()  # the keys of cancelled calls, until the engine is told

    def __init__(self, session: Session) -> None:
        self.session = session
        self.task = task = session.task
        self.entries = task.journal or {}
        self.seen = task.journal_order
        self.claimed: set[str] = set()
        self.pending: set[str] = set()  # claimed, and not yet returned to their callers
        self._occurrences: dict[tuple[str, str], int] = {}
        self._places: dict[tuple[str, str], int] = {}  # in a retry: the calls so far, by name
        self.lock = threading.RLock()  # a step may make its calls from several threads

    @cached_property
    def matcher(self) -> Matcher:
        return Matcher(self.entries, self.claimed, self.task.accepted_until, self.replayed)

    def take_in_changes(self) -> None:
        with self.lock:
            while self.session.changes:
                for key, entry in self.session.changes.pop(0).items():
                    is_new = key not in self.entries
                    self.entries[key], self.seen = entry, max(self.seen, entry.order)
                    if is_new and "matcher" in vars(self):
                        self.matcher.add(key)
                    if self.on_change is not None:
                        self.on_change(key)

    def go_on_with(self, session: Session) -> None:
        """Become the journal of another execution, which brings what has changed meanwhile."""
        self.session, self.follows = session, False
        session.changes.insert(0, session.task.journal or {})
        self.take_in_changes()
        self.seen = max(self.seen, session.task.journal_order)

    def claim(self, wanted: Wanted, key: str | None) -> str:
        """Take an entry or, with None, the key that the call had before a retry, or the next."""
        name = wanted.kind, wanted.names[0]
        if (earlier := self.earlier) is not None:
            taken, place = (self.entries, self.claimed), self._places.get(name, 0)
            self._places[name] = place + 1
            key = key or earlier.find(wanted, *taken) or earlier.in_place_of(wanted, place, *taken)
        while key is None:
            occurrence = self._occurrences.get(name, 0)
            self._occurrences[name] = occurrence + 1
            if self._is_free(new := key_of(self.task.round, wanted.kind, occurrence, name[1])):
                key = new
        self.claimed.add(key)
        self.pending.add(key)
        if self._cancels:
            self._send_cancels()
        return key

    @property
    def is_behind(self) -> bool:
        """Whether it is a replay that has yet to show that it matches, and so must do nothing."""
        return self.replayed and self.matcher.oldest() is not None

    def cancel(self, key: str) -> None:
        self._cancels += (key,)
        self._send_cancels()

    def _send_cancels(self) -> None:
        if not self.is_behind:
            keys, self._cancels = self._cancels, ()
            for key in keys:
                self.session.tell(tasks.CancelCall(key))

    def earlier_in_place_of(self, wanted: Wanted, found: str | None) -> str | None:
        """A retry's journal lacks the calls that were open, which must not take others' entries."""
        assert self.earlier is not None
        key = self.earlier.find(wanted, self.entries, self.claimed)
        site = None if found is None else self.entries[found].site
        return key if key and self.earlier.goes_before(key, wanted, found, site) else found

    def _is_free(self, key: str) -> bool:
        is_taken = key in self.entries or key in self.claimed
        return not (is_taken or (self.earlier is not None and key in self.earlier.by_key))
