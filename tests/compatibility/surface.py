"""Writes `surface.json`: `python -m tests.compatibility.surface`, at commit 28c3fd9.

It lists the public classes, functions and methods with their parameters, and the commands with
their flags. Later releases may add to that, so the file is never written again.
"""

import enum
import inspect
import json
from pathlib import Path

import click

from perdure._cli.main import perdure as command_line
from perdure.testing import SimulatedSystem
from tests.compatibility.released_store import handles, public_names

RELEASED = Path(__file__).with_suffix(".json")

# Only Perdure makes these, from private parts.
NOT_CONSTRUCTED = """
    Client CompletionFences Context EffectsHandle ExecutorHost PurgeJob PurgeQueue Run StoredValue
    TaskExecutor
"""
PROTOCOL_METHODS = ("__enter__", "__exit__", "__class_getitem__")


def parameters(function, skip=0):
    """Each as "name kind", or "name kind default"."""
    described = []
    for parameter in list(inspect.signature(function).parameters.values())[skip:]:
        words = [parameter.name, parameter.kind.name.lower()]
        if parameter.default is not parameter.empty:
            words.append("unset" if type(parameter.default) is object else repr(parameter.default))
        described.append(" ".join(words))
    return described


def members(prefix, cls):
    for name in dir(cls):
        inherited = any(hasattr(base, name) for base in (Exception, str))
        if inherited or (name.startswith("_") and name not in PROTOCOL_METHODS):
            continue
        member = getattr(cls, name)
        if name.startswith("_") or not (inspect.isfunction(member) or inspect.ismethod(member)):
            yield f"{prefix}.{name}", {"is": "attribute"}
        else:
            kind = "coroutine" if inspect.iscoroutinefunction(member) else "function"
            skip = inspect.isfunction(inspect.getattr_static(cls, name))
            yield f"{prefix}.{name}", {"is": kind, "parameters": parameters(member, skip)}


def api():
    found, public = {}, public_names()
    for name, thing in public.items():
        if not callable(thing):
            found[name] = {"is": thing}
        elif not isinstance(thing, type):
            found[name] = {"is": "function", "parameters": parameters(thing)}
        elif issubclass(thing, enum.Enum):
            found |= {f"{name}.{member.name}": {"is": member.value} for member in thing}
        else:
            bases = [
                base.__name__
                for base in thing.__mro__[1:-1]
                if base.__module__ == "builtins" or public.get(base.__name__) is base
            ]
            found[name] = {"is": "class", "bases": bases}
            takes_any = issubclass(thing, Exception) and not inspect.isfunction(thing.__init__)
            if name not in NOT_CONSTRUCTED.split() and not takes_any:
                found[name]["parameters"] = parameters(thing)
            found |= members(name, thing)
    with SimulatedSystem() as system:
        for way, handle in handles(system).items():
            found |= members(way, type(handle))
    return found


def commands(command=command_line, path="perdure"):
    """Each command's arguments in order, and each of its flags."""
    found = {path: {"arguments": []}}
    for parameter in command.params:
        info = parameter.to_info_dict()
        takes = "nothing" if info.get("is_flag") else parameter.nargs
        about = {"takes": takes, "required": parameter.required, "repeats": parameter.multiple}
        if isinstance(parameter.default, str | int | float) and not info.get("is_flag"):
            about["default"] = parameter.default
        if parameter.envvar:
            about["variable"] = parameter.envvar
        if isinstance(parameter, click.Argument):
            found[path]["arguments"].append(about)
        else:
            found |= {f"{path} {flag}": about for flag in parameter.opts}
    for name, inner in getattr(command, "commands", {}).items():
        found |= commands(inner, f"{path} {name}")
    return found


def _as_lines(entries):
    return ",\n".join(f"  {json.dumps(name)}: {json.dumps(it)}" for name, it in entries.items())


if __name__ == "__main__":
    parts = {"api": api(), "commands": commands()}
    text = ",\n".join(f'"{name}": {{\n{_as_lines(part)}\n}}' for name, part in parts.items())
    RELEASED.write_text(f"{{\n{text}\n}}\n")
