"""Keeps loadable the pickles that name a module which has since moved.

A pickle names each class by its module, and users keep pickles in their own stores too. So each old
path still imports. Public classes pickle as `perdure.Name`, and need no entry when they move.
"""

import importlib
import sys
from types import ModuleType

# Under `perdure.`: an old module, and the one that holds its definitions now.
MOVED = {
    "_connect": "_host.connect",
    "_dashboard": "_ui.dashboard",
    "_endings": "_define.endings",
    "_errors": "_base.errors",
    "_graph": "_define.graph",
    "_policies": "_define.policies",
    "_purge_order": "_define.purge_order",
    "_ray.executor": "_executors.ray.executor",
    "_remote.executor": "_executors.remote.executor",
    "_system": "_host.system",
    "_testing.prospects": "_testing.deadlock",
    "_values": "_base.values",
    "_worker.library": "_worker.code_loader",
    "_workflow": "_define.workflow",
    "actors.catalog": "actors.protocol.code",
    "actors.errors": "actors.protocol.errors",
    "actors.views": "actors.protocol.views",
    "storage.events": "storage.schema.events",
    "storage.graph": "storage.schema.graph",
    "storage.values": "storage.schema.values",
}


class _MovedModule(ModuleType):
    """Imports the new module only when a class is asked for."""

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):  # tools that go through `sys.modules` must set nothing off
            raise AttributeError(name)
        new = MOVED[self.__name__.removeprefix("perdure.")]
        return getattr(importlib.import_module(f"perdure.{new}"), name)


def install() -> None:
    for old in MOVED:
        sys.modules[f"perdure.{old}"] = _MovedModule(f"perdure.{old}")
    for package in ("perdure._ray", "perdure._remote"):
        sys.modules[package] = ModuleType(package)
        sys.modules[package].__path__ = []
