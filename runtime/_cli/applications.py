"""Loads the application that `serve` or `check` is given as MODULE:ATTRIBUTE."""

import importlib
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import click

import perdure
from perdure import PerdureError, Workflow
from perdure._base import checks as check
from perdure._cli.exits import Exit, Problem
from perdure._cli.invocation import Invocation
from perdure._define.functions import definition_of

if TYPE_CHECKING:
    from perdure import ActorSystem


def load(target: str | None) -> Any:
    """Import `MODULE:ATTRIBUTE`, looking in the current directory first."""
    if target is None:
        return None
    module, _, path = target.partition(":")
    is_dotted = all(name.isidentifier() for name in f"{module}.{path}".split("."))
    if not is_dotted or (module.endswith(".py") and os.path.isfile(module)):
        raise Problem(Exit.USAGE, f"{target!r} is not MODULE:ATTRIBUTE, such as shop.flows:orders")
    sys.path.insert(0, os.getcwd())
    found = call_users_code(f"cannot import {module}", importlib.import_module, module)
    workflows = {name: wf for name, wf in vars(found).items() if isinstance(wf, Workflow)}
    try:
        attribute = attrgetter(path)(found)
    except AttributeError as error:
        names = [name for name, value in vars(found).items() if _is_workflow(value)]
        known = f"; its workflows are {', '.join(names)}" if names else ""
        raise Problem(Exit.USAGE, f"{error}{known}") from None
    for name, workflow in workflows.items():  # or it would be called, to open a system
        if any(function.call is attribute for function in workflow._functions.values()):
            raise Problem(Exit.USAGE, f"{target} is a step; serve its workflow, {module}:{name}")
    return attribute


def open_system(invocation: Invocation, target: str | None, attribute: Any) -> "ActorSystem":
    """Open a system from a workflow, a list of them, or a function that returns one."""
    if target is None:
        if invocation.opener is None:
            context = click.get_current_context()
            raise click.UsageError("Missing argument 'MODULE:ATTRIBUTE'.", context)
        return _open_with(invocation, [])
    workflows = [attribute] if _is_workflow(attribute) else attribute
    if isinstance(workflows, list | tuple) and workflows:
        if all(map(_is_workflow, workflows)):
            return _open_with(invocation, workflows)
    elif callable(attribute):
        arguments = _arguments_for(attribute, invocation, target)
        system = call_users_code(f"{target} failed", attribute, *arguments)
        if isinstance(system, perdure.ActorSystem):
            return system
        raise Problem(Exit.USAGE, f"{target} returned {type(system).__name__}, not an ActorSystem")
    kinds = "a Workflow, a list of them, or a function that returns an ActorSystem"
    raise Problem(Exit.USAGE, f"{target} must be {kinds}")


def _open_with(invocation: Invocation, workflows: Sequence[Any]) -> "ActorSystem":
    store, opener = invocation.place(), invocation.opener
    if opener is None:
        return perdure.ActorSystem(store, workflows)
    system: ActorSystem = call_users_code("cannot open the system", opener, store, workflows)
    return system


def _is_workflow(value: object) -> bool:
    return isinstance(value, Workflow) or definition_of(value) is not None


def _arguments_for(opener: Callable[..., object], invocation: Invocation, target: str) -> list[Any]:
    """The store, if the user's function takes one and should get it; or else nothing."""
    parameter = next(iter(check.signature(opener).parameters.values()), None)
    if parameter is None or parameter.kind >= parameter.KEYWORD_ONLY:
        if invocation.dir is not None:
            raise Problem(
                Exit.USAGE, f"{target} has no parameter to take --dir; drop it or add one"
            )
        return []
    if parameter.default is parameter.empty or invocation.names_store:
        return [invocation.place()]
    return []


def call_users_code(what: str, function: Callable[..., Any], *arguments: object) -> Any:
    """Call `function`. What it raises becomes one line that names the file and the line."""
    try:
        return function(*arguments)
    except PerdureError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)[1:]
        places = [
            f" ({frame.filename}, line {frame.lineno})"
            for frame in frames
            if not frame.filename.startswith(("<", importlib.__file__))
        ]
        message = f"{what}: {type(error).__name__}: {error}{''.join(places[-1:])}"
        raise Problem(Exit.USAGE, message) from error
