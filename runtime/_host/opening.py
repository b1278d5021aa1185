"""Opens the transport that a store's location calls for."""

from collections.abc import Iterable

from perdure._host.owner import OwnerConfig
from perdure._host.transport import DirectoryTransport, HostTransport
from perdure.actors.protocol.commands import Register
from perdure.storage.backends.lmdb.directory import Directory
from perdure.storage.backends.locations import Location, locate


def open_transport(
    location: Location, config: OwnerConfig, code: Iterable[Register] = ()
) -> HostTransport:
    if isinstance(place := locate(location), Directory):
        return DirectoryTransport(place, config, code)
    from perdure._host.cluster.transport import ClusterTransport  # which needs psycopg

    return ClusterTransport(place, config, code)
