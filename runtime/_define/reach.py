"""Finds the workflow functions and activities that code refers to, which spares registering."""

import contextlib
import dis
import sys
from collections.abc import Collection, Iterable, Iterator
from functools import cache, partial
from itertools import pairwise
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, cast

from perdure._define.functions import ActivityDefinition, Call, Definition, OwnUndo, definition_of

# A table of tools is small, and data is not worth going through.
LARGEST_CONTAINER = 1_000
STARTING = {"spawn", "call"}


class Reach(NamedTuple):
    """The definitions that some code refers to, and those of them that it starts as runs."""

    used: list[Definition]
    started: list[Definition]
    functions: list[FunctionType]  # all that were gone through


def reachable(roots: Collection[object]) -> Reach:
    """Follows variables, default values, modules' attributes, classes and small containers.

    It does not go into code that runs as a child, nor into libraries other than the roots'.
    """
    reach = Reach([], [], [])
    if not Definition.any_made:
        return reach
    pending: list[object] = [
        root.fn if isinstance(root, Definition | OwnUndo) else root for root in roots
    ]
    pending += [root.undo for root in roots if isinstance(root, ActivityDefinition)]
    packages = {_package_of(root) for root in pending}
    seen: dict[int, object] = {}  # which also keeps each alive, so that no id comes twice
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, Call):
            reach.started.append(value._definition)
            pending.append(value._definition)
        elif isinstance(value, Definition):
            reach.used.append(value)
            if value.has_own_run:
                reach.started.append(value)
            else:
                pending += value.code
        elif (definition := definition_of(value)) is not None:
            pending.append(definition)
        else:
            if type(value) is FunctionType and _is_users(value, packages):
                reach.functions.append(value)
            pending += _parts(value, packages)
    return reach


def patch_names(roots: Collection[object]) -> frozenset[str]:
    """What the code passes to `patched`, where that is a literal or a module's constant."""
    names: list[object] = []
    for function in reachable(roots).functions:
        for code in _codes_in(function):
            if "patched" in code.co_names:
                loads = (each for each in dis.get_instructions(code) if "LOAD" in each.opname)
                for method, argument in pairwise(loads):
                    if method.argval == "patched" and argument.opname == "LOAD_GLOBAL":
                        names.append(function.__globals__.get(argument.argval))
                    elif method.argval == "patched" and argument.opname == "LOAD_CONST":
                        names.append(argument.argval)
    return frozenset(name for name in names if type(name) is str)


def _codes_in(function: FunctionType) -> list[CodeType]:
    """Its code, and that of the functions inside it."""
    codes = [function.__code__]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return codes


def _parts(value: object, packages: set[str]) -> Iterable[object]:
    kind = type(value)
    if kind is FunctionType:
        return _variables(cast(FunctionType, value), packages)
    if kind in (dict, list, tuple, set, frozenset):
        items = cast(Collection[object], value.values() if isinstance(value, dict) else value)
        return list(items) if len(items) <= LARGEST_CONTAINER else ()
    if kind is partial:
        bound = cast(partial[Any], value)
        return bound.func, bound.args, bound.keywords
    if kind in (MethodType, staticmethod, classmethod):
        return getattr(value, "__func__", None), getattr(value, "__self__", None)
    if issubclass(kind, type):
        owner = cast(type, value)
        return [*vars(owner).values(), *owner.__bases__] if _is_users(owner, packages) else ()
    if _is_users(kind, packages):
        with contextlib.suppress(AttributeError):
            return kind, object.__getattribute__(value, "__dict__")
    return ()


def _variables(function: FunctionType, packages: set[str]) -> Iterator[object]:
    variables = []
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it is not assigned yet
            variables.append((name, cell.cell_contents))
    if not _is_users(function, packages):  # a library's decorator holds the user's function so
        yield from (value for _, value in variables)
        return
    yield from (function.__defaults__, function.__kwdefaults__)
    codes = _codes_in(function)
    names = {name for code in codes for name in code.co_names}
    for scope in (scopes := [function.__globals__]):
        for name in sorted(names & scope.keys()):
            if type(value := scope[name]) is not ModuleType:
                variables.append((name, value))
            elif all(vars(value) is not known for known in scopes):
                scopes.append(vars(value))
    started = set().union(*map(_started_names, codes)) if names & STARTING else ()
    for name, value in variables:
        definition = definition_of(value) if name in started else None
        yield value if definition is None else Call(definition, None)


def _started_names(code: CodeType) -> set[str]:
    """The names that the code has just before `.bind`, or just after `spawn(` or `call(`."""
    loaded = [each.argval for each in dis.get_instructions(code) if each.opname.startswith("LOAD")]
    pairs = list(pairwise(name for name in loaded if isinstance(name, str)))
    return {a for a, b in pairs if b == "bind"} | {b for a, b in pairs if a in STARTING}


def _package_of(value: object) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]


def _is_users(definition: type | FunctionType, packages: set[str]) -> bool:
    package = _package_of(definition)
    if package == "perdure" or package in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package in packages or not file.startswith(_library_folders())


@cache
def _library_folders() -> tuple[str, ...]:
    import sysconfig  # which a host of graphs alone does without

    return sysconfig.get_path("purelib"), sysconfig.get_path("platlib")
