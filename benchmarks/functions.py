"""The workflow functions that Perdure runs. A result proves that all of their calls ran."""

import os

from perdure import activity, current, workflow


@activity
def add_one(value: int) -> int:
    return value + 1


@activity
def reply(history: list[bytes]) -> bytes:
    return os.urandom(1000)


@workflow
def activities(count: int) -> int:
    value = 0
    for _ in range(count):
        value = add_one(value)
    return value


@workflow
def three_activities(value: int) -> int:
    return add_one(add_one(add_one(value)))


@workflow
def child(value: int) -> int:
    return value + 1


@workflow
def sleeps(turns: int) -> int:
    return sum(current().sleep(0) or 1 for _ in range(turns))


@workflow
def waits(turns: int) -> int:
    """It says when it is about to wait, so that no input is there beforehand."""
    return sum(current().emit(None) or current().wait("go") for _ in range(turns))


@workflow
def children(turns: int) -> int:
    value = 0
    for _ in range(turns):
        value = child(value)
    return value


@workflow
def agent(turns: int) -> int:
    history: list[bytes] = []
    for _ in range(turns):
        history.append(reply(history))
        current().sleep(0)
    return len(history)


@workflow
def waiting_function(value: int) -> int:
    """It comes back from its sleep with a journal that is long enough for it to be parked."""
    for _ in range(7):
        current().emit(None)
    current().sleep(0)
    return value + current().wait("go")
