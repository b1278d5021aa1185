"""Matches the new calls of a retry to those that the run which it retries had made."""

from collections import deque
from collections.abc import Container

from perdure._step.matching import Wanted
from perdure.actors.protocol.journal_keys import NOW, occurrence_of, parts_of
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
        # Those of the latest run come last, and so count.
        self._by_place = {(*parts_of(key), call.place): key for key, call in calls.items()}
        self._by_branch = {(*parts_of(key), call.site.after): key for key, call in calls.items()}
        self._passed = [key for key, call in calls.items() if call.must_match]

    def find(self, wanted: Wanted, *taken: Container[str]) -> str | None:
        """The key of the first that is just like the call, from the same branch if there is one."""
        shapes = (wanted.digest, wanted.after), (wanted.digest,)
        for more in shapes[:1] if wanted.kind == NOW else shapes:  # never another branch's time
            for name in wanted.names:
                keys = self._by_shape.get((wanted.kind, name, *more))
                while keys and any(keys[0] in each for each in taken):
                    keys.popleft()
                if keys:
                    return keys[0]
        return None

    def in_place_of(self, wanted: Wanted, place: int, *taken: Container[str]) -> str | None:
        """For a call with other arguments: the key of the one that stood where it does.

        Work that was completed under a key keeps that to itself, unless it must be matched.
        """
        for name in wanted.names:
            key = self._by_place.get((wanted.kind, name, place))
            if wanted.after and (key is None or self.by_key[key].site.after != wanted.after):
                key = self._by_branch.get((wanted.kind, name, wanted.after), key)
            if key is not None and not any(key in each for each in taken):
                call = self.by_key[key]
                return key if call.answer is None or call.must_match else None
        return None

    def has_passed(self, *taken: Container[str]) -> bool:
        """Whether the earlier run had completed, before it failed, a call that is yet to come."""
        while self._passed and any(self._passed[-1] in each for each in taken):
            self._passed.pop()
        return bool(self._passed)

    def goes_before(self, key: str, wanted: Wanted, rival: str | None, site: Site | None) -> bool:
        """Whether a call is this earlier one, and not `rival`: a like entry, made at `site`."""
        call = self.by_key[key]
        if not call.is_early or call.site.after != wanted.after:
            return False
        is_as_close = rival is not None and site is not None and site.after == wanted.after
        return not is_as_close or occurrence_of(key) < occurrence_of(rival or key)
