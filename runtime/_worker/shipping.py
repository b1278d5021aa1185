"""Packs a workflow's code for other processes. Code is shipped, and never stored."""

import abc
import contextlib
import enum
import functools
import inspect
import io
import marshal
import os
import pickle
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any, ForwardRef, get_args

import cloudpickle
import msgspec
from msgspec.structs import replace

from perdure._base.pydantic_models import complete_model, subscription, with_own_schema
from perdure._define.functions import (
    ActivityDefinition,
    Definition,
    OwnUndo,
    WorkflowDefinition,
    definition_of,
    find_by_name,
)
from perdure._define.graph import Function
from perdure._define.reach import reachable
from perdure._define.workflow import Workflow, without_code
from perdure._step.program import AroundStep, Extras, Program
from perdure._worker.code_loader import (
    PYTHON,
    Shipment,
    main_globals,
    restore_class,
    restore_function,
)
from perdure._worker.sources import LOADED, Sources
from perdure.actors.protocol.code import Code, FunctionSpec
from perdure.actors.protocol.errors import InvalidWorkflow


class Packer:
    """Builds the `Code` of workflows, for one host."""

    def __init__(
        self,
        stays_in_host: Callable[[str], bool],
        worker_init: Callable[[], object] | None = None,
        around_step: AroundStep | None = None,
    ) -> None:
        self._stays_in_host = stays_in_host  # of an executor's name
        self._worker_init = worker_init
        self._around_step = around_step

    def pack(self, workflow: str, functions: Mapping[str, Function], *, wrap: bool = True) -> Code:
        """Without `wrap`, the functions are run with no `around_step`."""
        calls = {key: function.call for key, function in functions.items()}
        around = self._around_step if wrap else None
        specs = {key: _spec(workflow, key, function) for key, function in functions.items()}
        local = {key for key, spec in specs.items() if self._stays_in_host(spec.executor)}
        used = reachable(calls.values()).used
        own = [call for call in calls.values() if isinstance(call, ActivityDefinition)]
        extras = Extras(
            {key: each.give_up_on for key, each in functions.items() if each.give_up_on},
            [each for each in {*own, *used} if isinstance(each, ActivityDefinition) and each.undo],
        )
        shipment = b""
        if len(local) < len(calls):
            shipment = self._ship(workflow, calls, local, around, extras, used)
        return Code(workflow, specs, shipment, Program(calls, around, extras))

    def with_sources(self, code: Code, sources: Sources) -> Code:
        """The same code, for other versions of the modules that it imports."""
        shipment = replace(msgspec.msgpack.decode(code.shipment, type=Shipment), sources=sources)
        return replace(code, shipment=msgspec.msgpack.encode(shipment))

    def _ship(
        self,
        workflow: str,
        calls: dict[str, Callable[..., Any]],
        local: Collection[str],
        around: AroundStep | None,
        extras: Extras,
        used: Collection[Definition],
    ) -> bytes:
        # A step that stays may still be named in another's `ctx.result`, whatever it holds.
        staying = {id(calls[key]): calls[key] for key in local}
        for other in used:  # nor is the code of a child needed in order to start it
            if other.has_own_run and other not in calls.values():
                staying |= {id(part): part for part in other.code}
        for key in calls.keys() - local:
            staying.pop(id(calls[key]), None)
        stubbed = {identity for identity, call in staying.items() if not _can_ship(call)}
        try:
            init, program = dumps(self._worker_init), dumps((calls, around, extras), stubbed)
        except _StructByValue as error:
            raise InvalidWorkflow(
                f"workflow {workflow!r} cannot be sent to a worker: {error}"
            ) from error
        except Exception as error:
            sent = (_function_of(call) for call in calls.values() if id(call) not in stubbed)
            culprit = _find_culprit([self._worker_init, around, *sent], stubbed)
            raise InvalidWorkflow(
                f"workflow {workflow!r} cannot be sent to a worker: {culprit} cannot be pickled "
                f"({error}); create it inside the step or in worker_init, move the step to an "
                'importable module, or use executor="threads"'
            ) from error
        sources = LOADED.read(set(map(_module_of, [self._worker_init, around, *calls.values()])))
        return msgspec.msgpack.encode(Shipment(search_path(), init, program, PYTHON, sources))


