"""This process's client of each store. Django makes a backend object for every thread."""

from typing import Any

import perdure

_clients: dict[object, "perdure.Client"] = {}


def client_of(store: Any) -> "perdure.Client":
    """It takes no lock, which a fork could copy while it is held."""
    if store not in _clients:
        client = perdure.connect(store)
        if _clients.setdefault(store, client) is not client:
            client.close()
    return _clients[store]
