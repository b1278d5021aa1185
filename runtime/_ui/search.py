"""Reads the filters of the list of runs from a query string."""

from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from msgspec.structs import replace
from starlette.datastructures import QueryParams

from perdure._client.client import Client
from perdure._client.filter_text import read_tags, read_time
from perdure._client.filters import query_for
from perdure._client.run import Run
from perdure.actors.protocol import queries
from perdure.actors.protocol.errors import RunNotFound

FILTERS = ("status", "workflow", "account", "parent", "retry_of", "since", "until")


def filters_in(query: QueryParams) -> dict[str, Any]:
    """The filters as they were typed, for forms and links. `tag` is a list."""
    tags = [tag for tag in query.getlist("tag") if tag]
    return {name: query.get(name) or None for name in FILTERS} | {"tag": tags or None}


def listing_for(filters: dict[str, Any]) -> queries.ListRuns:
    arguments = {name: filters[name] for name in FILTERS}
    for name in ("since", "until"):
        if arguments[name] is not None:
            arguments[name] = read_time(arguments[name].strip(), datetime.now(UTC))
    return query_for(**arguments, tags=read_tags(filters["tag"] or ()))


def count_by_status(client: Client, filters: dict[str, Any]) -> Iterator[Counter[str]]:
    """The counts so far, after each query. The filter `status` plays no part."""
    listing, counts = replace(listing_for(filters), status=None), Counter[str]()
    while True:
        page: queries.Tally = client._port.perform(queries.TallyRuns(listing))
        counts.update(page.counts)
        yield counts
        if page.before is None:
            return
        listing = replace(listing, before=page.before)


def find_run(client: Client, text: str) -> Run[Any]:
    """The run with this id. Spaces around it are part of it only if there is such a run."""
    try:
        return client.run(text)
    except (RunNotFound, ValueError):
        if text == text.strip():
            raise
    return client.run(text.strip())
