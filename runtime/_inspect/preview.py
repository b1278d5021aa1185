"""Shows a stored value as text or as JSON data, without importing or calling what it names.

A few hundred bytes of pickle can stand for terabytes, by using one part many times. So text is
made piece by piece, only as far as it is shown, and data is measured without being expanded.
"""

import contextlib
import datetime
import math
import uuid
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from perdure._inspect.outline import Group, Instance, Name, TooManyParts, outline
from perdure.storage.schema.values import MAX_VALUE_SIZE

# Counted in pickle opcodes, of which about a million are read in a second.
MOST_PARTS_PREVIEWED = 300_000
MOST_PARTS_AS_DATA = 5_000_000
DEEPEST = 100
LONGEST_INTEGER = 2_000  # bits: within the 640 digits that any interpreter agrees to print

Pieces = Iterator[str]

_BRACKETS: dict[type, tuple[str, str]] = {
    list: ("[", "]"),
    tuple: ("(", ")"),
    dict: ("{", "}"),
    set: ("{", "}"),
    frozenset: ("frozenset({", "})"),
}


def preview(encoded: bytes, limit: int, most_parts: int = MOST_PARTS_PREVIEWED) -> str:
    """One line in the manner of `repr`, which ends in an ellipsis if it is cut at `limit`."""
    try:
        value = outline(encoded, most_parts)
    except TooManyParts:
        value = Name("", f"<a value of {len(encoded):,} bytes>")
    except ValueError:
        value = Name("", f"<an unreadable value of {len(encoded):,} bytes>")
    text = ""
    for piece in _Writer(max(limit, 0)).write(value, ()):
        text += piece
        if len(text) > limit:
            return text[: limit - 1] + "…" if limit > 0 else ""
    return text


def plain(encoded: bytes) -> Any:
    """The value, if JSON can hold all of it; tuples become lists. Otherwise `ValueError`."""
    data, _, _ = _as_data(outline(encoded, MOST_PARTS_AS_DATA), {}, DEEPEST)
    return data


def _as_data(value: Any, done: dict[Group, tuple[Any, int, int]], depth_left: int) -> Any:
    """An outline as JSON data, with a lower bound of its length as text, and its depth.

    `done` caches shared parts, so that each is converted once.
    """
    match value:
        case str():
            return value, len(value) + 3, 0
        case None:
            return value, 5, 0
        case int() if value.bit_length() <= LONGEST_INTEGER:
            return value, value.bit_length() // 4 + 2, 0
        case float() if math.isfinite(value):
            return value, 4, 0
        case Group() if value in done and done[value][2] <= depth_left:
            return done[value]
        case Group(kind) if kind in (list, tuple, dict) and depth_left and value not in done:
            if not all(isinstance(key, str) for key, _ in value.pairs):
                raise ValueError("the value is not JSON data: it has a key that is not text")
            members = chain.from_iterable(value.pairs) if kind is dict else value.items
            parts = [_as_data(member, done, depth_left - 1) for member in members]
            size = 2 + sum(part[1] for part in parts)
            if size > MAX_VALUE_SIZE:
                raise ValueError(f"as JSON, the value is over {MAX_VALUE_SIZE} bytes")
            items = [part[0] for part in parts]
            data = dict(zip(items[::2], items[1::2], strict=True)) if kind is dict else items
            done[value] = data, size, 1 + max((part[2] for part in parts), default=0)
            return done[value]
    raise ValueError("the value is not JSON data")


