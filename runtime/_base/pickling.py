"""A value's pickle, after a header that gives the layouts of the record classes that it names.

    HEADER | size of the layouts, in 4 bytes | layouts, in msgpack | POP | pickle

The header is itself pickle opcodes, which push data and pop it again, so `pickle.loads` and earlier
releases read these values too. A value that names no record class has only the codec byte.
"""

import io
import pickle
import struct
from types import SimpleNamespace
from typing import Any

import msgspec

from perdure._base.migration import Layouts, MigratingUnpickler
from perdure._base.pydantic_models import subscription
from perdure._base.record_classes import record_class
from perdure.storage.schema.values import PICKLE

PROTOCOL = 5

# PROTO 5, the text "layouts", POP, BINBYTES. No pickler begins by discarding a text.
HEADER = PICKLE + b"\x80\x05" + b"\x8c\x07layouts" + pickle.POP + pickle.BINBYTES
_SIZE_BYTES = 4

_SMALL = 2**11
_ONE_FRAME = 2**16
_STACK_GLOBAL = pickle.STACK_GLOBAL[0]
_NAMES_A_CLASS = pickle.STACK_GLOBAL + pickle.MEMOIZE
_STRING_START = struct.Struct("<3xc8xcI")  # the codec and PROTO, FRAME, its size, an opcode, a size
_STRING_OPCODES = (pickle.BINBYTES, pickle.BINUNICODE)
_decode_layouts = msgspec.msgpack.Decoder(Layouts).decode


class _Pickler(pickle.Pickler):
    """Notes the layout of each record class that it names. Plain data never calls into it."""

    __slots__ = ("layouts", "parts")

    def __init__(self) -> None:
        self.parts = [PICKLE]
        self.layouts: Layouts = {}
        super().__init__(SimpleNamespace(write=self.parts.append), PROTOCOL)

    def reducer_override(self, obj: Any) -> Any:
        if not isinstance(obj, type):
            return NotImplemented
        if again := subscription(obj):
            return again
        if record := record_class(obj):
            self.layouts[f"{obj.__module__}:{obj.__qualname__}"] = record.layout
        return NotImplemented


# Making a pickler costs more than pickling a small value. Each is taken out while it is in use,
# which makes this safe for threads and for a `__reduce__` that encodes.
_idle: list[_Pickler] = []


def dumps(value: object) -> bytes:
    """The value's encoding, with its codec byte."""
    try:
        pickler = _idle.pop()
    except IndexError:
        pickler = _Pickler()
    pickler.dump(value)
    parts = pickler.parts
    if pickler.layouts:
        layouts = msgspec.msgpack.encode(pickler.layouts)
        parts[0] = HEADER + len(layouts).to_bytes(_SIZE_BYTES, "little") + layouts + pickle.POP
        pickler.layouts.clear()
    encoded = b"".join(parts)
    if len(encoded) <= _SMALL:  # a memo never shrinks, and a large one is slow to clear
        parts[:] = (PICKLE,)
        pickler.clear_memo()
        _idle.append(pickler)
    return encoded


def loads(encoded: bytes) -> Any:
    """The value, fitted to its classes as they are now."""
    # Up to some size, it is quicker to see that no class is named than to make an unpickler.
    size = len(encoded)
    if size <= _ONE_FRAME and (
        _STACK_GLOBAL not in encoded
        or (size > 255 and _is_one_string(encoded))
        or (size <= _SMALL and encoded.find(_NAMES_A_CLASS) < 0)
    ):
        return pickle.loads(encoded[1:] if size <= _SMALL else memoryview(encoded)[1:])
    body, header = split(encoded)
    layouts = _decode_layouts(header) if header else {}
    unpickler = _CheckingUnpickler(_Buffer(body))
    unpickler.layouts = layouts
    try:
        return unpickler.load()
    except _LayoutDiffers:
        del unpickler  # and with it all that was loaded so far
    file = io.BytesIO(encoded)
    file.seek(len(PICKLE))
    return MigratingUnpickler(file, layouts).load()


def _is_one_string(encoded: bytes) -> bool:
    """Whether the pickle's first opcode holds text or bytes that reach to its MEMOIZE and STOP."""
    frame, opcode, size = _STRING_START.unpack_from(encoded)
    rest = len(encoded) - _STRING_START.size - size
    return bool(rest == 2 and frame == pickle.FRAME and opcode in _STRING_OPCODES)


def split(encoded: bytes) -> tuple[memoryview, memoryview | None]:
    """The pickle, and the encoded layouts if there are any."""
    view = memoryview(encoded)
    if not encoded.startswith(HEADER):
        return view[1:], None
    start = len(HEADER) + _SIZE_BYTES
    end = start + int.from_bytes(view[len(HEADER) : start], "little")
    return view[end + len(pickle.POP) :], view[start:end]


class _LayoutDiffers(Exception):
    """A record class has changed since the value was written, or its layout was not stored."""


class _CheckingUnpickler(pickle.Unpickler):
    """The fast unpickler, which gives up at the first class whose instances it might misread."""

    __slots__ = ("layouts",)
    layouts: Layouts

    def find_class(self, module: str, name: str, /) -> Any:
        found = super().find_class(module, name)
        record = record_class(found)
        if record and record.layout != self.layouts.get(f"{module}:{name}"):
            raise _LayoutDiffers
        return found


class _Buffer:
    """A file whose reads are views, where `BytesIO` would copy the whole pickle once more."""

    __slots__ = ("_rest",)

    def __init__(self, view: memoryview) -> None:
        self._rest = view

    def peek(self, size: int) -> Any:
        return self._rest

    def read(self, size: int) -> Any:
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken

    def readline(self) -> bytes:
        raise pickle.UnpicklingError("the pickle is cut short")  # `peek` has shown all there is
