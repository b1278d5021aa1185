import copy
import pickle
from dataclasses import replace
from datetime import timedelta

import pytest

from perdure import Cancel, Fail, Queue, Retry, Skip, Workflow
from perdure.testing import SimulatedSystem

# `Retry(delay=600, max_delay=60.0, jitter=0)`, with every field, as version 0.1.0 pickled it.
OLD_PICKLE = (
    b"\x80\x04\x8c\x11perdure._policies\x8c\x05Retry\x93)\x81}(\x8c\x08attemptsK\x03"
    b"\x8c\x05delayMX\x02\x8c\x06factorG@\x00\x00\x00\x00\x00\x00\x00"
    b"\x8c\tmax_delayG@N\x00\x00\x00\x00\x00\x00\x8c\x06jitterK\x00\x8c\x07crashesK\x05ub."
)
COPIES = [copy.copy, copy.deepcopy, replace, lambda value: pickle.loads(pickle.dumps(value))]


def backoff(retry):
    flaky = Workflow("flaky")
    flaky.step(lambda ctx: 1 / (ctx.attempt - 1), name="divide", retry=retry)
    with SimulatedSystem([flaky]) as system:
        began = system.now
        system.start(flaky).result()
        return round((system.now - began).total_seconds())


def test_policies_are_equal_just_if_they_wait_equally_long():
    default, capped = Retry(delay=600, jitter=0), Retry(delay=600, jitter=0, max_delay=60.0)
    alike = Retry(delay=timedelta(minutes=10), jitter=0, max_delay=600)
    assert [backoff(each) for each in (default, alike, capped)] == [600, 600, 60]
    assert default == alike != capped
    assert len({default, alike, capped}) == 2
    assert repr(default.max_delay) == "60.0"


@pytest.mark.parametrize("duplicate", COPIES)
@pytest.mark.parametrize(("cap", "expected"), [({}, 600), ({"max_delay": 60.0}, 60)])
def test_a_copy_of_a_policy_behaves_as_the_policy_does(duplicate, cap, expected):
    retry = Retry(delay=600, jitter=0, **cap)
    assert duplicate(retry) == retry
    assert backoff(duplicate(retry)) == expected
    assert backoff(replace(duplicate(Retry(jitter=0, **cap)), delay=600)) == expected


def test_an_old_pickle_of_a_policy_loads():
    assert pickle.loads(OLD_PICKLE) == Retry(delay=600, max_delay=60.0, jitter=0)


@pytest.mark.parametrize("duplicate", COPIES)
def test_other_values_that_differ_stay_unequal_through_a_copy(duplicate):
    values = [Queue("q"), Queue("q", 1), Queue("q", rate=1), Queue("q", rate=1, per=2)]
    values += [Skip("why"), Fail("why"), Cancel("why")]
    assert [values.index(duplicate(value)) for value in values] == list(range(len(values)))
