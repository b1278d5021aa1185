"""Finds the fields of values that an earlier release stored by position, with no layout.

All there is to go by is the number of values, their types, and which fields have defaults.
"""

import contextlib
import functools
import logging
import math
import typing
from collections.abc import Sequence
from itertools import combinations, permutations
from types import NoneType, UnionType
from typing import Any, TypeAlias

from perdure._base.record_classes import RecordClass

log = logging.getLogger("perdure")

MOST_PLACEMENTS = 5_000
MOST_REORDERED = 6

Names: TypeAlias = tuple[str | None, ...]  # for each value its field, or None if that is gone


def infer_names(record: RecordClass, values: Sequence[Any]) -> Names | None:
    """The field of each value, or None if that is in doubt."""
    return _infer(record, tuple(map(type, values)))


@functools.lru_cache(maxsize=1024)
def _infer(record: RecordClass, types: tuple[type, ...]) -> Names | None:
    fields, hints = record.layout.fields, _hints(record.cls)

    def fits(name: str | None, kind: type) -> bool:
        return name is None or _is_allowed(kind, hints.get(name, Any))

    if len(types) == len(fields):
        # Nothing enforces annotations, so wrong types tell only if another order rights them all.
        wrong = [pair for pair in zip(fields, types, strict=True) if not fits(*pair)]
        orders = permutations(kind for _, kind in wrong) if 1 < len(wrong) <= MOST_REORDERED else ()
        names = [name for name, _ in wrong]
        return None if any(all(map(fits, names, order)) for order in orders) else fields

    placements = _placements(fields, len(types))
    fitting = [names for names in placements if all(map(fits, names, types))] or placements
    if len(fitting) == 1:
        return fitting[0]
    if len(types) > len(fields):
        return None
    in_order = fields[: len(types)]
    may_be_in_order = in_order in fitting or not placements
    required = {field.name for field in record.fields if not field.default}
    complete = [names for names in fitting if required.issubset(names)]
    is_certain = complete == [in_order] if may_be_in_order else len(complete) == 1
    if is_certain:
        return complete[0]
    if not may_be_in_order or record.layout.form != "arguments":
        return None
    # Structs and named tuples have always loaded so: their rule is that new fields come last.
    log.warning(
        "a stored %s has fewer values than its class has fields, and no names; they are read as "
        "%s, which is wrong unless the new fields were added at the end",
        record.cls.__qualname__,
        ", ".join(in_order),
    )
    return in_order


def _placements(fields: tuple[str, ...], count: int) -> list[Names]:
    """Each way in which only adding fields, or only removing some, explains `count` values."""
    fewer, more = sorted((count, len(fields)))
    if math.comb(more, fewer) > MOST_PLACEMENTS:
        return []  # too many to tell apart
    if count < len(fields):
        return list(combinations(fields, count))
    kept = (dict(zip(places, fields, strict=True)) for places in combinations(range(count), fewer))
    return [tuple(map(names.get, range(count))) for names in kept]


def _hints(cls: type) -> dict[str, Any]:
    with contextlib.suppress(Exception):  # an annotation may name what only a type checker has
        return typing.get_type_hints(cls)
    return {}


def _is_allowed(kind: type, hint: Any) -> bool:
    """False only if the annotation plainly rules the type out."""
    origin = typing.get_origin(hint) or hint
    if origin in (typing.Union, UnionType):
        return any(_is_allowed(kind, member) for member in typing.get_args(hint))
    if kind is NoneType or origin is Any or (origin is float and issubclass(kind, int)):
        return True
    try:
        return issubclass(kind, origin)
    except TypeError:  # it is no class, or one that refuses the question
        return True
