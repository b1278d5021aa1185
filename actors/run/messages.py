"""The messages that runs get from inside the engine, and the description of a new run."""

from msgspec import Struct

from perdure.actors.protocol.errors import RunConflict
from perdure.storage.schema.events import FailedUndo, Inherited
from perdure.storage.schema.records import RunRecord


class Refresh:
    """Code was registered or the store was opened: a blocked run gets another chance."""


class ChildEnded(Struct):
    """A run that this one called has its final outcome, or was deleted."""

    id: str


class Replaced(Struct):
    """A start with `busy="replace"` takes this run's place, unless it has begun."""

    by: str


class Amended:
    """The run's stored record has changed, in fields that do not follow from its log."""


class NewRun(Struct, gc=False):
    """All that a run is created with."""

    id: str
    graph: bytes  # its digest
    input: bytes
    account: str | None
    space: int
    priority: int = 0
    trace: dict[str, str] | None = None
    serial_key: str | None = None
    delay: float | None = None
    inherited: dict[str, Inherited] | None = None  # from a checkpoint, or the run that it retries
    caller: int | None = None  # the run that awaits it
    nonce: bytes | None = None  # a retry keeps its original's, and with it the idempotency keys
    scheduled_at: float | None = None
    tags: dict[str, str] | None = None
    parent: str | None = None  # the id of the run that calls or spawns it
    retry_of: RunRecord | None = None  # the stored record of the closed run that it retries
    is_alert: bool = False  # it is `on_failure`, or descends from that
    failed_undo: FailedUndo | None = None


def check_same_run(record: RunRecord, workflow: str, account: str | None) -> None:
    """Refuse a start whose id belongs to a run that it cannot have meant."""
    if record.account != account:
        raise RunConflict(f"the id {record.id!r} is taken by another account's run; use another")
    if record.workflow != workflow:
        raise RunConflict(
            f"the id {record.id!r} is taken by a run of {record.workflow!r}; use another"
        )
