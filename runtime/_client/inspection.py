"""What the command line and the dashboard ask of a store, beyond the public calls.

An owner of the first release knows none of it, so a query gives None there.
"""

from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from perdure._base import checks as check
from perdure._base.errors import EarlierRelease
from perdure.actors.protocol import queries
from perdure.actors.protocol.views import ScheduleInfo, Stats
from perdure.storage.schema.records import RunRecord

if TYPE_CHECKING:
    from perdure._client.client import Client
    from perdure._client.run import Run
    from perdure._client.transport import ReplicaView

T = TypeVar("T")


def ask(client: "Client", query: queries.Query[T]) -> T | None:
    try:
        return cast(T, client._port.perform(query))
    except EarlierRelease:
        return None


def record_of(run: "Run[Any]") -> RunRecord:
    return cast(RunRecord, run._port.perform(queries.ReadRecord(run._ref)))


def replicas(client: "Client") -> "list[ReplicaView]":
    """As of the last call's answer, or up to a heartbeat before it. A directory has none."""
    return client._port.replicas()


def holdings(client: "Client", account: str) -> queries.Holdings | None:
    return ask(client, queries.ReadHoldings(check.name("account", account)))


def is_empty(held: queries.Holdings) -> bool:
    return not (any(held.runs.values()) or held.schedules or held.keys)


def in_words(held: queries.Holdings) -> str:
    """Such as "3 runs (1 waiting, 2 completed), 0 schedules and 1 key"."""
    if is_empty(held):
        return "no runs, schedules or keys"
    runs = ", ".join(f"{count:,} {status}" for status, count in held.runs.items() if count)
    return (
        f"{_counted(sum(held.runs.values()), 'run')}{f' ({runs})' if runs else ''}, "
        f"{_counted(held.schedules, 'schedule')} and "
        f"{'over ' if held.has_more_keys else ''}{_counted(held.keys, 'key')}"
    )


def purge_obstacle(client: "Client", job_id: int) -> queries.Obstacle | None:
    return ask(client, queries.ExplainPurge(job_id))


def locked_schedules(client: "Client") -> list[ScheduleInfo] | None:
    return ask(client, queries.ListLockedSchedules())


def was_sent(client: "Client", run: "Run[Any]", id: str) -> bool | None:
    return ask(client, queries.WasSent(run._ref, check.name("id", id)))


class StepCounts(NamedTuple):
    """Unlike `Stats`, it tells a step that runs from one that only waits in a worker's batch."""

    executing: int
    not_begun: int
    losses: int


def step_counts(stats: Stats) -> StepCounts:
    if (figures := stats._breakdown) is None:
        return StepCounts(stats.steps_running, stats.steps_ready, stats.steps_lost)
    not_begun = stats.steps_ready + stats.steps_running - figures.executing
    return StepCounts(figures.executing, not_begun, figures.losses)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
