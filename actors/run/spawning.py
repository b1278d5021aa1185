"""Builds the runs that a step has spawned in large numbers, one slice for each turn.

The slices commit with the step's outcome. Until the last is built, their run starts no further
step and gets no verdict from its steps, so whatever comes after a step finds all of its children.
"""

from functools import partial

from perdure.actors.core import logs
from perdure.actors.protocol import tasks
from perdure.actors.protocol.errors import RunConflict
from perdure.actors.run import effects
from perdure.actors.run.instance import RunInstance
from perdure.actors.run.messages import check_same_run
from perdure.storage.schema.events import SpawnsBuilt
from perdure.storage.schema.spawns import unpack


def build_slice(run: RunInstance) -> None:
    services, packed = run.services, run.state.spawns[0]
    for stored in unpack(run.fetch(packed)):
        if (clash := _clash(run, stored.id, stored.workflow)) is not None:
            message = "a spawn of run %r is dropped, since meanwhile %s"
            services.work.after_commit(partial(logs.error, message, run.record.id, clash))
            continue
        child = tasks.Spawn(stored.id, stored.workflow, stored.input, stored.priority)
        child.serial_key, child.delay, child.tags = stored.serial_key, stored.delay, stored.tags
        effects.spawn(run, child, stored.graph or services.catalog.resolve(stored.workflow))
    if isinstance(packed, int):
        services.store.blobs.delete(run.key + packed.to_bytes(8))
    run.emit(SpawnsBuilt(run.now))


def find_clash(run: RunInstance, spawns: list[tuple[str, str]]) -> int | None:
    """The position of the first id that a run of another workflow or account has."""
    return next((place for place, each in enumerate(spawns) if _clash(run, *each)), None)


def _clash(run: RunInstance, run_id: str, workflow: str) -> str | None:
    try:
        if (existing := run.peers.find(run_id)) is not None:
            check_same_run(existing, workflow, run.record.account)
    except RunConflict as error:
        return str(error)
    return None
