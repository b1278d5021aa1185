"""Builds the runs that a step has spawned in large numbers, one slice for each turn.

The slices are stored while the step runs, and count once its outcome commits. Until the last is
built, their run starts no further step and gets no verdict from its steps, so whatever comes after
a step finds all of its children.
"""

from functools import partial

from perdure.actors.core import logs
from perdure.actors.dispatch.execution import Execution
from perdure.actors.protocol import tasks
from perdure.actors.protocol.errors import RunConflict
from perdure.actors.run import effects
from perdure.actors.run.instance import RunInstance
from perdure.actors.run.messages import check_same_run
from perdure.storage.schema.events import SpawnsBuilt
from perdure.storage.schema.spawns import unpack
from perdure.storage.schema.values import Value
from perdure.storage.table import u64


def store_ahead(run: RunInstance, execution: Execution, slices: list[bytes]) -> list[int]:
    """Nothing reads these blobs unless an outcome names them. At worst they go with the run."""
    blobs = [run.services.store.add_blob(run.key, packed) for packed in slices]

    def note() -> None:  # no sooner, since a number that is rolled back goes to another blob
        execution.stored_ahead += tuple(blobs)

    run.services.work.after_commit(note)
    return blobs


def drop_unused(run: RunInstance, execution: Execution) -> None:
    """Delete what an execution that has ended stored ahead in vain."""
    for blob in set(execution.stored_ahead).difference(run.state.spawns or ()):
        run.services.store.blobs.delete(run.key + u64(blob))


def build_slice(run: RunInstance, packed: Value) -> None:
    services = run.services
    for stored in unpack(run.fetch(packed)):
        if (clash := _clash(run, stored.id, stored.workflow)) is not None:
            message = "a spawn of run %r is dropped, since meanwhile %s"
            services.work.after_commit(partial(logs.error, message, run.record.id, clash))
            continue
        child = tasks.Spawn(stored.id, stored.workflow, stored.input, stored.priority)
        child.serial_key, child.delay, child.tags = stored.serial_key, stored.delay, stored.tags
        effects.spawn(run, child, stored.graph or services.catalog.resolve(stored.workflow))
    if isinstance(packed, int):
        services.store.blobs.delete(run.key + u64(packed))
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
