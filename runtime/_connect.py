"""Making calls on a directory without ever running its steps."""

import os

from perdure._client.client import Client
from perdure._client.registry import Registry
from perdure._host.owner import Owner
from perdure.actors.engine import Options
from perdure.storage.directory import Directory
from perdure.storage.records import Hooks


def connect(path: str | os.PathLike[str]) -> Client:
    """The calls of an `ActorSystem`, from a process that never runs a step."""
    return Client(Owner(Directory(path), {}, Options(passive=True), ()), Registry(None), Hooks())
