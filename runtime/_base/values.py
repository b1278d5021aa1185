"""Pickling users' values and describing their errors. None of this runs on the dispatcher."""

import pickle
import traceback
from collections.abc import Iterable
from typing import Any

import msgspec

from perdure._base.errors import MissingCode, UnstorableValue, ValueTooLarge
from perdure._base.migration import Mismatch
from perdure._base.pickling import PROTOCOL, dumps, loads, split
from perdure.storage.schema.values import (
    ERROR,
    LIST,
    MAX_ERROR_TEXT,
    MAX_VALUE_SIZE,
    NONE,
    PICKLE,
    PLAIN,
    ErrorInfo,
    storable,
)

LONGEST_PART = MAX_ERROR_TEXT // 8  # in characters, each of which may take six bytes

_SIZED = (bytes, bytearray, str)
_SCALARS = frozenset({bool, int, float, str, bytes})


class MissingClass(UnstorableValue):
    """A stored value needs a class or module that is missing, or no longer fits its class."""


def encode(what: str, value: object) -> bytes:
    if value is None:
        return NONE
    if isinstance(value, _SIZED) and len(value) > MAX_VALUE_SIZE:
        raise ValueTooLarge.of(what, len(value), MAX_VALUE_SIZE)
    try:
        is_scalar = type(value) in _SCALARS
        encoded = PICKLE + pickle.dumps(value, PROTOCOL) if is_scalar else dumps(value)
    except MissingCode:
        raise
    except RecursionError as error:
        raise UnstorableValue(
            f"{what} is nested too deeply to be pickled ({error}); flatten it"
        ) from error
    except MemoryError as error:
        raise UnstorableValue(
            f"there is not enough memory to pickle {what}; make it smaller, or allow more memory"
        ) from error
    except Exception as error:
        is_local = "<locals>" in str(error) or "<lambda>" in str(error)
        fix = "move its definition to a module's top level" if is_local else "use plain data"
        fix = "await it first" if "'coroutine' object" in str(error) else fix
        raise UnstorableValue(f"{what} cannot be pickled ({error}); {fix}") from error
    # The pickle's own framing does not count against a value that is exactly at the limit.
    if (size := len(encoded) - len(PICKLE)) > MAX_VALUE_SIZE + 64:
        raise ValueTooLarge.of(what, size, MAX_VALUE_SIZE)
    return encoded


def decode(encoded: bytes) -> Any:
    if encoded == NONE:
        return None
    if (codec := encoded[:1]) != PICKLE:
        body = memoryview(encoded)[1:]
        if codec == LIST:
            return [decode(item) for item in msgspec.msgpack.decode(body)]
        if codec == PLAIN:
            return msgspec.msgpack.decode(body)
        if codec == ERROR:
            return msgspec.msgpack.decode(body, type=ErrorInfo)
    try:
        return loads(encoded)
    except (MissingCode, Mismatch) as error:
        raise MissingClass(str(error)) from error
    except RecursionError as error:
        raise UnstorableValue(
            f"a stored value cannot be unpickled ({error}): it is nested too deeply for the stack "
            "that is left, or one of its classes calls itself without end"
        ) from error
    except MemoryError as error:
        raise UnstorableValue(
            "there is not enough memory to unpickle a stored value; allow more memory"
        ) from error
    except (ImportError, AttributeError) as error:
        raise MissingClass(
            f"a stored value needs a class that is missing ({error}); bring it back"
        ) from error
    except Exception as error:
        raise UnstorableValue(f"a stored value cannot be unpickled ({error!r})") from error


def looks_encoded(encoded: bytes) -> bool:
    """Whether `encoded` begins and ends as a value does. This needs none of its classes."""
    if encoded.startswith(PICKLE):
        return encoded.startswith(PICKLE + pickle.PROTO) and encoded.endswith(pickle.STOP)
    return encoded == NONE or encoded.startswith((PLAIN, LIST, ERROR))


def same_pickle(one: bytes, other: bytes) -> bool:
    """Whether two values differ at most in that one, from an earlier release, has no layouts."""
    (body, layouts), (other_body, other_layouts) = split(one), split(other)
    return one[:1] == other[:1] and not (layouts and other_layouts) and body == other_body


def describe(error: BaseException) -> ErrorInfo:
    summary = traceback.TracebackException.from_exception(error)
    kind = storable(type(error).__name__)
    return ErrorInfo(kind, storable(str(summary)), _fitted(summary.format()))


def _fitted(parts: Iterable[str]) -> str:
    """A traceback within the stored limit. No message crowds out the frames; the end is kept."""
    cut = (part if len(part) <= LONGEST_PART else f"{part[:LONGEST_PART]}…\n" for part in parts)
    return "".join(cut).encode(errors="backslashreplace")[-MAX_ERROR_TEXT:].decode(errors="ignore")


def are_equal(one: bytes, other: bytes) -> bool:
    """Compare two encoded values by `==`, since equal values can pickle to different bytes."""
    try:
        return same_pickle(one, other) or bool(decode(one) == decode(other))
    except Exception:  # such as arrays, which have no one truth value
        return False