def search_path() -> list[bytes]:
    return [os.fsencode(os.path.abspath(entry)) for entry in sys.path]


def dumps(value: object, stubbed: Collection[int] = ()) -> bytes:
    file = io.BytesIO()
    _Pickler(file, stubbed).dump(value)  # type: ignore[no-untyped-call]
    return file.getvalue()


class _StructByValue(pickle.PicklingError):
    """It would arrive without its fields, and then let any data pass for valid."""


class _MainGlobals:
    """Loads as the globals of the worker's stand-in for the host's `__main__`."""

    def __reduce__(self) -> tuple[Any, ...]:
        package = main_globals().get("__package__")  # for relative imports, under `python -m`
        return main_globals, (), None, None, iter([("__package__", package)])


class _EndOfClass:
    """Comes last in the state of a class that goes by value, to tell the pickler so."""

    def __init__(self, cls: type) -> None:
        self.cls = cls


class _Pickler(cloudpickle.Pickler):
    """cloudpickle, mended where it would lose something that a step needs."""

    def __init__(self, file: io.BytesIO, stubbed: Collection[int]) -> None:
        super().__init__(file)  # type: ignore[no-untyped-call]
        self._stubbed = stubbed
        self._unfinished: set[int] = set()  # classes that will still be empty at this point
        # Functions of `__main__` share its globals in the worker too, whichever pickle has them.
        self.globals_ref[id(main_globals())] = _MainGlobals()

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Workflow):
            return without_code, (obj._graph(),)
        if isinstance(obj, Definition) and (wrapper := self._importable_wrapper(obj)):
            return getattr, (wrapper, "_definition")
        if id(obj) in self._stubbed:
            return object, ()
        if isinstance(obj, CodeType):  # cloudpickle drops the file's name, which tracebacks need
            return marshal.loads, (marshal.dumps(obj),)
        if isinstance(obj, _EndOfClass):
            self._unfinished.remove(id(obj.cls))
            return tuple, ()
        if sys.version_info >= (3, 14) and isinstance(obj, ForwardRef):  # it holds a whole scope
            return ForwardRef, (obj.__forward_arg__,)
        if isinstance(obj, type) and (again := subscription(obj)) and self._is_finished(again[1]):
            return again
        reduced = with_own_schema(obj) or self._cloudpickle(obj)
        if reduced is NotImplemented or len(reduced) < 6:  # it goes by name
            return reduced
        if isinstance(obj, FunctionType) and obj.__globals__ is main_globals():
            return *reduced[:2], (reduced[5], reduced[2]), None, None, restore_function
        if isinstance(obj, type) and issubclass(obj, msgspec.Struct):
            raise _StructByValue(f"move the msgspec.Struct {obj.__name__} to a module")
        if isinstance(obj, type):
            if complete_model(obj):
                reduced = self._cloudpickle(obj)
            members: Mapping[str, Any] = obj.__members__ if isinstance(obj, enum.EnumType) else {}
            attributes = {name: _own_attributes(member) for name, member in members.items()}
            own_state = reduced[2][0] | _lazy_annotations(obj), reduced[2][1]
            state = reduced[5], own_state, obj.__qualname__, attributes, _EndOfClass(obj)
            self._unfinished.add(id(obj))
            return reduced[0], _with_slots(obj, reduced[1]), state, None, None, restore_class
        return reduced

    def _importable_wrapper(self, definition: Definition) -> object:
        wrapper = find_by_name(definition.module, definition.qualname)
        goes_by_name = (
            definition_of(wrapper) is definition and self._cloudpickle(wrapper) is NotImplemented
        )
        return wrapper if goes_by_name else None

    def _cloudpickle(self, obj: Any) -> Any:
        reduce: Callable[[Any], Any] = super().reducer_override
        try:
            return reduce(obj)
        except Exception:  # it reads a function's annotations, which from Python 3.14 can raise
            if not isinstance(obj, FunctionType):
                raise
            return reduce(_with_readable_annotations(obj))

    def _is_finished(self, hint: Any) -> bool:
        """Whether every class in a type hint will be whole by now, so that a model can use it."""
        if isinstance(hint, type) and (again := subscription(hint)):
            parts = again[1]
        else:
            parts = hint if isinstance(hint, tuple | list) else get_args(hint)
        return id(hint) not in self._unfinished and all(map(self._is_finished, parts))


