"""Reads a stored value into an outline: what its pickle would build, with nothing built.

`pickle.Unpickler` will not do, even with its `find_class` replaced: it hashes keys, which takes
for ever on tuples that share their parts, and allocates whatever sizes a pickle declares. Here
nothing is imported, called or hashed, and time and memory are linear in the opcodes read.
"""

import pickletools
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import length_hint
from typing import Any

import msgspec

from perdure._base.values import decode
from perdure.storage.schema.values import ERROR, LIST, NONE, PICKLE, PLAIN, ErrorInfo


@dataclass(eq=False, slots=True)
class Name:
    """A reference to a class or a function, which is not imported."""

    module: str
    name: str


@dataclass(eq=False, slots=True)
class Group:
    """A builtin container. Any other outline is a scalar, a `Name` or an `Instance`."""

    kind: type
    items: list[Any] = field(default_factory=list)
    pairs: list[tuple[Any, Any]] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class Instance:
    """An object as its pickle describes it: a call of `maker`, then its items and state."""

    maker: Any
    arguments: list[Any]
    keywords: list[tuple[Any, Any]] = field(default_factory=list)
    items: list[Any] = field(default_factory=list)
    pairs: list[tuple[Any, Any]] = field(default_factory=list)
    state: Any = None


class TooManyParts(ValueError):
    """The value has more parts than the caller is willing to read."""


def outline(encoded: bytes, most_parts: int) -> Any:
    """The outline of a stored value.

    Raises `ValueError` if `encoded` is malformed, or `TooManyParts` after `most_parts` opcodes.
    """
    try:
        return _read(encoded, iter(range(most_parts)))
    except (AttributeError, LookupError, RecursionError, TypeError, msgspec.DecodeError) as error:
        raise ValueError("the value is malformed") from error


def _read(encoded: bytes, budget: Iterator[int]) -> Any:
    _spend(budget)
    if encoded.startswith(PICKLE):
        machine = _PickleMachine()
        for opcode, argument, _ in pickletools.genops(encoded[1:]):
            _spend(budget)
            machine.execute(opcode.name, argument)
        return machine.stack.pop()
    if encoded.startswith(LIST):
        items = msgspec.msgpack.decode(encoded[1:], type=list[bytes])
        if len(items) > length_hint(budget):  # no need to spend it all to find that out
            raise TooManyParts("the value has too many parts")
        return Group(list, [_read(item, budget) for item in items])
    if encoded.startswith(ERROR):
        error = msgspec.msgpack.decode(encoded[1:], type=ErrorInfo)
        return Instance(Name("perdure", "ErrorInfo"), [error.type, error.message])
    if encoded[:1] not in (NONE, PLAIN):
        raise ValueError("the value has an unknown codec")
    return _from_data(decode(encoded))


def _spend(budget: Iterator[int]) -> None:
    """Count one part against the budget."""
    if next(budget, None) is None:
        raise TooManyParts("the value has too many parts")


def _from_data(data: Any) -> Any:
    """The outline of a value that is stored as plain data rather than as a pickle."""
    if isinstance(data, dict):
        return Group(dict, pairs=[(_from_data(k), _from_data(v)) for k, v in data.items()])
    if isinstance(data, list | tuple):
        return Group(list, [_from_data(item) for item in data])
    return data


_SCALARS = {
    *("BININT", "BININT1", "BININT2", "LONG1", "LONG4", "BINFLOAT", "NONE"),
    *("SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8"),
    *("SHORT_BINBYTES", "BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
_EMPTY = {"EMPTY_LIST": list, "EMPTY_TUPLE": tuple, "EMPTY_DICT": dict, "EMPTY_SET": set}


class _PickleMachine:
    """Pickle's stack machine, for the opcodes that protocol 5 writes."""

    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: list[Any] = []

    def execute(self, opcode: str, argument: Any) -> None:
        if opcode in _SCALARS:
            self.stack.append(argument)
        elif opcode == "MEMOIZE":
            self._memo.append(self.stack[-1])
        elif opcode == "MARK":
            self._marks.append(len(self.stack))
        elif opcode in ("APPEND", "APPENDS", "ADDITEMS"):
            items = self._pop(1 if opcode == "APPEND" else None)
            self.stack[-1].items += items
        elif opcode in ("SETITEM", "SETITEMS"):
            items = self._pop(2 if opcode == "SETITEM" else None)
            self.stack[-1].pairs += zip(items[::2], items[1::2], strict=True)
        elif opcode == "BUILD":
            state = self.stack.pop()
            self.stack[-1].state = state
        elif opcode in ("POP", "POP_MARK"):
            self._pop(1 if opcode == "POP" else None)
        elif opcode not in ("PROTO", "FRAME", "STOP", "READONLY_BUFFER"):
            self.stack.append(self._make(opcode, argument))

    def _make(self, opcode: str, argument: Any) -> Any:
        """The outline that an opcode pushes on the stack."""
        match opcode:
            case "BINGET" | "LONG_BINGET":
                return self._memo[argument]
            case "EMPTY_LIST" | "EMPTY_TUPLE" | "EMPTY_DICT" | "EMPTY_SET":
                return Group(_EMPTY[opcode])
            case "NEWTRUE" | "NEWFALSE":
                return opcode == "NEWTRUE"
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return Group(tuple, self._pop(int(opcode[-1])))
            case "TUPLE" | "FROZENSET":
                return Group(tuple if opcode == "TUPLE" else frozenset, self._pop(None))
            case "STACK_GLOBAL":
                match self._pop(2):
                    case [str(module), str(name)]:
                        return Name(module, name)
            case "REDUCE" | "NEWOBJ":
                maker, arguments = self._pop(2)
                return Instance(maker, arguments.items)
            case "NEWOBJ_EX":
                maker, arguments, keywords = self._pop(3)
                return Instance(maker, arguments.items, keywords.pairs)
        raise ValueError(f"the value's pickle has a stray {opcode}")

    def _pop(self, count: int | None) -> list[Any]:
        """The top `count` items, or else all those above the latest mark."""
        first = self._marks.pop() if count is None else len(self.stack) - count
        if first < 0:
            raise ValueError("the value's pickle is cut short")
        items = self.stack[first:]
        del self.stack[first:]
        return items
