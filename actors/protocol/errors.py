"""The errors with which the engine answers a call."""

from collections.abc import Sized

from perdure.storage.errors import PerdureError
from perdure.storage.exports import public
from perdure.storage.schema.records import MAX_TAGS


class Refusal(PerdureError):
    """A call that was turned down and changed nothing. An actor that raises one has not crashed."""


class BadArgument(Refusal, ValueError):
    """An argument that only the store's contents could show to be wrong."""


class ScheduleNotFound(BadArgument, LookupError):
    """No schedule has that id."""


class TooManyTags(BadArgument):
    """A run would have more tags than it may."""

    @classmethod
    def check(cls, tags: Sized) -> None:
        if len(tags) > MAX_TAGS:
            raise cls(f"a run has at most {MAX_TAGS} tags, and this would make {len(tags)}")


class NotMigrated(Refusal):
    """The call needs records that a store gains when an `ActorSystem` migrates it to format 2."""

    @classmethod
    def for_(cls, what: str) -> "NotMigrated":
        return cls(
            f"{what} needs indexes that this store does not have yet; "
            "try again once an ActorSystem of this release has opened it"
        )


@public
class RunNotFound(Refusal, LookupError):
    """No such run: it never existed, belongs to another account, or was deleted or purged."""

    @classmethod
    def of(cls, run_id: str) -> "RunNotFound":
        return cls(f"there is no run {run_id!r}; it may have been deleted, expired or purged")


@public
class RunConflict(Refusal):
    """The id is taken by a run with another workflow, account or input.

    `Run.complete_step` raises it too, for a step that has already ended.
    """


class AlreadyRetried(RunConflict):
    """The run has had a retry, and the caller wanted only a first one."""


@public
class RunEnded(Refusal):
    """The run's outcome is decided, so it takes no more input."""


@public
class RunNotClosed(Refusal):
    """The run must be closed before it can be retried or deleted."""


@public
class NotWaiting(Refusal):
    """Input was sent with `step=` to a step that is not waiting for it now."""


@public
class InvalidWorkflow(Refusal, ValueError):
    """The workflow cannot run as it is defined, or a function of another module has its name."""


@public
class InvalidCheckpoint(Refusal, ValueError):
    """The text is not a checkpoint of this workflow."""


@public
class AccountLocked(Refusal):
    """The account's gate is held, by a purge or an operator."""


@public
class PurgeConflict(Refusal):
    """The order contradicts a purge job that already exists."""


@public
class CompletionRejected(Refusal):
    """A fencing token was not the current one. `reason` says why."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"the completion was rejected ({self.reason}); only the newest token counts, once"


@public
class ActorCrashed(PerdureError):
    """The actor that handled the call crashed. The call changed nothing and can be repeated."""


@public
class SystemClosed(PerdureError):
    """The system is closed. Open the directory again to go on."""
