"""Matches the new calls of a retry to those that the run which it retries had made."""

from collections import deque
from collections.abc import Container

from perdure._step.matching import Wanted
from perdure.actors.protocol.journal_keys import occurrence_of, parts_of
from perdure.storage.schema.events import EarlierCall, Site


class EarlierCalls:
    """Unlike the entries of a journal, these need not be claimed: the retry may go another way."""

    def __init__(self, calls: dict[str, EarlierCall]) -> None:
        self.by_key = calls
        self._by_shape: dict[tuple[object, ...], deque[str]] = {}
        for key in sorted(calls, key=occurrence_of):
            shape = *parts_of(key), calls[key].site.digest, calls[key].site.after
            for length in (3, 4):
                self._by_shape.setdefault(shape[:length], deque()).append(key)

    def find(self, wanted: Wanted, *taken: Container[str]) -> str | None:
        """The key of the first that is just like the call, from the same branch if there is one."""
        for more in ((wanted.digest, wanted.after), (wanted.digest,)):
            for name in wanted.names:
                keys = self._by_shape.get((wanted.kind, name, *more))
                while keys and any(keys[0] in each for each in taken):
                    keys.popleft()
                if keys:
                    return keys[0]
        return None

    def goes_before(self, key: str, wanted: Wanted, rival: str | None, site: Site | None) -> bool:
        """Whether a call is this earlier one, and not `rival`: a like entry, made at `site`."""
        call = self.by_key[key]
        if not call.is_early or call.site.after != wanted.after:
            return False
        is_as_close = rival is not None and site is not None and site.after == wanted.after
        return not is_as_close or occurrence_of(key) < occurrence_of(rival or key)

    def is_spent(self, key: str) -> bool:
        """Whether work was completed under this key, so that no other call may have it."""
        call = self.by_key.get(key)
        return call is not None and call.answer is not None and not call.must_match
