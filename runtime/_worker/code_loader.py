"""A worker's copy of the host's code, with a `__main__` that fetches what it lacks."""

import contextlib
import importlib
import os
import pickle
import sys
from collections.abc import Callable
from contextvars import ContextVar
from types import FunctionType, ModuleType
from typing import Any, TypeAlias

import msgspec
from msgspec import Struct

from perdure._base.errors import MissingCode
from perdure._step.ambient import WorkingDirectory
from perdure._step.current import Process
from perdure._step.program import Program
from perdure._worker import logs
from perdure._worker.sources import SourceCheck, Sources

Globals: TypeAlias = dict[str, Any]

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"

# Of the globals that a function of `__main__` arrives with, it picks those that may be set.
_screen: ContextVar[Callable[[Globals], Globals]] = ContextVar("screen", default=dict)


class Shipment(Struct, array_like=True):
    """A workflow's code, packed for a worker. Earlier releases send only the first three fields."""

    search_path: list[bytes]
    worker_init: bytes
    program: bytes
    python: str | None = None  # the minor version that packed it, and that alone can load it
    sources: Sources = {}


class UnsendableClass(ImportError):
    """The host's answer in place of a class. Pickle would drop the text of an `AttributeError`."""


def main_globals() -> Globals:
    return vars(sys.modules["__main__"])


def restore_function(function: FunctionType, state: tuple[Any, tuple[Any, Globals]]) -> None:
    set_state, (attributes, slots) = state
    set_state(function, (attributes, slots | {"__globals__": _screen.get()(slots["__globals__"])}))


def restore_class(cls: Any, state: tuple[Any, ...]) -> None:
    """Give a class that came by value what cloudpickle drops, and plain pickles need."""
    set_state, own_state, qualified_name, members, *_ = state
    set_state(cls, own_state)
    cls.__qualname__ = qualified_name
    for name, attributes in members.items():
        vars(cls[name]).update(attributes)


class CodeLoader:
    """`fetch` gives the pickle of a name in the host's `__main__`, or None.

    Code brings the host's values of the globals that it uses. They replace those that came
    earlier, but never one that this worker has assigned, nor data that `worker_init` uses.
    """

    def __init__(self, fetch: Callable[[str], bytes | None]) -> None:
        Process.is_worker = True
        self._fetch = fetch
        self._shipments: dict[str, bytes] = {}
        self._programs: dict[str, Program] = {}
        self._replaceable: Globals = {}
        self._directory: WorkingDirectory | None = None  # set once `worker_init` has run
        self._source_check = SourceCheck()
        sys.meta_path.insert(0, self._source_check)
        sys.modules["__main__"] = ModuleType("__main__")
        self._main = main_globals()
        self._main["__getattr__"] = self._look_up

    def receive(self, workflow: str, shipment: bytes) -> None:
        self._shipments[workflow] = shipment
        self._programs.pop(workflow, None)

    def load(self, workflow: str) -> Program:
        if workflow not in self._programs:
            shipment = msgspec.msgpack.decode(self._shipments[workflow], type=Shipment)
            if shipment.python not in (None, PYTHON):
                raise MissingCode(
                    f"workflow {workflow!r} was packed by Python {shipment.python}, and the worker "
                    f"runs Python {PYTHON}; register it from a process on Python {PYTHON}"
                )
            self._source_check.expected |= shipment.sources
            known = set(sys.path)
            sys.path += [p for p in map(os.fsdecode, shipment.search_path) if p not in known]
            importlib.invalidate_caches()  # a module that was missing may have been written since
            if self._directory is None:
                self._initialise(self._unpack(workflow, shipment.worker_init))
            self._renew_classes()
            functions, around_step, extras = self._unpack(workflow, shipment.program)
            self._programs[workflow] = Program(functions, around_step, extras, self._directory)
        return self._programs[workflow]

    def _initialise(self, worker_init: Callable[[], object] | None) -> None:
        if worker_init is not None:
            worker_init()
        self._directory = WorkingDirectory()
        self._replaceable = {
            name: value
            for name, value in self._replaceable.items()
            if isinstance(value, type | FunctionType)
        }

    def _unpack(self, workflow: str, pickled: bytes) -> Any:
        try:
            with logs.routing_kept():
                return _loads(pickled, self._missing_or_replaceable)
        except MissingCode:
            raise
        except Exception as error:
            raise MissingCode(
                f"a worker cannot load workflow {workflow!r} ({error!r}); fix it and register again"
            ) from error

    def _renew_classes(self) -> None:
        """New code may follow a class's redefinition, as when a notebook's cell runs again."""
        for name, value in list(self._replaceable.items()):
            if isinstance(value, type) and value.__module__ == "__main__":
                with contextlib.suppress(UnsendableClass):
                    self._import(name)

    def _look_up(self, name: str) -> Any:
        if name.startswith("__") or not self._import(name):
            raise AttributeError(f"the host's __main__ has no {name!r}")
        return self._main[name]

    def _import(self, name: str) -> bool:
        if (pickled := self._fetch(name)) is None:
            return False
        if isinstance(value := _loads(pickled, self._missing), UnsendableClass):
            raise value
        self._main.update(self._missing_or_replaceable({name: value}))
        return True

    def _missing(self, arriving: Globals) -> Globals:
        admitted = {name: value for name, value in arriving.items() if name not in self._main}
        self._replaceable |= admitted
        return admitted

    def _missing_or_replaceable(self, arriving: Globals) -> Globals:
        main, came = self._main, self._replaceable
        admitted = {
            name: value
            for name, value in arriving.items()
            if name not in main or (name in came and main[name] is came[name])
        }
        self._replaceable |= admitted
        return admitted


def _loads(pickled: bytes, screen: Callable[[Globals], Globals]) -> Any:
    outside = _screen.set(screen)
    try:
        return pickle.loads(pickled)
    finally:
        _screen.reset(outside)
