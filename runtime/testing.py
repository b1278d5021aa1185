"""Tools for testing workflows."""

from perdure import _checks as check
from perdure._client.client import Client
from perdure._testing.direct import context
from perdure._testing.system import SimulatedSystem
from perdure.actors import calls

__all__ = ["SimulatedSystem", "context", "crash_actor"]


def crash_actor(system: Client, name: str) -> None:
    """Crash `"fences"`, `"purges"` or `"run/<id>"`, and return once the actor is back."""
    system._port.perform(calls.CrashActor(check.typed("name", name, str)))
