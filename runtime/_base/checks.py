"""Checks of arguments, made at the call so that nothing bad reaches the store.

Each returns the value in its normal form, or raises `TypeError` or `ValueError`. `what` names the
argument in the message.
"""

import inspect
import re
import sys
from collections.abc import Callable, Collection, Mapping
from datetime import datetime, timedelta
from types import FunctionType
from typing import Any, TypeAlias, TypeVar

from perdure._base.errors import ValueTooLarge
from perdure._base.numbers import duration as duration
from perdure._base.numbers import number as number
from perdure._base.numbers import time_left as time_left
from perdure.actors.protocol.errors import TooManyTags
from perdure.storage.schema.events import DECIDED
from perdure.storage.schema.values import storable

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
Duration: TypeAlias = float | timedelta

MAX_NAME_SIZE = 128
MAX_KV_KEY_SIZE = 256
MAX_KV_VALUE_SIZE = 256 * 2**10
MAX_STEPS = 100_000
LARGEST_INTEGER = 2**62

_RESERVED = re.compile("\0|^\1")  # these mark the engine's own names


def typed(what: str, value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"{what} must be of type {kind.__name__}, not {type(value).__name__}")
    return value


def name(what: str, value: object) -> str:
    """Check an id, an account or any other name: not empty, not too long, and with no NUL."""
    checked = typed(what, value, str)
    if not as_bytes(what, checked, MAX_NAME_SIZE):
        raise ValueError(f"{what} must not be empty")
    if _RESERVED.search(checked):
        raise ValueError(f"{what} must not hold a NUL or begin with U+0001, as {checked!r} does")
    return str.__str__(checked)  # the text of a StrEnum or another subclass


def optional_name(what: str, value: object) -> str | None:
    return None if value is None else name(what, value)


def tags(value: object) -> dict[str, str] | None:
    """Check a run's tags, which are pairs of names. The result is None if there are none."""
    if value is None:
        return None
    if not isinstance(value, Mapping):
        raise TypeError(f"tags must map names to text, not be a {type(value).__name__}")
    TooManyTags.check(value)
    return {name("a tag's name", k): name(f"the tag {k!r}", v) for k, v in value.items()} or None


def text(what: str, value: object) -> str:
    """Check free text, such as a reason. If it is too long to store, it is cut."""
    return storable(typed(what, value, str))


def as_bytes(what: str, value: object, limit: int) -> bytes:
    """Check bytes, or text as UTF-8, of at most `limit` bytes."""
    if isinstance(value, str):
        try:
            value = value.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"{what} is not valid UTF-8 text: {error}") from None
    if not isinstance(value, bytes | bytearray | memoryview):
        raise TypeError(f"{what} must be bytes or str, not {type(value).__name__}; encode it first")
    encoded = bytes(value)
    if len(encoded) > limit:
        raise ValueTooLarge.of(what, len(encoded), limit)
    return encoded


def kv_key(value: object) -> bytes:
    if not (key := as_bytes("the key", value, MAX_KV_KEY_SIZE)):
        raise ValueError("the key must not be empty")
    return key


def integer(what: str, value: object, least: int = -LARGEST_INTEGER) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{what} must be an integer, not {type(value).__name__}")
    if not least <= value <= LARGEST_INTEGER:
        raise ValueError(f"{what} must be from {least} to 2**62, not {value}")
    return int(value)


def optional_count(what: str, value: object) -> int | None:
    """Check a positive integer, or None."""
    return None if value is None else integer(what, value, 1)


def optional_duration(what: str, value: object) -> float | None:
    return None if value is None else duration(what, value)


def retention(value: object) -> float | dict[str, float] | None:
    """Check one duration, or one for each of some outcomes. None keeps runs for ever."""
    if not isinstance(value, Mapping):
        return optional_duration("retention", value)
    periods = {
        one_of("an outcome in retention", key, DECIDED): optional_duration(
            f"retention[{key!r}]", each
        )
        for key, each in value.items()
    }
    return {outcome: seconds for outcome, seconds in periods.items() if seconds is not None}


def aware_time(what: str, value: object) -> datetime:
    if (time := typed(what, value, datetime)).utcoffset() is None:
        raise ValueError(f"{what} needs a time zone; pass tzinfo=datetime.UTC")
    return time


def time_limit(what: str, value: object) -> float | None:
    """Check a duration of more than 0, or None for no limit."""
    if (seconds := optional_duration(what, value)) == 0:
        raise ValueError(f"{what} must be more than 0; pass None to have no limit")
    return seconds


def one_of(what: str, value: str, choices: Collection[str]) -> str:
    if value not in choices:
        raise ValueError(f"{what} must be one of {', '.join(choices)}, not {value!r}")
    return str.__str__(value)


def function(what: str, value: T) -> T:
    if not callable(value):
        raise TypeError(f"{what} must be callable, not {type(value).__name__}")
    return value


def optional_function(what: str, value: T | None) -> T | None:
    return None if value is None else function(what, value)


def signature(function: Callable[..., Any], *, follow_wrapped: bool = True) -> inspect.Signature:
    """A signature, with no lazy annotation evaluated: it may name what only type checkers see."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(
            function, follow_wrapped=follow_wrapped, annotation_format=Format.STRING
        )
    return inspect.signature(function, follow_wrapped=follow_wrapped)


def taking(what: str, value: F, *parameters: str) -> F:
    """Check that a function accepts one argument for each of `parameters`.

    It is called later and in another process, where the mistake would be harder to trace.
    """
    function(what, value)
    if isinstance(value, FunctionType):  # a signature costs more than the rest of defining a step
        code = value.__code__
        if (code.co_argcount, code.co_kwonlyargcount) == (len(parameters), 0):
            return value
    try:
        # A decorator may supply arguments of its own, so what it wraps is no guide.
        accepted = signature(value, follow_wrapped=False)
    except ValueError:  # some built-ins have none
        return value
    try:
        accepted.bind(*parameters)
    except TypeError:
        given = getattr(value, "__name__", type(value).__name__)
        raise TypeError(
            f"{what} must take ({', '.join(parameters)}), but {given} takes {accepted}"
        ) from None
    return value
