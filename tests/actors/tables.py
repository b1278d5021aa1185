"""Tests as tables, in which each row is named by a sentence."""

import inspect
from operator import attrgetter

import pytest


def table(rows):
    """Run the test once for each row, whose cells are the test's arguments."""

    def parametrize(test):
        names = list(inspect.signature(test).parameters)
        return pytest.mark.parametrize(names, list(rows.values()), ids=list(rows))(test)

    return parametrize


def assert_has(thing, expected):
    assert {name: attrgetter(name)(thing) for name in expected} == expected
