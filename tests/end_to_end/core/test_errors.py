"""Errors share one base, survive pickling, and say what went wrong."""

import copy
import pickle

import pytest

import perdure
from perdure import ErrorInfo, PerdureError
from tests.end_to_end.core.tools import echo, fail, failure, single

INFO = ErrorInfo("KeyError", "'total'", "Traceback")
ARGUMENTS = {
    "RunFailed": ("r", "charge", INFO),
    "ActivityFailed": ("charge", INFO),
    "RunCancelled": ("r", "withdrawn"),
    "PurgeFailed": (7, INFO),
    "RetryAfter": (1.5,),
}
PUBLIC = [getattr(perdure, name) for name in perdure.__all__ if name != "RayExecutor"]
ERRORS = [kind for kind in PUBLIC if isinstance(kind, type) and issubclass(kind, BaseException)]


@pytest.mark.parametrize("kind", ERRORS)
def test_every_error_is_a_perdure_error_and_survives_pickling(kind):
    error = kind(*ARGUMENTS.get(kind.__name__, ("the cause",)))
    assert isinstance(error, PerdureError)
    for twin in (pickle.loads(pickle.dumps(error)), copy.deepcopy(error)):
        assert (type(twin), str(twin), vars(twin)) == (kind, str(error), vars(error))


def test_a_failed_run_names_its_run_step_and_cause_and_shows_the_steps_traceback(system):
    failed = pickle.loads(pickle.dumps(failure(system.start(single(fail), id="r"))))
    assert str(failed) == "run 'r' failed in step 'only': RuntimeError: it broke"
    assert "in fail" in failed.__notes__[0]


def test_a_stored_traceback_keeps_causes_and_notes(system):
    def wrap(ctx):
        try:
            fail(ctx)
        except RuntimeError as cause:
            cause.add_note("a note")
            raise ExceptionGroup("several", [KeyError("inner")]) from cause

    text = failure(system.start(single(wrap))).error.traceback
    assert all(part in text for part in ("it broke", "a note", "KeyError: 'inner'"))


def test_an_error_that_cannot_be_printed_still_fails_its_step(system):
    class Mute(Exception):
        def __str__(self):
            raise ValueError

    def broken(ctx):
        raise Mute

    assert failure(system.start(single(broken))).error.type == "Mute"


def test_a_value_of_a_local_class_is_refused_with_the_fix(system):
    class Local:
        pass

    with pytest.raises(perdure.UnstorableValue, match=r"the input .*Local.*module's top level"):
        system.start(single(echo), Local())
