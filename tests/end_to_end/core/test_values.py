"""Values at the limits of depth and memory, and errors at the limit of stored text."""

import sys

import pytest

from perdure import UnstorableValue
from tests.end_to_end.core.tools import ONCE, echo, failure, result, single


class Box:
    def __init__(self, inner):
        self.inner = inner


class Endless:
    """Unpickling looks for `__setstate__` before there is an `inner` to ask."""

    def __init__(self):
        self.inner = {}

    def __getattr__(self, name):
        return getattr(self.inner, name)


class TooBigToPickle:
    def __reduce__(self):
        return bytes, (bytes(sys.maxsize // 2),)


class TooBigToLoad:
    def __reduce__(self):
        return bytes, (sys.maxsize // 2,)


def nested(depth, wrap=lambda inner: {"reply": inner}):
    value = None
    for _ in range(depth):
        value = wrap(value)
    return value


def test_values_of_the_documented_depth_go_to_a_worker_and_back(system):
    flow = single(echo, executor="processes")
    assert result(system.start(flow, nested(400))) == nested(400)
    box, depth = result(system.start(flow, nested(200, Box))), 0
    while box is not None:
        box, depth = box.inner, depth + 1
    assert depth == 200


def test_the_deepest_value_that_can_be_stored_can_be_loaded(system):
    def measure(ctx):
        value, depth = ctx.input, 0
        while value is not None:
            value, depth = value["reply"], depth + 1
        return depth

    flow, depth = single(measure, executor="processes", retry=ONCE), 100_000
    while True:
        try:
            run = system.start(flow, nested(depth))
            break
        except UnstorableValue as error:
            assert "is nested too deeply" in str(error)
            assert "plain data" not in str(error)
            depth = depth * 4 // 5 if depth < 20_000 else depth // 2
    assert 400 <= result(run) == depth


def test_a_lack_of_memory_is_named_as_the_cause(system):
    with pytest.raises(UnstorableValue, match="not enough memory to pickle the input"):
        system.start(single(echo), TooBigToPickle())
    run = system.start(single(echo), TooBigToLoad())
    assert "not enough memory to unpickle" in failure(run).error.message


def test_a_class_that_recurses_as_it_loads_is_named_as_the_cause(system):
    assert (
        "calls itself without end" in failure(system.start(single(echo), Endless())).error.message
    )


def test_the_type_of_a_stored_error_is_cut(system):
    def fail(ctx):
        raise type("E" * 100_000, (Exception,), {})

    assert failure(system.start(single(fail, retry=ONCE))).error.type == "E" * 2**16
