"""The errors that steps and handles raise, or that a step raises to control its retries."""

from datetime import timedelta

from perdure._base.numbers import time_left
from perdure.storage.errors import PerdureError, StorageError
from perdure.storage.exports import public
from perdure.storage.schema.values import ErrorInfo


@public
class NonRetryable(PerdureError):
    """Raised by a step or an activity to fail at once, whatever attempts it has left."""


@public
class RetryAfter(PerdureError):
    """Raised by a step or an activity to run again after `seconds`, without using an attempt."""

    def __init__(self, seconds: float | timedelta) -> None:
        self.seconds = max(time_left("seconds", seconds), 0.0)
        super().__init__(self.seconds)

    def __str__(self) -> str:
        return f"to be tried again in {self.seconds:g} s"


@public
class ValueTooLarge(NonRetryable, ValueError):
    """A name, key or value is over its limit."""

    @classmethod
    def of(cls, what: str, size: int, limit: int, unit: str = "bytes") -> "ValueTooLarge":
        return cls(f"{what} has {size} {unit} and the limit is {limit}; make it smaller")


@public
class UnstorableValue(NonRetryable, TypeError):
    """A value cannot be pickled, or its pickle cannot be loaded."""


@public
class ReservedKey(NonRetryable, ValueError):
    """Keys that begin with `workflow/` are kept for Perdure."""


@public
class ConflictingEffect(NonRetryable, ValueError):
    """A step both put and deleted one key."""


@public
class EffectsSealed(NonRetryable):
    """The step has returned, so its effects can no longer change."""


@public
class NoResult(NonRetryable, LookupError):
    """The step that was asked for has no result: it was skipped, or did not complete."""


@public
class StepMisuse(NonRetryable):
    """Code asked for what can never work, such as the result of a step that is not before it."""


@public
class WaitTimeout(NonRetryable, TimeoutError):
    """No input came in time. Every re-run of that wait sees the same."""


@public
class RunFailed(NonRetryable):
    """The run failed. It has `run_id`, `step`, and an `ErrorInfo` as `error`.

    `step` is None if no step is to blame, as with a workflow's timeout. `__cause__` is a copy of
    the exception, if that can be rebuilt.
    """

    def __init__(self, run_id: str, step: str | None, error: ErrorInfo) -> None:
        super().__init__(run_id, step, error)
        self.run_id, self.step, self.error = run_id, step, error

    def __str__(self) -> str:
        where = "" if self.step is None else f" in step {self.step!r}"
        return f"run {self.run_id!r} failed{where}: {self.error}"


@public
class ActivityFailed(NonRetryable):
    """An activity timed out, was lost too often, or raised an error that cannot be rebuilt.

    It has the name as `activity`, and an `ErrorInfo` as `error`.
    """

    def __init__(self, activity: str, error: ErrorInfo) -> None:
        super().__init__(activity, error)
        self.activity, self.error = activity, error

    def __str__(self) -> str:
        return f"activity {self.activity!r} failed: {self.error}"


@public
class RunCancelled(NonRetryable):
    """The run was cancelled. It has `run_id` and `reason`."""

    def __init__(self, run_id: str, reason: str) -> None:
        super().__init__(run_id, reason)
        self.run_id, self.reason = run_id, reason

    def __str__(self) -> str:
        return f"run {self.run_id!r} was cancelled: {self.reason or 'no reason was given'}"


@public
class PurgeFailed(PerdureError):
    """The purge job failed, and its hold on the account's gate is released."""

    def __init__(self, job_id: int, error: ErrorInfo) -> None:
        super().__init__(job_id, error)
        self.job_id, self.error = job_id, error

    def __str__(self) -> str:
        return f"purge job {self.job_id} failed: {self.error}; fix the cause and purge again"


class MissingCode(Exception):
    """A workflow's code cannot be loaded, so its run is blocked rather than failed."""


class EarlierRelease(StorageError):
    """The owner runs a release that lacks the call."""