class _Writer:
    """Writes an outline as text, lazily, piece by piece.

    In its methods, `within` holds the containers around the value, so that a cycle is cut short.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit

    def write(self, value: Any, within: tuple[object, ...]) -> Pieces:
        match value:
            case Group() | Instance() if value in within or len(within) > DEEPEST:
                yield "..."
            case Group():
                yield from self._group(value, (*within, value))
            case Instance():
                yield from self._instance(_familiar(value), (*within, value))
            case Name():
                yield self._word(value.name)
            case str() | bytes() | bytearray():
                yield repr(value[: self._limit])
            case int() if value.bit_length() > LONGEST_INTEGER:
                yield f"<an integer of {value.bit_length():,} bits>"
            case _:
                yield repr(value)

    def _group(self, group: Group, within: tuple[object, ...]) -> Pieces:
        if not group.items and not group.pairs:
            yield repr(group.kind())
            return
        opening, closing = _BRACKETS[group.kind]
        yield opening
        yield from _with_commas(self._members(group, within))
        yield ",)" if group.kind is tuple and len(group.items) == 1 else closing

    def _instance(self, instance: Instance, within: tuple[object, ...]) -> Pieces:
        match instance:
            case Instance(Name("builtins", "getattr"), [owner, str(name)]):
                yield from self.write(owner, within)
                yield "." + self._word(name)
                return
        yield from self.write(instance.maker, within)
        yield "("
        arguments = (self.write(argument, within) for argument in instance.arguments)
        keywords = self._fields(instance.keywords, within)
        members, state = self._members(instance, within), self._state(instance.state, within)
        yield from _with_commas(chain(arguments, keywords, members, state))
        yield ")"

    def _members(self, of: Group | Instance, within: tuple[object, ...]) -> Iterator[Pieces]:
        for item in of.items:
            yield self.write(item, within)
        for key, value in of.pairs:
            yield chain(self.write(key, within), [": "], self.write(value, within))

    def _fields(self, pairs: list[Any], within: tuple[object, ...]) -> Iterator[Pieces]:
        for name, value in pairs:
            label = [self._word(name)] if isinstance(name, str) else self.write(name, within)
            yield chain(label, ["="], self.write(value, within))

    def _state(self, state: Any, within: tuple[object, ...]) -> Iterator[Pieces]:
        """An object's attributes, from the forms of state that common classes pickle."""
        match state:
            case Group(pairs=[("__dict__", Group(pairs=fields)), *_]):  # pydantic's models
                yield from self._fields(fields, within)
            case Group(kind) if kind is dict:
                yield from self._fields(state.pairs, within)
            case Group(kind, [None | Group(items=[]) as first, Group(items=[]) as slots]) if (
                kind is tuple and slots.kind is dict
            ):
                yield from self._fields(first.pairs if first else [], within)
                yield from self._fields(slots.pairs, within)
            case Group(kind) if kind in (list, tuple):  # frozen, slotted classes store no names
                yield from self._members(state, within)
            case _ if state is not None:
                yield self.write(state, within)

    def _word(self, name: str) -> str:
        name = name[: self._limit + 1]
        return name if name.isprintable() else repr(name)


def _with_commas(parts: Iterable[Pieces]) -> Pieces:
    for position, part in enumerate(parts):
        if position:
            yield ", "
        yield from part


def _familiar(instance: Instance) -> Instance:
    """Rewrite dates, UUIDs and time zones, whose pickled form means nothing to a reader."""
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        match instance:
            case Instance(Name("datetime", "date" | "time" | "datetime") as name, [bytes(), *_]):
                return _moment(name, *instance.arguments[:2])
            case Instance(
                Name("uuid", "UUID") as name, state=Group(pairs=[("int", int(number)), *_])
            ):
                return Instance(name, [str(uuid.UUID(int=number))])
            case Instance(
                Instance(Name("builtins", "getattr"), [Name(_, "ZoneInfo") as name, _]), [key, _]
            ):
                return Instance(name, [key])
    return instance


def _moment(name: Name, packed: bytes, zone: Any = None) -> Instance:
    moment = getattr(datetime, name.name)(packed)
    match zone:
        case Instance(
            Name("datetime", "timezone"),
            [Instance(Name("datetime", "timedelta"), [int(days), int(seconds), 0]), *_],
        ):
            offset = datetime.timezone(datetime.timedelta(days, seconds))
            moment, zone = moment.replace(tzinfo=offset), None
    return Instance(name, [moment.isoformat()] if zone is None else [moment.isoformat(), zone])
