"""Shows a stored value as text, without importing or calling anything that its pickle names."""

import io
import pickle
import pprint
from typing import Any

import msgspec

from perdure._values import decode
from perdure.storage.values import LIST, PICKLE

LARGEST_PREVIEWED = 2**20

# Classes of the standard library that only hold data, and are safe to build from any arguments.
INERT = {
    "builtins": {"complex", "set", "frozenset", "slice", "range"},
    "collections": {"OrderedDict", "deque"},
    "datetime": {"date", "time", "datetime", "timedelta", "timezone"},
    "decimal": {"Decimal"},
    "uuid": {"UUID"},
}


def preview(encoded: bytes, limit: int) -> str:
    if len(encoded) > LARGEST_PREVIEWED:
        return f"<a value of {len(encoded):,} bytes>"
    try:
        text = pprint.pformat(_outline(encoded), width=100, sort_dicts=False, compact=True)
    except Exception:
        return f"<a value of {len(encoded):,} bytes that only its own code can read>"
    return text if len(text) <= limit else text[:limit] + "…"


def _outline(encoded: bytes) -> Any:
    if encoded.startswith(LIST):
        return [_outline(item) for item in msgspec.msgpack.decode(encoded[1:])]
    if encoded.startswith(PICKLE):
        return _Outliner(io.BytesIO(encoded[1:])).load()
    return decode(encoded)


class _Outliner(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name in INERT.get(module, ()):
            return super().find_class(module, name)
        return _StandInClass(name, (_StandIn,), {})


class _StandInClass(type):
    def __repr__(cls) -> str:
        return cls.__name__


class _StandIn:
    """Takes the place of any other class or function, and notes what it is given."""

    parts: list[str]

    def __new__(cls, *arguments: object, **keywords: object) -> "_StandIn":
        self = super().__new__(cls)
        self.parts = [*map(repr, arguments)]
        self.__setstate__(keywords)
        return self

    def __setstate__(self, state: object) -> None:
        if isinstance(state, tuple) and all(isinstance(part, dict | None) for part in state):
            state = {name: value for part in state for name, value in (part or {}).items()}
        if isinstance(state, dict):
            self.parts += [f"{name}={value!r}" for name, value in state.items()]
        else:
            self.append(state)

    def __setitem__(self, key: object, value: object) -> None:
        self.parts.append(f"{key!r}: {value!r}")

    def append(self, item: object) -> None:
        self.parts.append(repr(item))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(self.parts)})"
