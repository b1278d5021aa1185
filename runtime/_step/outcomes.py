"""Turns what a step or an activity returned or raised into its outcome."""

from collections.abc import Collection, Iterator
from typing import Any

from perdure._base import checks as check
from perdure._base.checks import MAX_STEPS
from perdure._base.errors import MissingCode, NonRetryable, RetryAfter, StepMisuse, ValueTooLarge
from perdure._base.exceptions import encode_exception
from perdure._base.values import describe, encode
from perdure._define.endings import Cancel, Continue, Fail, Skip, Succeed
from perdure.actors.protocol import tasks
from perdure.actors.protocol.tasks import Ending
from perdure.storage.schema.values import NONE, storable

ENDING_WITH_REASON = {Skip: Ending.SKIP, Fail: Ending.FAIL, Cancel: Ending.CANCEL}
NOT_PLAIN_RESULTS = Continue, Succeed, *ENDING_WITH_REASON, type

OUR_FRAMES = "perdure._step.", "perdure._base.ops", "perdure._define.functions"


def run_to_end(result: Any) -> Any:
    """A plain function may hand back a coroutine, as a decorator around an async one does."""
    if not hasattr(result, "cr_await"):
        return result
    import asyncio

    return asyncio.run(result)


def outcome_of(
    error: BaseException,
    give_up_on: tuple[type[BaseException], ...] = (),
    final: Collection[BaseException] = (),
) -> tasks.Raised | tasks.Missing:
    """What an error means. In a group, one `NonRetryable` decides, but `RetryAfter` needs all.

    Errors of the classes `give_up_on`, and the very errors in `final`, count as `NonRetryable`.
    """
    errors = list(_leaves(error))
    if missing := [each for each in errors if isinstance(each, MissingCode)]:
        return tasks.Missing(storable(str(missing[0])), describe(missing[0]).traceback)
    is_final = any(each is recorded for each in (error, *errors) for recorded in final)
    retryable = not (is_final or any(isinstance(e, (NonRetryable, *give_up_on)) for e in errors))
    delays = [each.seconds for each in errors if isinstance(each, RetryAfter)]
    after = max(delays) if len(delays) == len(errors) and retryable else None
    return tasks.Raised(
        describe(_without_our_frames(error)), retryable, after, encode_exception(error)
    )


def call_behind(
    error: BaseException, recorded: Collection[tuple[BaseException, str]]
) -> str | None:
    """The key of the call whose recorded error this is, or was raised while handling."""
    keys, seen = {id(each): key for each, key in recorded}, set[int]()
    cause: BaseException | None = error
    while keys and cause is not None and id(cause) not in seen:
        seen.add(id(cause))
        for each in (cause, *_leaves(cause)):
            if id(each) in keys:
                return keys[id(each)]
        cause = cause.__cause__ or cause.__context__
    return None


def _leaves(error: BaseException) -> Iterator[BaseException]:
    """The errors in a group, at any depth. A group that itself steers the step is one error."""
    pending = [error]
    for each in pending:
        if isinstance(each, BaseExceptionGroup) and not isinstance(each, NonRetryable | RetryAfter):
            pending += each.exceptions
        else:
            yield each


def _without_our_frames(error: BaseException) -> BaseException:
    frames = error.__traceback__
    while frames is not None and frames.tb_next and _is_ours(frames.tb_frame.f_globals):
        frames = frames.tb_next
    return error.with_traceback(frames)


def _is_ours(scope: dict[str, Any]) -> bool:
    return str(scope.get("__name__")).startswith(OUR_FRAMES)


def returned_of(result: object) -> tasks.Returned:
    if not isinstance(result, NOT_PLAIN_RESULTS):
        return tasks.Returned(encode("the result", result))
    if isinstance(result, Continue):
        delay = check.duration("delay", result.delay)
        return tasks.Returned(encode("the state", result.state), Ending.CONTINUE, delay=delay)
    if isinstance(result, Succeed):
        return tasks.Returned(encode("the result", result.value), Ending.SUCCEED)
    if isinstance(result, Skip | Fail | Cancel):
        ending = next(e for kind, e in ENDING_WITH_REASON.items() if isinstance(result, kind))
        return tasks.Returned(NONE, ending, reason=storable(result.reason))
    if isinstance(result, type) and issubclass(result, (Continue, Succeed, *ENDING_WITH_REASON)):
        raise StepMisuse(f"the step returned a class; return {result.__name__}(...) instead")
    return tasks.Returned(encode("the result", result))


def split_of(step: str, items: object) -> tasks.Split:
    if not isinstance(items, list | tuple):
        raise StepMisuse(f"a map needs a list, but step {step!r} returned {type(items).__name__}")
    if len(items) > MAX_STEPS:
        raise ValueTooLarge.of(f"the result of step {step!r}", len(items), MAX_STEPS, "items")
    return tasks.Split([encode("an item", item) for item in items])
