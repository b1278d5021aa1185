"""A text that is too long is cut, and the call goes through."""

import re
import tracemalloc

import pytest

from perdure import Cancel, Fail, PurgeOrder, Retry, Skip, connect
from tests.end_to_end.core.tools import single

HUGE = "€" * 300_000
CUT = "€" * (64 * 2**10 // 3)  # no character is split


@pytest.mark.parametrize("through", ["the owner", "a socket"])
def test_an_operators_texts_are_cut(system, directory, through):
    run = system.start(single(lambda ctx: ctx.wait("go")))
    with system if through == "the owner" else connect(directory) as client:
        client.gates.take("locked", "operator", HUGE)
        assert client.gates.held() == {"locked": {"operator": CUT}}
        report = client.purge("gone", reason=HUGE, principal=HUGE).result()
        assert (report.reason, report.principal) == (CUT, CUT)
        client.run(run.id).cancel(HUGE)
        assert run.wait().reason == CUT


@pytest.mark.parametrize("ending", [Skip, Fail, Cancel, ValueError])
def test_a_steps_texts_are_cut(system, ending):
    def step(ctx):
        ctx.progress(1, 2, note=HUGE)
        if ending is ValueError:
            raise ValueError(HUGE)
        return ending(HUGE)

    run = system.start(single(step, retry=Retry(attempts=1)))
    shown = repr([run.wait(), *(event.details for event in run.history())])
    assert max(map(len, re.findall("€+", shown))) == len(CUT)


def test_cutting_a_text_does_not_copy_it():
    text = "x" * 20_000_000
    tracemalloc.start()
    try:
        order = PurgeOrder("acme", 1, reason=text)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(order.reason) == 64 * 2**10
    assert peak < 1_000_000
