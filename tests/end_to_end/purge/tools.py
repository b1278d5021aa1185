"""Giving an account some data, and seeing whether it is there."""

import pytest

from perdure import PurgeFailed
from tests.end_to_end.core.tools import result, single
from tests.support import DEADLINE


def keep(ctx):
    ctx.effects.put(ctx.run_id, ctx.input)
    return ctx.input


KEEP = single(keep, "keep")


def populate(system, account, count=1):
    """Complete `count` runs, each of which leaves a key."""
    ids = [f"{account}-{number}" for number in range(count)]
    runs = system.start_many(KEEP, [f"data of {name}" for name in ids], ids=ids, account=account)
    for run in runs:
        result(run)


def contents(system, account):
    """How many runs and keys the account has."""
    return len(list(system.runs(account=account))), len(list(system.kv.scan(account=account)))


def done(job):
    return job.result(DEADLINE)


def failed(job):
    with pytest.raises(PurgeFailed) as caught:
        done(job)
    return caught.value.error
