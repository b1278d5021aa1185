"""Workflows to find, and ways to see what a store holds."""

from tests.end_to_end.core.tools import ask, echo, single
from tests.stores import tables


def decline(ctx):
    raise ValueError("declined")


def delegate(ctx):
    spawned = ctx.spawn("echoes", "spawned", tags={"how": "spawn"})
    return spawned, ctx.call("echoes", "called", tags={"how": "call"})


WORKFLOWS = [
    single(echo, "echoes"),
    single(ask, "asks"),
    single(decline, "fails"),
    single(delegate, "delegates"),
]


def found(client, **filters):
    """The ids of the matching runs, newest first. `count` must agree."""
    ids = [run.id for run in client.runs(**filters)]
    assert client.count(**filters) == len(ids)
    return ids


def added_records(directory):
    """How many records each table of format 2 has that belong to runs."""
    with tables(directory) as store:
        names = "by_attribute", "kept", "joins", "joins_by_run"
        counts = {name: len(list(getattr(store, name).stored_keys())) for name in names}
    return {name: count for name, count in counts.items() if count}
