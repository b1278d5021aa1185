"""Pausing, resuming, cancelling or retrying all the runs that match a filter.

It takes two parts, so that a person can be asked in between: `select` finds the runs, and `apply`
acts on just those.
"""

from collections import Counter
from collections.abc import AsyncIterator, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from perdure._client.ids import new_call_id, new_ids
from perdure.actors.protocol import commands, queries
from perdure.actors.protocol.calls import Call, RunRef
from perdure.actors.protocol.errors import AlreadyRetried, NotMigrated, Refusal, RunNotFound
from perdure.storage.schema.events import DECIDED, RunStatus
from perdure.storage.schema.records import REPLACED, RunRecord

if TYPE_CHECKING:  # the command line loads this for every command
    from perdure._client.client import Client

RUNS_AT_ONCE = 128  # their commands share a commit


class Action(Struct, frozen=True):
    """What is done to each run. Its fields are checked already."""

    # Runs that are set going keep their order. Those that are stopped go newest first, so that
    # none gets the turn of another with its serial key.
    oldest_first: ClassVar[bool] = False

    def objection(self, run: RunRecord) -> str | None:
        """Why the run is left alone, if it is."""
        raise NotImplementedError

    def command(self, run: RunRef) -> Call[object]:
        raise NotImplementedError


class Pause(Action, frozen=True):
    """Pauses each run that matches."""

    def objection(self, run: RunRecord) -> str | None:
        if run.status is RunStatus.PAUSED:
            return "already paused"
        return "already ended" if run.status in DECIDED else None

    def command(self, run: RunRef) -> Call[object]:
        return commands.Pause(run)


class Resume(Action, frozen=True):
    """Resumes each run that matches."""

    oldest_first = True

    def objection(self, run: RunRecord) -> str | None:
        if run.status in DECIDED:  # its clean-up may be blocked
            return None if run.closed_at is None else "already ended"
        is_held = run.status in (RunStatus.PAUSED, RunStatus.BLOCKED)
        return None if is_held else "neither paused nor blocked"

    def command(self, run: RunRef) -> Call[object]:
        return commands.Resume(run)


class Cancel(Action, frozen=True):
    """Cancels each run that matches."""

    reason: str = ""
    kill: bool = False

    def objection(self, run: RunRecord) -> str | None:
        has_ended = run.closed_at is not None if self.kill else run.status in DECIDED
        return "already ended" if has_ended else None

    def command(self, run: RunRef) -> Call[object]:
        return commands.Cancel(run, self.reason, self.kill, new_call_id())


class Retry(Action, frozen=True):
    """Repeating it, even at the same time, redoes no work that it has had done."""

    oldest_first = True
    from_step: str | None = None

    def objection(self, run: RunRecord) -> str | None:
        if run.closed_at is None:
            return "not closed"
        if run.retried:
            return "already retried"
        if run.status is RunStatus.CANCELLED and (run.reason or "").endswith(REPLACED):
            return "replaced by a newer run"
        if run.caller is not None:
            return "called by a parent"  # whose retry sees to it
        if run.retry_of is not None and run.status is RunStatus.COMPLETED:
            return "completed as a retry"
        return None

    def command(self, run: RunRef) -> Call[object]:
        return commands.Retry(run, self.from_step, new_ids(1)[0], only_first=True)


class Selection(NamedTuple):
    """The runs that an action will be applied to, and how many other matches it skips, by why."""

    action: Action
    runs: list[RunRef]
    skipped: Counter[str]
    statuses: set[RunStatus | None]  # those that were asked for; None stands for any


class Applied(NamedTuple):
    """What came of one run. With neither a `result` nor a `refusal`, it was skipped after all."""

    id: str
    result: RunRecord | None = None  # the run afterwards, or its retry
    refusal: Refusal | None = None


async def select(
    client: "Client", action: Action, filters: Sequence[queries.ListRuns]
) -> Selection:
    """The runs that match any of `filters`. It changes nothing."""
    found: dict[RunRef, str | None] = {}
    callers: dict[int, int | None] = {}  # by number
    for query in filters:
        while True:
            page: queries.RunPage = await client._port.perform_async(query)
            found |= {RunRef(run.number, run.id): action.objection(run) for run in page.records}
            callers |= {run.number: run.caller for run in page.records}
            if page.before is None:
                break
            query = replace(query, before=page.before)
    runs = [run for run, objection in found.items() if objection is None]
    runs.sort(key=attrgetter("number"), reverse=not action.oldest_first)
    if isinstance(action, Cancel):  # a caller whose child went first would fail, or go on without
        chosen = {run.number for run in runs}
        runs.sort(key=lambda run: callers[run.number] in chosen)
    skipped = Counter(filter(None, found.values()))
    return Selection(action, runs, skipped, {query.status for query in filters})


async def apply(client: "Client", selection: Selection) -> AsyncIterator[Applied]:
    """Act on each run that is still as it was selected. A refusal does not stop the others."""
    import asyncio

    for first in range(0, len(selection.runs), RUNS_AT_ONCE):
        batch = selection.runs[first : first + RUNS_AT_ONCE]
        pending = (_apply(client, selection, run) for run in batch)
        outcomes = await asyncio.gather(*pending, return_exceptions=True)
        for outcome in outcomes:  # all that was done is reported, even if some calls failed
            if isinstance(outcome, Applied):
                yield outcome
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome


async def _apply(client: "Client", selection: Selection, run: RunRef) -> Applied:
    perform, action = client._port.perform_async, selection.action
    try:
        record: RunRecord = await perform(queries.ReadRecord(run))
        if action.objection(record) or selection.statuses.isdisjoint((None, record.status)):
            return Applied(run.id)
        answer = await perform(action.command(run))
    except (AlreadyRetried, RunNotFound):
        return Applied(run.id)
    except NotMigrated:  # which holds for every run
        raise
    except Refusal as refusal:
        return Applied(run.id, refusal=refusal)
    if isinstance(answer, RunRecord):
        return Applied(run.id, answer)
    try:
        return Applied(run.id, await perform(queries.ReadRecord(run)))
    except Refusal:  # it has expired since, or its account has been locked
        status = RunStatus.CANCELLED if isinstance(action, Cancel) else record.status
        return Applied(run.id, replace(record, status=status))
