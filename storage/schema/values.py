"""Users' values and errors, as stored. Nothing here unpickles."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import msgspec
from msgspec import Struct

from perdure.storage.exports import public

MAX_VALUE_SIZE = 64 * 2**20
MAX_ERROR_TEXT = 64 * 2**10
MAX_INLINE_SIZE = 2**10

# Encoded bytes, or for a value over MAX_INLINE_SIZE the number of a blob that its run owns.
Value: TypeAlias = bytes | int

# The first byte of an encoded value names its codec. All but PICKLE can be written by the
# dispatcher, which must never run a pickle.
NONE = b"n"
PICKLE = b"p"
PLAIN = b"m"  # msgpack
LIST = b"l"  # a msgpack array of encoded values
ERROR = b"e"  # an ErrorInfo


@public
class ErrorInfo(Struct, frozen=True, array_like=True):
    """An error as it is stored: text only, so that reading it runs no code.

    Attributes:
        type: The name of its class. Perdure's own are "StepTimeout", "StepLost", "WorkflowTimeout"
            and "Fail".
    """

    type: str
    message: str
    traceback: str = ""

    def __str__(self) -> str:
        return f"{self.type}: {self.message}"


def storable(text: str) -> str:
    """Cut `text` to the stored limit, and escape what UTF-8 cannot hold."""
    if text.isascii():
        return text[:MAX_ERROR_TEXT]
    head = text[:MAX_ERROR_TEXT]  # so that a huge text is never copied whole
    return head.encode(errors="backslashreplace")[:MAX_ERROR_TEXT].decode(errors="ignore")


def encode_plain(value: object) -> bytes:
    return PLAIN + msgspec.msgpack.encode(value)


def are_inline(whole: Iterable[Any]) -> bool:
    """Whether none of these encoded values needs a blob. It is quick, even for very many."""
    return max(map(len, whole), default=0) <= MAX_INLINE_SIZE


def encode_list(items: Iterable[bytes]) -> bytes:
    return LIST + msgspec.msgpack.encode(list(items))


def encode_piece(items: list[bytes]) -> bytes:
    """Some neighbouring items of a list, for `join_list`."""
    return msgspec.msgpack.encode(items)[len(_list_header(len(items))) :]


def join_list(count: int, pieces: Iterable[bytes]) -> bytes:
    """What `encode_list` gives for the `count` items of `pieces`."""
    return b"".join([LIST, _list_header(count), *pieces])


def _list_header(count: int) -> bytes:
    return msgspec.msgpack.encode([None] * count).removesuffix(b"\xc0" * count)


def encode_error(error: ErrorInfo) -> bytes:
    return ERROR + msgspec.msgpack.encode(error)
