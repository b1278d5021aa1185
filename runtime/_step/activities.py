"""Calling an activity: recorded from a step or a workflow function, and plainly from elsewhere."""

import contextlib
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias, cast

from msgspec.structs import astuple

from perdure._base.arguments import as_input, digest
from perdure._base.errors import (
    ActivityFailed,
    RunCancelled,
    StepMisuse,
    UnstorableValue,
    ValueTooLarge,
)
from perdure._base.ops import Op
from perdure._base.values import encode
from perdure._define.functions import ActivityDefinition
from perdure._step.activity_context import ActivityContext
from perdure._step.around import await_inside, call_inside, manager_of
from perdure._step.calls import raise_refusal
from perdure._step.context import Context
from perdure._step.current import current_context, inside_once
from perdure._step.effects import Ledger
from perdure._step.journal import DurableCall, Invoke, Journal
from perdure._step.outcomes import outcome_of
from perdure._step.program import AroundStep, Program
from perdure._step.tracing import activity_span
from perdure.actors.protocol import tasks
from perdure.actors.protocol.journal_keys import ACTIVITY
from perdure.storage.schema.events import Entry, UndoCall
from perdure.storage.schema.graph import StepSpec
from perdure.storage.schema.values import NONE

Args: TypeAlias = tuple[Any, ...]
Kwargs: TypeAlias = dict[str, Any]

NO_COPY = (
    "The activity's own error does not survive a pickle round trip, so it could not be raised "
    "here. Have its __init__ pass all its arguments to super().__init__, or catch ActivityFailed."
)


def call_activity(
    caller: Context[Any], activity: ActivityDefinition, args: Args, kwargs: Kwargs
) -> Op[Any]:
    """Give the activity's result, or raise its final error, the same on every replay."""
    keys = inside_once.get()
    if isinstance(caller, ActivityContext) or keys is not None:
        keys = keys or cast(ActivityContext, caller)._derived
        nested = ActivityContext(caller, keys.next(activity.name))
        return (yield from _invoke(nested, partial(activity.fn, *args, **kwargs)))
    journal, plain = caller._port, activity.checked(args, kwargs)
    undo = None if activity.undo is None else _undo_of(caller._program, activity, *plain)
    child = None if activity.executor is None else _child_of(activity, *plain)
    with (yield from journal.matched(ACTIVITY, activity.names, digest(*plain))) as call:
        known = None
        if call.earlier is not None:
            yield from call.keep_answer(activity.name, undo)
        if child is not None and call.entry is None:
            child.id = caller._calls.child_id(call.key)
            request = tasks.CallChild(call.key, call.site, child, activity.name, undo, call.earlier)
            raise_refusal((yield request))
        elif call.entry is None or call.entry.attempts is not None:
            known = yield from _attempts(
                caller, call, activity, partial(activity.fn, *args, **kwargs), undo
            )
        entry, encoded = yield from call.answer(known=known)
    if entry.error is None and (entry.verdict is None or entry.verdict.result is not None):
        return journal.session.decode(encoded or NONE)
    error = _final_error(activity, entry, encoded, journal)
    journal.final_errors.append(error)
    raise call.raises(error)


def run_call_undo(program: Program, context: Context[Any]) -> Any:
    """The function of a clean-up step that undoes one call."""
    task = context._task
    module, qualname, name, args, kwargs = context._load(task.argument)
    activity = program.find_undo(module, qualname, name)
    assert activity.undo is not None
    try:
        return activity.undo(context._load(task.state), *args, **kwargs)
    except activity.retry.give_up_on as error:
        context._port.final_errors.append(error)
        raise


def _attempts(
    caller: Context[Any],
    call: DurableCall,
    activity: ActivityDefinition,
    fn: Callable[[], Any],
    undo: UndoCall | None,
) -> Op[bytes | None]:
    """Make attempts until the call has its answer. Gives its value, if that was made here."""
    journal, queue = caller._port, activity.queue
    begin = tasks.BeginActivity(
        call.key,
        call.site,
        activity.name,
        activity.policy,
        activity.timeout,
        activity.lease,
        queue,
        undo,
    )
    while True:
        if call.entry is not None:
            entry = yield from call.until(lambda entry: not entry.is_held_back)
            if entry.is_answered:
                return None
        if call.branches is not None:
            yield from call.catch_up()
        if _may_begin_unasked(journal, call, begin):
            journal.tell(begin)
        elif not (yield begin):
            if call.entry is None or not (call.entry.is_answered or call.entry.is_held_back):
                yield from call.wait_for_room(queue)
            continue
        journal.must_ask = False
        if call.branches is not None:
            call.branches.try_queue(queue)  # there may be room for another
        outcome = yield from _attempt(caller, call, activity, fn)
        journal.must_ask = yield tasks.EndActivity(call.key, outcome)
        if call.branches is not None:
            call.branches.try_queue(queue)
        # The engine may have refused its effects, and with them its result.
        is_kept = call.entry is not None and call.entry.is_answered and call.entry.error is None
        if is_kept and isinstance(outcome, tasks.Returned):
            return outcome.value


