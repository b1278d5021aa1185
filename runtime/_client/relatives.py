"""The runs that a run has led to: its children and its retries."""

from typing import Any, NamedTuple

from perdure._base.errors import EarlierRelease
from perdure._client.client import Client
from perdure._client.filters import query_for
from perdure._client.run import Run
from perdure.actors.protocol import queries
from perdure.actors.protocol.errors import NotMigrated
from perdure.storage.schema.records import RunRecord

MOST_SHOWN = 5
MOST_PAGES = 4  # a store that is not migrated has no index to find them by


class Relatives(NamedTuple):
    """Each list has the newest first, and one more than `MOST_SHOWN` if there are more."""

    children: list[RunRecord]
    retries: list[RunRecord]
    was_retried: bool  # which stays so once its retries have expired


def relatives_of(client: Client, run: Run[Any]) -> Relatives:
    record: RunRecord = client._port.perform(queries.ReadRecord(run._ref))
    children, retries = _newest(client, query_for(parent=run)), retries_of(client, run)
    return Relatives(children, retries, record.retried or bool(retries))


def retries_of(client: Client, run: Run[Any]) -> list[RunRecord]:
    return _newest(client, query_for(retry_of=run))


def _newest(client: Client, query: queries.ListRuns) -> list[RunRecord]:
    found: list[RunRecord] = []
    for _ in range(MOST_PAGES):
        try:
            page: queries.RunPage = client._port.perform(query)
        except (EarlierRelease, NotMigrated):
            break
        found += page.records
        query.before = page.before
        if page.before is None or len(found) > MOST_SHOWN:
            break
    return found[: MOST_SHOWN + 1]
