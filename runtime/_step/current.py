"""The context variables that say what the running code belongs to."""

from contextvars import ContextVar
from hashlib import blake2b
from typing import Any

import msgspec

from perdure.actors.protocol import tasks

current_task: ContextVar[tasks.Task | None] = ContextVar("current_task", default=None)
# What `current()` gives.
current_context: ContextVar[Any] = ContextVar("current_context", default=None)
# The session of the step whose own code this is. Inside an activity or `once` it is None.
branch_scope: ContextVar[Any] = ContextVar("branch_scope", default=None)
# The key of the last durable call in this branch, which tells like calls of two branches apart.
last_call: ContextVar[str] = ContextVar("last_call", default="")


class DerivedKeys:
    """Gives the activities that are called inside another, or inside `once`, keys from its own."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._calls: dict[str, int] = {}

    def next(self, name: str) -> str:
        """Other services keep it, so no release may compute it differently."""
        calls = self._calls[name] = self._calls.get(name, 0) + 1
        identity = msgspec.msgpack.encode((self._key, name, calls))
        return blake2b(identity, digest_size=16).hexdigest()


inside_once: ContextVar[DerivedKeys | None] = ContextVar("inside_once", default=None)


class Process:
    """What this process is."""

    is_worker = False
