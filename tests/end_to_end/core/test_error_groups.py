"""The errors that steer a step, inside exception groups."""

import asyncio
from datetime import timedelta

import anyio
import pytest

from perdure import NonRetryable, Retry, RetryAfter, WaitTimeout, Workflow
from perdure.testing import SimulatedSystem


def group(*errors):
    return BaseExceptionGroup("several", errors)


def run_to_the_end(step):
    """The status, the attempts spent, and the minutes that passed. A backoff takes one."""
    flow = Workflow.sequence("flow", [step], retry=Retry(attempts=2, delay=60, jitter=0))
    with SimulatedSystem([flow]) as system:
        began, run = system.now, system.start(flow)
        try:
            run.result()
        except NonRetryable:
            assert run.status == "failed"
        [info] = run.info().steps.values()
        return run.status, info.attempt, round((system.now - began) / timedelta(minutes=1))


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (group(NonRetryable()), ("failed", 1, 0)),
        (group(OSError(), group(group(WaitTimeout()))), ("failed", 1, 0)),
        (group(RetryAfter(600), NonRetryable()), ("failed", 1, 0)),
        (group(SystemExit(), NonRetryable()), ("failed", 1, 0)),
        (group(RetryAfter(300), group(RetryAfter(600))), ("completed", 1, 10)),
        (group(RetryAfter(600), OSError()), ("completed", 2, 1)),
        (group(OSError()), ("completed", 2, 1)),
        (RetryAfter(-5), ("completed", 1, 0)),
    ],
    ids=repr,
)
def test_what_a_group_means(error, expected):
    errors = [error]

    def step(ctx):
        if errors:
            raise errors.pop()

    assert run_to_the_end(step) == expected


async def with_asyncio(*jobs):
    async with asyncio.TaskGroup() as tasks:
        for job in jobs:
            tasks.create_task(job())


async def with_anyio(*jobs):
    async with anyio.create_task_group() as tasks:
        for job in jobs:
            tasks.start_soon(job)


@pytest.mark.parametrize("together", [with_asyncio, with_anyio])
def test_a_final_error_in_a_task_group_is_not_retried(together):
    async def charge():
        raise NonRetryable("card declined")

    async def pay(ctx):
        try:
            await together(charge, asyncio.Event().wait)
        except* OSError:
            pass

    assert run_to_the_end(pay) == ("failed", 1, 0)


@pytest.mark.parametrize("together", [with_asyncio, with_anyio])
def test_a_suspension_in_a_task_group_outranks_the_errors_beside_it(together):
    async def step(ctx):
        async def fail_if_cancelled():
            try:
                await asyncio.sleep(0.01)
            except asyncio.CancelledError:
                raise NonRetryable("cut short") from None

        await together(fail_if_cancelled, lambda: ctx.aio.sleep(600))

    assert run_to_the_end(step) == ("completed", 1, 10)
