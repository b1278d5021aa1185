"""OpenTelemetry spans. A process that has not imported OpenTelemetry pays one look-up for this."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import TypeAlias

from perdure.actors.protocol import tasks
from perdure.actors.protocol.code import CALL_UNDO, UNDO
from perdure.storage.schema.values import MAX_ERROR_TEXT, storable

NO_SPAN = contextlib.nullcontext()

# Gives an execution's outcome and, if that is an error, the error's class.
AskOutcome: TypeAlias = Callable[[], tuple[tasks.Outcome, type[BaseException]]]


def start_span(workflow: str, ids: list[str]) -> AbstractContextManager[dict[str, str] | None]:
    """The span of a start. It gives the context that is stored with the runs."""
    return _start_span(workflow, ids) if "opentelemetry.trace" in sys.modules else NO_SPAN


def step_span(task: tasks.Task, outcome: AskOutcome) -> AbstractContextManager[None]:
    """The span of one execution, under its run's start. `outcome` is asked at its end."""
    if "opentelemetry.trace" not in sys.modules:
        return NO_SPAN
    step = f"undo:{task.step}" if task.function.startswith((UNDO, CALL_UNDO)) else task.step
    return _span(task, step, task.attempt, outcome, task.trace or {})


def activity_span(
    task: tasks.Task, label: str, attempt: int, outcome: AskOutcome
) -> AbstractContextManager[None]:
    """The span of one attempt of an activity, under that of its caller."""
    if "opentelemetry.trace" not in sys.modules:
        return NO_SPAN
    return _span(task, label, attempt, outcome, None)


@contextlib.contextmanager
def _start_span(workflow: str, ids: list[str]) -> Iterator[dict[str, str] | None]:
    from opentelemetry import propagate, trace

    attributes: dict[str, str | int] = {"perdure.workflow": workflow, "perdure.runs": len(ids)}
    if len(ids) == 1:
        attributes["perdure.run_id"] = ids[0]
    tracer, carrier = trace.get_tracer("perdure"), dict[str, str]()
    # It is never made current, since the caller's own code may run before it ends.
    with tracer.start_span(
        f"start {workflow}", kind=trace.SpanKind.PRODUCER, attributes=attributes
    ) as span:
        propagate.inject(carrier, trace.set_span_in_context(span))
        yield _within_limit(carrier) or None


@contextlib.contextmanager
def _span(
    task: tasks.Task, step: str, attempt: int, outcome: AskOutcome, parent: dict[str, str] | None
) -> Iterator[None]:
    from opentelemetry import context, propagate, trace

    attributes: dict[str, str | int] = {
        "perdure.workflow": task.workflow.lstrip("\0"),
        "perdure.run_id": task.run_id,
        "perdure.step": step,
        "perdure.attempt": attempt,
        "perdure.round": task.round,
    }
    if task.item is not None:
        attributes["perdure.item"] = task.item
    outside = context.attach(context.get_current() if parent is None else propagate.extract(parent))
    try:
        with trace.get_tracer("perdure").start_as_current_span(
            f"step {step}", kind=trace.SpanKind.CONSUMER, attributes=attributes
        ) as span:
            yield
            ended, raised = outcome()
            span.set_attribute("perdure.outcome", type(ended).__name__.lower())
            if isinstance(ended, tasks.Raised):
                span.set_status(trace.StatusCode.ERROR, str(ended.error))
                span.add_event(
                    "exception",
                    {
                        "exception.type": _qualified_name(raised),
                        "exception.message": ended.error.message,
                        "exception.stacktrace": ended.error.traceback,
                    },
                )
            elif isinstance(ended, tasks.Returned) and ended.ending is tasks.Ending.FAIL:
                span.set_status(trace.StatusCode.ERROR, ended.reason)
    finally:
        context.detach(outside)


def _qualified_name(kind: type) -> str:
    """As OpenTelemetry's `record_exception` gives it."""
    module = "" if kind.__module__ in (None, "builtins") else f"{kind.__module__}."
    return storable(module + kind.__qualname__)


def _within_limit(carrier: dict[str, str]) -> dict[str, str]:
    """A trace context cut to the limit of stored text. Short fields, such as ids, come first."""
    kept, room = {}, MAX_ERROR_TEXT
    for name, text in sorted(carrier.items(), key=lambda field: len(field[0]) + len(field[1])):
        name, value = storable(name), storable(text).encode()
        room -= len(name.encode())
        if room <= 0:
            break
        kept[name] = value[:room].decode(errors="ignore")
        room -= len(value)
    return kept
