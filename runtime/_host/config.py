"""What a host's arguments say of how its engine is to run."""

from collections.abc import Mapping
from typing import NamedTuple

from perdure._executors.protocol import TaskExecutor
from perdure.actors.protocol.options import Options


class OwnerConfig(NamedTuple):
    """How a process runs the engine, should it come to own the store."""

    options: Options
    executors: Mapping[str, TaskExecutor]
    worker_init: bytes = b""  # pickled
