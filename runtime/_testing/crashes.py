"""Crashing an actor on purpose."""

from perdure import _checks as check
from perdure._client.client import Client
from perdure.actors import calls


def crash_actor(system: Client, name: str) -> None:
    """Crash `"fences"`, `"purges"` or `"run/<id>"`, and return once the actor is back."""
    system._port.perform(calls.CrashActor(check.typed("name", name, str)))
