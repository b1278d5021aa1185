"""The arguments of a workflow function or an activity: how they are stored, and compared."""

import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

import msgspec

# Their text is the same in every process. They go by name, so that none has to be imported.
SHOWN_AS_TEXT = {
    *(("datetime", name) for name in ("date", "time", "datetime", "timedelta")),
    *(("decimal", "Decimal"), ("uuid", "UUID")),
}
LARGEST_PACKED_INTEGER = 2**63 - 1


@dataclass(frozen=True)
class Arguments:
    """A run's input, when that is not just one argument. Stored pickles name this class."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def as_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """One argument is the input itself, so `bind(x)` and `start(fn, x)` are the same start."""
    if kwargs or len(args) > 1 or (args and (args[0] is None or isinstance(args[0], Arguments))):
        return Arguments(args, kwargs)
    return args[0] if args else None


def digest(args: Iterable[Any], kwargs: Mapping[str, Any]) -> bytes:
    """Stands for those arguments that are plain data. It is stored, so it must never change."""
    parts = [*map(_packed, args), *([name, _packed(kwargs[name])] for name in sorted(kwargs))]
    return blake2b(msgspec.msgpack.encode(parts), digest_size=8).digest()


def _packed(argument: object) -> bytes | None:
    try:
        return msgspec.msgpack.encode(_canonical(argument))
    except (TypeError, ValueError, RecursionError):  # it is not plain data, through and through
        return None


def _canonical(value: Any) -> object:
    kind = type(value)
    if kind is str or kind is bytes or kind is float or kind is bool or value is None:
        return value
    if kind is int:
        return value if abs(value) <= LARGEST_PACKED_INTEGER else ["int", hex(value)]
    if kind is list or kind is tuple:
        return ["list", *map(_canonical, value)]
    if kind is dict:
        pairs = [(msgspec.msgpack.encode(_canonical(key)), item) for key, item in value.items()]
        pairs.sort(key=lambda pair: pair[0])
        return ["dict", *([key, _canonical(item)] for key, item in pairs)]
    if (kind.__module__, kind.__name__) in SHOWN_AS_TEXT:
        return [kind.__name__, str(value)]
    if isinstance(value, enum.Enum):
        return _canonical(value.value)
    raise TypeError(kind)
