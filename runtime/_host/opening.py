"""Opens the transport that a store's location calls for."""

import re
from collections.abc import Iterable

from perdure._host.config import OwnerConfig
from perdure._host.transport import DirectoryTransport, HostTransport
from perdure.actors.core import logs
from perdure.actors.protocol.commands import Register
from perdure.storage.backends.lmdb.directory import Directory
from perdure.storage.backends.locations import Location, locate

URL = r"(?i)([a-z][\w+.-]*)://"


def open_transport(
    location: Location, config: OwnerConfig, code: Iterable[Register] = ()
) -> HostTransport:
    if isinstance(place := locate(location), Directory):
        # A URL is a valid path too.
        if isinstance(location, str) and "://" in location and (url := re.match(URL, location)):
            logs.warning(
                "the store's %s:// URL is taken for a directory's path; only postgresql:// is a "
                "database",
                url[1],
            )
        return DirectoryTransport(place, config, code)
    from perdure._host.cluster.transport import ClusterTransport  # which needs psycopg

    return ClusterTransport(place, config, code)
