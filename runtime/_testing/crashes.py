"""Crashing an actor on purpose."""

from perdure._base import checks as check
from perdure._client.client import Client
from perdure.actors.protocol import commands


def crash_actor(system: Client, name: str) -> None:
    """Crash `"fences"`, `"purges"` or `"run/<id>"`, and return once the actor is back."""
    system._port.perform(commands.CrashActor(check.typed("name", name, str)))
