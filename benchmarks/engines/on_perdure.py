"""Perdure, with its defaults."""

import os
from collections.abc import Iterable
from importlib import import_module
from typing import Any

from benchmarks import workflows
from benchmarks.engines import Engine
from perdure import ActorSystem, Run


class Perdure(Engine):
    def __init__(self, directory: str) -> None:
        self._store = os.path.join(directory, "store")
        self.system = ActorSystem(self._store, workflows.FIXED.values())

    def define(self, shape: str, value: Any) -> None:
        self.system.register(_workflow(shape, value))

    def start(self, shape: str, value: Any) -> Run:
        return self.system.start(_workflow(shape, value), value)

    def start_many(self, shape: str, values: Iterable[Any]) -> list[Run]:
        return self.system.start_many(_workflow(shape, None), list(values))

    def result(self, handle: Run) -> Any:
        return handle.result()

    def id_of(self, handle: Run) -> str:
        return handle.id

    def find(self, id: str) -> Run:
        return self.system.run(id)

    def stored_bytes(self) -> int:
        # Blocks in use, since the file may be sparse. The journal never grows.
        return os.stat(os.path.join(self._store, "data.mdb")).st_blocks * 512

    def close(self) -> None:
        self.system.close()


def _workflow(shape: str, value: Any) -> Any:
    if shape in workflows.FIXED:
        return workflows.FIXED[shape]
    if shape in workflows.SIZED:
        return workflows.SIZED[shape](value)
    return getattr(import_module("benchmarks.functions"), shape)  # not part of the cold start
