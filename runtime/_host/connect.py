"""Making calls on a directory without ever running its steps."""

import os

from perdure._client.client import Client
from perdure._client.registry import Registry
from perdure._host.owner import OwnerConfig
from perdure._host.transport import DirectoryTransport
from perdure.actors.protocol.options import Options
from perdure.storage.backends.lmdb.directory import Directory
from perdure.storage.exports import public
from perdure.storage.schema.records import Hooks


@public
def connect(path: str | os.PathLike[str]) -> Client:
    """The calls of an `ActorSystem`, from a process that never runs a step.

    With no owner alive it answers its own calls, and gives way as soon as a system opens `path`.
    """
    transport = DirectoryTransport(Directory(path), OwnerConfig(Options(passive=True), {}))
    return Client(transport, Registry(None), Hooks())