def _may_begin_unasked(journal: Journal, call: DurableCall, begin: tasks.BeginActivity) -> bool:
    """A plain function comes to the same call and key again, even if a crash loses its start."""
    is_plain = journal.is_sequential and call.branches is None and call.entry is None
    needs_record = begin.undo is not None or begin.queue is not None or journal.must_ask
    return is_plain and not (needs_record or journal.session.cancelled)


def _attempt(
    caller: Context[Any], call: DurableCall, activity: ActivityDefinition, fn: Callable[[], Any]
) -> Op[tasks.Returned | tasks.Raised]:
    journal, entry, ledger = caller._port, call.entry, Ledger()
    label = journal.label_for(activity.name, entry)
    attempt = entry.attempts.attempt if entry and entry.attempts else 1
    context = ActivityContext(caller, call.idempotency_key, label, attempt, ledger, call.key)
    if caller._program is not None and (around := caller._program.around_step) is not None:
        fn = partial(_call_around, around, context, fn, activity.is_async)
    outcome: tasks.Outcome = tasks.Killed()
    raised: type[BaseException] = BaseException
    with activity_span(journal.task, label, attempt, lambda: (outcome, raised)):
        try:
            result = yield from _invoke(context, fn)
            ledger.sealed = True
            outcome = tasks.Returned(encode("the result", result), effects=ledger.effects())
        except (Exception, SystemExit, BaseExceptionGroup) as error:
            journal.check_open()
            outcome, raised = outcome_of(error, activity.retry.give_up_on), type(error)
        finally:
            ledger.sealed = True
    if isinstance(outcome, tasks.Missing):
        journal.session.interrupt(outcome)
    return outcome


def _call_around(
    around: AroundStep, context: ActivityContext, fn: Callable[[], Any], is_async: bool
) -> Any:
    return (await_inside if is_async else call_inside)(manager_of(around, context), fn)


def _invoke(context: ActivityContext, fn: Callable[[], Any]) -> Op[Any]:
    outside = current_context.set(context)
    try:
        return (yield Invoke(fn))
    finally:
        with contextlib.suppress(ValueError):  # it is being closed, in another context
            current_context.reset(outside)


def _final_error(
    activity: ActivityDefinition, entry: Entry, encoded: bytes | None, journal: Journal
) -> Exception:
    info = entry.error
    if (verdict := entry.verdict) is not None:
        if verdict.error is None:
            return RunCancelled(entry.child or "", verdict.reason or "")
        info, encoded = verdict.error, verdict.exception
    assert info is not None
    if entry.site is None or not entry.site.label:  # its child was refused
        return StepMisuse(info.message)
    error = (
        ActivityFailed(activity.name, info) if encoded is None else journal.session.decode(encoded)
    )
    if encoded is None and info.traceback:
        error.add_note(NO_COPY)
    if info.traceback:
        error.add_note(f"In activity {entry.site.label!r}:\n{info.traceback.rstrip()}")
    return error


def _undo_of(
    program: Program | None, activity: ActivityDefinition, args: Args, kwargs: Kwargs
) -> UndoCall:
    """Clean-up may run in another process, so it must be able to find the activity again."""
    place = activity.module, activity.qualname, activity.name
    found = None if program is None or activity.executor else program.find_activity(*place)
    is_found = found is activity or (found is not None and "<locals>" not in activity.qualname)
    if not (is_found or activity.executor):
        raise StepMisuse(
            f"activity {activity.name!r} has an undo, but clean-up could not find it again; "
            "define it at the top level of a module, or outside its caller under a name of its own"
        )
    if (objection := activity.undo_objection(args, kwargs)) is not None:
        raise StepMisuse(objection)
    return UndoCall(
        StepSpec(activity.name, (), activity.policy, activity.timeout, activity.lease),
        _stored(activity, "an undo", (*place, args, kwargs)),
        inspect.iscoroutinefunction(activity.undo),
        None if activity.queue is None else astuple(activity.queue)[:4],
        activity.name if activity.executor else None,
        activity.queue is not None and activity.queue.by_account,
    )


def _child_of(activity: ActivityDefinition, args: Args, kwargs: Kwargs) -> tasks.Spawn:
    input = _stored(activity, "an executor", as_input(args, kwargs))
    return tasks.Spawn("", activity.as_child._graph(), input)


def _stored(activity: ActivityDefinition, option: str, arguments: object) -> bytes:
    try:
        return encode("an argument", arguments)
    except (UnstorableValue, ValueTooLarge) as error:
        raise StepMisuse(
            f"activity {activity.name!r} has {option}, so its arguments are stored, but {error}"
        ) from error
