"""Starts the host's `on_failure` workflow for a run that needs a person's attention."""

import pickle

from perdure.actors.protocol.views import RunInfo
from perdure.actors.run.messages import NewRun
from perdure.actors.run.services import Peers, RunServices
from perdure.storage.schema.records import RunRecord
from perdure.storage.schema.values import MAX_VALUE_SIZE, PICKLE


def handler_for(services: RunServices, record: RunRecord) -> str | None:
    """The workflow to start. It is stored, so a process that runs no steps starts it too."""
    hooks = services.store.hooks.get(b"")
    return None if hooks is None or hooks.on_failure == record.workflow else hooks.on_failure


def start(
    services: RunServices, peers: Peers, handler: str, record: RunRecord, *infos: RunInfo
) -> None:
    """The handler is given the first of `infos` that is small enough to be an input."""
    encoded = (PICKLE + pickle.dumps(info, 5) for info in infos)
    input = next(each for each in encoded if len(each) <= MAX_VALUE_SIZE)
    graph = services.catalog.resolve(handler)
    peers.create(
        NewRun(peers.new_nonce().hex(), graph, input, record.account, record.space, is_alert=True)
    )
