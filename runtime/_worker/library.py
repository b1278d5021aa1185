"""A worker's copy of the host's code, with a `__main__` that fetches what it lacks."""

import os
import pickle
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import msgspec
from msgspec import Struct

from perdure._step.runner import MissingCode, Program


class Shipment(Struct, array_like=True):
    search_path: list[bytes]
    worker_init: bytes
    program: bytes


def main_globals() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def restore_class(cls: Any, state: tuple[Any, Any, str, dict[str, dict[str, Any]]]) -> None:
    """Give a class that came by value what cloudpickle drops, and plain pickles need."""
    set_state, own_state, qualified_name, members = state
    set_state(cls, own_state)
    cls.__qualname__ = qualified_name
    for name, attributes in members.items():
        vars(cls[name]).update(attributes)


class Library:
    """`fetch` gives the pickle of a name in the host's `__main__`, or None."""

    def __init__(self, fetch: Callable[[str], bytes | None]) -> None:
        self._fetch = fetch
        self._shipments: dict[str, bytes] = {}
        self._programs: dict[str, Program] = {}
        self._set_by_init: dict[str, Any] | None = None
        sys.modules["__main__"] = ModuleType("__main__")
        self._main = main_globals()
        self._main["__getattr__"] = self._look_up

    def receive(self, workflow: str, shipment: bytes) -> None:
        self._shipments[workflow] = shipment
        self._programs.pop(workflow, None)

    def is_loaded(self, workflow: str) -> bool:
        return workflow in self._programs

    def load(self, workflow: str) -> Program:
        if workflow not in self._programs:
            shipment = msgspec.msgpack.decode(self._shipments[workflow], type=Shipment)
            known = set(sys.path)
            sys.path += [p for p in map(os.fsdecode, shipment.search_path) if p not in known]
            if self._set_by_init is None:
                self._initialise(_unpack(workflow, shipment.worker_init))
            self._renew_classes()
            self._programs[workflow] = Program(*_unpack(workflow, shipment.program))
            self._main.update(self._set_by_init or {})
        return self._programs[workflow]

    def _initialise(self, worker_init: Callable[[], object] | None) -> None:
        before = dict(self._main)
        if worker_init is not None:
            worker_init()
        # Code brings the host's values of its globals, which must not undo what this has set up.
        referred_to = getattr(getattr(worker_init, "__code__", None), "co_names", ())
        self._set_by_init = {
            name: value
            for name, value in self._main.items()
            if (name not in before or before[name] is not value or name in referred_to)
            and not callable(value)
        }

    def _renew_classes(self) -> None:
        """New code may follow a class's redefinition, as when a notebook's cell runs again."""
        for name, value in list(self._main.items()):
            if isinstance(value, type) and value.__module__ == "__main__":
                self._import(name)

    def _look_up(self, name: str) -> Any:
        if name.startswith("__") or not self._import(name):
            raise AttributeError(f"the host's __main__ has no {name!r}")
        return self._main[name]

    def _import(self, name: str) -> bool:
        if (pickled := self._fetch(name)) is None:
            return False
        before = dict(self._main)
        value = pickle.loads(pickled)
        self._main.update(before, **{name: value})
        return True


def _unpack(workflow: str, pickled: bytes) -> Any:
    try:
        return pickle.loads(pickled)
    except Exception as error:
        raise MissingCode(
            f"a worker cannot load workflow {workflow!r} ({error!r}); fix it and register again"
        ) from error
