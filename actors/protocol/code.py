"""A workflow's code, as the engine knows it: which functions there are, and where each runs."""

from typing import Any

from msgspec import Struct

# Users' names cannot hold a NUL, so these never collide with them.
ON_FINISH = "\0on_finish"
UNDO = "\0undo:"
CALL_UNDO = "\0undo call:"  # no workflow has this function: the task names the activity
# The host's purge hooks are registered as the functions of this workflow.
HOOKS, RUNNER, RELEASE = "\0purge", "purge_runner", "gate_release"
KEY_QUEUE = "\0key:"  # begins the name of a queue in which steps take turns at a KV key


class QueueSpec(Struct, frozen=True, array_like=True):
    """A `Queue`, as the engine knows it."""

    name: str
    concurrency: int | None
    rate: int | None
    per: float
    by_account: bool = False


def key_queue(name: str) -> QueueSpec:
    return QueueSpec(name, 1, None, 0.0, by_account=True)


class FunctionSpec(Struct, frozen=True, array_like=True):
    """How and where one function of a workflow is run."""

    executor: str
    is_async: bool
    duration_key: str
    queue: QueueSpec | None = None
    replayed: bool = False  # it is a workflow function


class Code(Struct, array_like=True):
    """How to run a workflow's functions. The engine never looks inside the last two fields."""

    workflow: str
    functions: dict[str, FunctionSpec]
    shipment: bytes  # for executors in other processes
    live: Any = None  # for executors in this one