def _annotations(owner: Any) -> dict[str, Any]:
    """The annotations' values; or their text, if one of them cannot be evaluated."""
    try:
        return inspect.get_annotations(owner)
    except Exception:
        if sys.version_info >= (3, 14):
            import annotationlib

            return annotationlib.get_annotations(owner, format=annotationlib.Format.STRING)
        raise


def _lazy_annotations(cls: type) -> dict[str, Any]:
    """The attribute that stands in for a class's lazy annotations, which cloudpickle drops."""
    return {"__annotations__": _annotations(cls)} if vars(cls).get("__annotate_func__") else {}


def _with_readable_annotations(function: FunctionType) -> FunctionType:
    copy = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    for name in ("name", "qualname", "module", "doc", "defaults", "kwdefaults", "dict"):
        setattr(copy, f"__{name}__", getattr(function, f"__{name}__"))
    copy.__annotations__ = _annotations(function)
    return copy


def _function_of(call: Any) -> Any:
    """The user's own function, where a step stands for a decorated one."""
    return call.fn if isinstance(call, Definition | OwnUndo) else call


def _module_of(call: object) -> str:
    call = _function_of(call)
    while isinstance(call, functools.partial):
        call = call.func
    return getattr(call, "__module__", None) or ""


def _with_slots(cls: type, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """cloudpickle makes a class without its slots, whose instances would then pickle wrongly."""
    slots = vars(cls).get("__slots__")
    if not slots or type(cls) not in (type, abc.ABCMeta):  # other metaclasses make their own
        return arguments
    metaclass, name, bases, namespace, *rest = arguments
    return metaclass, name, bases, namespace | {"__slots__": slots}, *rest


def _own_attributes(member: object) -> dict[str, Any]:
    return {name: value for name, value in vars(member).items() if not name.endswith("_")}


def _spec(workflow: str, key: str, function: Function) -> FunctionSpec:
    call = _function_of(function.call)
    is_async = any(map(inspect.iscoroutinefunction, (call, type(call).__call__)))
    code = getattr(call, "__code__", None)
    duration_key = (
        f"{workflow}/{key if code is None else f'{code.co_qualname}:{code.co_firstlineno}'}"
    )
    return FunctionSpec(
        function.executor,
        is_async,
        duration_key,
        function.queue,
        isinstance(function.call, WorkflowDefinition),
    )


def _can_ship(value: object, stubbed: Collection[int] = ()) -> bool:
    try:
        dumps(value, stubbed)
    except Exception:
        return False
    return True


def _find_culprit(roots: list[Any], stubbed: Collection[int]) -> str:
    """Follow what cannot be pickled, through the variables of functions, to where it is held."""
    suspect = next((root for root in roots if not _can_ship(root, stubbed)), None)
    culprit, seen = repr(suspect), set()
    while isinstance(suspect, FunctionType):
        seen.add(id(suspect))
        variables = (pair for pair in _variables(suspect) if id(pair[1]) not in seen)
        found = next((pair for pair in variables if not _can_ship(pair[1], stubbed)), None)
        if found is None:
            break
        culprit, suspect = f"{found[0]!r}, which {suspect.__name__} uses,", found[1]
        suspect = _function_of(definition_of(suspect) or suspect)
    return culprit


def _variables(function: FunctionType) -> Iterator[tuple[str, object]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it is not assigned yet
            yield name, cell.cell_contents
    codes = [function.__code__]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        known = function.__globals__
        yield from ((name, known[name]) for name in code.co_names if name in known)
