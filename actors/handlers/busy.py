"""What a start does about the undecided runs of its workflow, account and serial key."""

from collections.abc import Iterator
from hashlib import blake2b

from perdure.actors.protocol import commands
from perdure.actors.protocol.errors import NotMigrated
from perdure.actors.run.messages import Replaced
from perdure.actors.run.registry import RunRegistry
from perdure.storage import attribute_index, run_index
from perdure.storage.schema.events import DECIDED, RunStatus
from perdure.storage.schema.records import RunRecord
from perdure.storage.store import Store
from perdure.storage.table import u64


def join(store: Store, start: commands.Start, space: int) -> RunRecord | None:
    """The run that this start joins, if there is one.

    The join is stored with that run, so a start that comes again finds it even after it has ended.
    """
    if not attribute_index.has_indexes(store):
        raise NotMigrated.for_('busy="join"')
    identity = f"{space}\0{start.workflow}\0{start.serial_key}\0{start.ids[0]}"
    digest = blake2b(identity.encode(), digest_size=16).digest()
    number = store.joins.get(digest)
    if number is not None and (joined := store.runs.get(u64(number))) is not None:
        return joined
    if number is not None:  # that run is in the trash, whose emptying must spare the next join
        store.joins_by_run.delete(u64(number) + digest)
    newest = next(_undecided(store, start, space), None)
    if newest is not None:
        store.joins_by_run.put(u64(newest.number) + digest, True)
    if newest is not None or number is not None:
        store.joins.put(digest, None if newest is None else newest.number)
    return newest


def replace(store: Store, runs: RunRegistry, start: commands.Start, space: int) -> None:
    """Cancel those that have not begun. Newest first, so that none gets its turn meanwhile."""
    for record in list(_undecided(store, start, space)):
        if record.status not in (RunStatus.RUNNING, RunStatus.WAITING):
            runs.tell(record.number, Replaced(start.ids[0]))


def _undecided(store: Store, start: commands.Start, space: int) -> Iterator[RunRecord]:
    prefix = run_index.serial_prefix(space, start.serial_key)
    for number in run_index.numbers_under(store.serial, prefix, before=None, limit=None):
        record = store.runs.require(u64(number))
        if record.workflow == start.workflow and record.status not in DECIDED:
            yield record
