"""Making calls on a store without ever running its steps."""

from perdure._client.client import Client
from perdure._client.registry import Registry
from perdure._host.config import OwnerConfig
from perdure._host.opening import open_transport
from perdure.actors.protocol.options import Options
from perdure.storage.backends.locations import Location
from perdure.storage.exports import public
from perdure.storage.schema.records import Hooks


@public
def connect(path: Location) -> Client:
    """The calls of an `ActorSystem`, from a process that never runs a step.

    It creates the store if there is none, and takes workflows by object or by name. With no owner
    alive it answers its own calls, and gives way as soon as a system opens `path`.
    """
    transport = open_transport(path, OwnerConfig(Options(passive=True), {}))
    return Client(transport, Registry(None), Hooks())
