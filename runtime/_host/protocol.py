"""What an owner and its followers say to each other. All of it is typed msgpack, never a pickle."""

import operator
from enum import IntEnum
from functools import cache, reduce
from typing import Any, get_args

from msgspec import Struct, field
from msgspec.msgpack import Decoder, decode, encode

from perdure.actors.protocol import calls, commands, errors, queries
from perdure.storage.errors import CorruptStore, PerdureError, StorageError
from perdure.storage.schema.values import storable

VERSION = 1  # raise it for any change but a new call, or a last field with a default
LARGEST_CALL = 256 * 2**20
HEARTBEAT_EVERY = 0.5


class Kind(IntEnum):
    """The first field of a frame's header."""

    # From the owner.
    GREETING = 1
    RESULT = 2
    ERROR = 3  # with the number 0, it refuses the whole connection
    HEARTBEAT = 4  # tells an owner that has no answer yet from one that is frozen
    # From a follower.
    CALL = 5
    UPLOAD = 6
    STEP_DOWN = 7  # from a system, to a passive owner


class Greeting(Struct):
    """The owner's first message on a connection."""

    version: int
    pid: int
    is_passive: bool = field(name="is_caretaker")  # it runs no steps; the name is the wire's
    is_first_release: bool = True  # whose greeting lacks this field


_ERRORS: dict[str, type[Exception]] = {
    kind.__name__: kind
    for kind in (*vars(errors).values(), CorruptStore, StorageError, ValueError, TypeError)
    if isinstance(kind, type)
}


def encode_error(error: BaseException) -> bytes:
    """It arrives as the nearest class that both sides know."""
    known = (kind for kind in type(error).__mro__ if _ERRORS.get(kind.__name__) is kind)
    kind = next(known, None)
    if kind is None:
        return encode((PerdureError.__name__, [storable(f"the owner failed with {error!r}")]))
    arguments = error.args if kind is type(error) else [error]
    return encode((kind.__name__, [storable(str(argument)) for argument in arguments]))


def decode_error(body: bytes | bytearray) -> Exception:
    name, arguments = decode(body, type=tuple[str, list[str]])
    return _ERRORS.get(name, PerdureError)(*arguments)


def decode_call(body: bytes | bytearray) -> calls.Call[object]:
    return _call_decoder().decode(body)


def decode_result(call: calls.Call[Any], body: bytes | bytearray) -> object:
    return _result_decoder(type(call)).decode(body)


def result_type(call: type[calls.Call[Any]]) -> Any:
    return get_args(call.__orig_bases__[0])[0]  # type: ignore[attr-defined]


def plain_calls() -> list[type[calls.Call[Any]]]:
    """Every call but `Register`, which travels as a `CodeUpload`."""
    known = *vars(commands).values(), *vars(queries).values()
    kinds = (kind for kind in known if isinstance(kind, type(calls.Call)))
    return [kind for kind in kinds if _is_plain_call(kind)]


def _is_plain_call(kind: Any) -> bool:
    return (
        issubclass(kind, calls.Call) and not kind.__parameters__ and kind is not commands.Register
    )


@cache
def _call_decoder() -> "Decoder[calls.Call[object]]":
    return Decoder(reduce(operator.or_, plain_calls()))


@cache
def _result_decoder(call: type[calls.Call[Any]]) -> "Decoder[object]":
    return Decoder(result_type(call))
