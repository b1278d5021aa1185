"""The entries of `run.history()` and `run.stream()`."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from datetime import datetime
from itertools import chain, repeat
from typing import Any

from perdure._base.values import decode
from perdure.storage.exports import public


@public
class StoredValue:
    """A value in a run's history. A large one is read from the store only when it is asked for."""

    def __init__(self, read: Callable[[], bytes]) -> None:
        self._read = read

    def load(self) -> Any:
        """The value itself. This unpickles it, so its classes must be importable."""
        return decode(self._read())

    def preview(self, limit: int = 2000) -> str:
        """Up to `limit` characters that show the value. None of its code is imported or run."""
        from perdure._inspect.preview import preview

        return preview(self._read(), limit)

    def plain(self) -> Any:
        """The value as JSON data, read without running its code. `ValueError` if it is not that."""
        from perdure._inspect.preview import plain

        return plain(self._read())

    def __repr__(self) -> str:
        return "<StoredValue>"


@public
@dataclass(frozen=True, slots=True)
class Event:
    """One entry of a run's history.

    Attributes:
        kind: What happened, such as "step_completed".
        item: The index of a map's item.
        details: What else is known of it, as JSON data.
        value: The input or result that it holds.
        number: Its place in the history, from 1. It never changes.
    """

    kind: str
    at: datetime
    step: str | None
    item: int | None
    details: dict[str, Any]
    value: StoredValue | None
    number: int = 0


def _restore_event(event: Event, state: list[Any]) -> None:
    """Unpickle an event. One from an earlier release has no `number`."""
    for field, value in zip(fields(Event), chain(state, repeat(0)), strict=False):
        object.__setattr__(event, field.name, value)


# Before Python 3.11.4, `dataclass` would overwrite one that the class defined.
Event.__setstate__ = _restore_event  # type: ignore[attr-defined]


@public
@dataclass(frozen=True, slots=True)
class Output:
    """A value that a run has given to `emit`.

    Attributes:
        cursor: Give it to `Run.stream` to go on after this value.
        execution: Changes when the step runs again, so a reader can recognise repeated output.
    """

    cursor: int
    value: Any
    step: str
    item: int | None
    round: int
    attempt: int
    execution: int
