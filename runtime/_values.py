"""Pickling users' values and describing their errors. None of this runs on the dispatcher."""

import pickle
import traceback
from typing import Any

import msgspec

from perdure._errors import UnstorableValue, ValueTooLarge
from perdure.storage.values import (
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

PICKLE_PROTOCOL = 5


class MissingClass(UnstorableValue):
    """A stored value names a class or module that this process does not have."""


def encode(what: str, value: object) -> bytes:
    if value is None:
        return NONE
    if isinstance(value, bytes | bytearray | str) and len(value) > MAX_VALUE_SIZE:
        raise ValueTooLarge.of(what, len(value), MAX_VALUE_SIZE)
    try:
        pickled = pickle.dumps(value, PICKLE_PROTOCOL)
    except Exception as error:
        is_local = "<locals>" in str(error) or "<lambda>" in str(error)
        fix = "move its definition to a module's top level" if is_local else "use plain data"
        raise UnstorableValue(f"{what} cannot be pickled ({error}); {fix}") from error
    # The pickle's own framing does not count against a value that is exactly at the limit.
    if len(pickled) > MAX_VALUE_SIZE + 64:
        raise ValueTooLarge.of(what, len(pickled), MAX_VALUE_SIZE)
    return PICKLE + pickled


def decode(encoded: bytes) -> Any:
    codec, body = encoded[:1], memoryview(encoded)[1:]
    if codec == NONE:
        return None
    if codec == LIST:
        return [decode(item) for item in msgspec.msgpack.decode(body)]
    if codec == PLAIN:
        return msgspec.msgpack.decode(body)
    if codec == ERROR:
        return msgspec.msgpack.decode(body, type=ErrorInfo)
    try:
        return pickle.loads(body)
    except (ImportError, AttributeError) as error:
        raise MissingClass(
            f"a stored value needs a class that is missing ({error}); bring it back"
        ) from error
    except Exception as error:
        raise UnstorableValue(f"a stored value cannot be unpickled ({error!r})") from error


def describe(error: BaseException) -> ErrorInfo:
    summary = traceback.TracebackException.from_exception(error)
    text = "".join(summary.format())[-MAX_ERROR_TEXT:]  # its end says the most
    return ErrorInfo(type(error).__name__, storable(str(summary)), storable(text))
