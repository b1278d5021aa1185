"""Turns a run's state and log into what callers are shown. It is pure."""

import re
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping
from functools import cache
from itertools import islice
from operator import attrgetter
from typing import Any, TypeAlias

from msgspec.structs import asdict, replace

from perdure.actors.protocol.journal_keys import RAISED, parts_of
from perdure.actors.protocol.views import (
    EventView,
    Failure,
    Progress,
    RunInfo,
    StepInfo,
    StepStatus,
    moment,
)
from perdure.actors.run.activity_views import ActivityViews
from perdure.actors.run.machine.decide import label
from perdure.actors.run.machine.items import is_large, parts
from perdure.actors.run.machine.node import FIRST_SETTLED, UNDOING, Node, Phase, Role
from perdure.actors.run.machine.state import RunState
from perdure.storage.schema import events
from perdure.storage.schema.records import RunRecord
from perdure.storage.schema.values import Value

STATUS_OF_PHASE = {
    Phase.PENDING: StepStatus.PENDING,
    Phase.READY: StepStatus.PENDING,
    Phase.WAITING: StepStatus.WAITING,
    Phase.RETRYING: StepStatus.RETRYING,
    Phase.EXPANDED: StepStatus.RUNNING,
    Phase.COMPLETED: StepStatus.COMPLETED,
    Phase.SKIPPED: StepStatus.SKIPPED,
    Phase.FAILED: StepStatus.FAILED,
    Phase.PASSED_OVER: StepStatus.SKIPPED,
    Phase.CANCELLED: StepStatus.CANCELLED,
}

ORDER_OF_COUNTS = (
    *(StepStatus.FAILED, StepStatus.COMPLETED, StepStatus.CANCELLED, StepStatus.SKIPPED),
    *(StepStatus.RUNNING, StepStatus.WAITING, StepStatus.RETRYING, StepStatus.PENDING),
)

# The fields of events that are shown as they are. All others are the engine's own.
DETAILS = {
    *("priority", "reason", "name", "worker", "done", "total", "note", "error", "counted"),
    *("tags", "retry_of"),
}

BOOKKEEPING = (
    events.EntryChanged, events.UndoRegistered, events.SpawnsStored, events.SpawnsBuilt,
    events.CancelsDeferred, events.CancelsSent,
)  # fmt: skip
# An event, with the activity's call that it belongs to, if any, and with its kind.
ShownEvent: TypeAlias = tuple[events.RunEvent, StepInfo | None, str]


def bare_info(record: RunRecord) -> RunInfo:
    """All that is known of a run without its log."""
    return RunInfo(
        id=record.id,
        workflow=record.workflow,
        account=record.account,
        status=record.status,
        reason=record.reason,
        is_paused=record.status is events.RunStatus.PAUSED,
        created_at=moment(record.created_at),
        started_at=None,
        ended_at=None,
        closed_at=moment(record.closed_at),
        steps={},
        cleanup={},
        tags=dict(record.tags or {}),
        parent=record.parent,
        retry_of=record.retry_of,
    )


def info(
    record: RunRecord,
    state: RunState,
    delays: Mapping[int, str] = {},
    log: Iterable[events.RunEvent] = (),
    counted: Mapping[int, Counter[StepStatus]] = {},
) -> RunInfo:
    """`delays` says, by node, why an executor holds it up. `log` is read only for activities.

    `counted` is what `count_large_maps` gave, if that was called.
    """
    steps: dict[str, StepInfo] = {}
    cleanup: dict[str, StepInfo] = {}
    for index, node in state.graph.all_but_items():
        if node.role is not Role.UNDO or state.graph.spec(node).undoable:
            shown = steps if node.role is Role.STEP else cleanup
            shown[label(state, node)] = step_info(state, node, counted.get(index))
    for index in sorted(delays):
        if index < len(state.nodes) and (node := state.nodes[index]).phase is Phase.READY:
            shown = steps if node.role is Role.STEP else cleanup
            shown[label(state, node)] = replace(shown[label(state, node)], reason=delays[index])
    if state.labels:
        calls = ActivityViews()
        for event in log:
            calls.follow(event)
        steps |= calls.steps(state)
    return replace(
        bare_info(record),
        is_paused=state.lifecycle.paused,
        started_at=moment(state.lifecycle.began_at),
        ended_at=moment(state.lifecycle.decided_at),
        steps=steps,
        cleanup=cleanup,
        unread=state.unread,
    )


def count_large_maps(state: RunState) -> Generator[None, None, dict[int, Counter[StepStatus]]]:
    """By map, the statuses of its items. It yields after each part of them."""
    counted: dict[int, Counter[StepStatus]] = {}
    for index, node in state.graph.all_but_items():
        if is_large(len(node.item_range)):
            counted[index] = Counter()
            for part in parts(node.item_range):
                counted[index] += _count_statuses(state.nodes[part.start : part.stop])
                yield
    return counted


def failures(state: RunState) -> list[Failure]:
    """A map that failed is listed through its items, unless the failure was its own."""
    return [
        Failure(state.graph.spec(node).name, node.error, node.item, node.role in UNDOING)
        for node in state.nodes
        if node.error is not None
        and node.phase is Phase.FAILED
        and all(item.error != node.error for item in state.graph.items_of(node))
    ]


def history(
    state: RunState, log: Iterable[events.RunEvent], after: int = 0, limit: int | None = None
) -> list[EventView]:
    """Up to `limit` of the events that follow the first `after`. It reads `log` no further."""
    shown = islice(islice(shown_events(log, ActivityViews()), after, None), limit)
    return [event_view(state, *each) for each in shown]


def event_view(
    state: RunState, event: events.RunEvent, call: StepInfo | None, kind: str
) -> EventView:
    """One of `shown_events`, as an entry of the history."""
    if call is not None:
        content = _activity_content(call, kind, event)
        return EventView(kind, moment(event.at), call.name, None, *content)
    node = state.nodes[event.node] if isinstance(event, events.NodeEvent) else None
    step, item = (None, None) if node is None else (label(state, node), node.item)
    return EventView(kind, moment(event.at), step, item, *_content(event))


def shown_events(log: Iterable[events.RunEvent], calls: ActivityViews) -> Iterator[ShownEvent]:
    """Those that the history shows. `calls` must have followed all earlier ones."""
    return filter(None, (as_shown(event, calls) for event in log))


def as_shown(event: events.RunEvent, calls: ActivityViews) -> ShownEvent | None:
    """The next of `shown_events`, or None if the history leaves it out."""
    if (found := calls.follow(event)) is None:
        return None if _is_bookkeeping(event) else (event, None, kind_of(type(event)))
    return None if found[1] is None else (event, found[0], found[1])


def _is_bookkeeping(event: events.RunEvent) -> bool:
    if isinstance(event, events.EntryRecorded):
        return parts_of(event.key)[0] == RAISED
    return isinstance(event, BOOKKEEPING)


def _activity_content(
    call: StepInfo, kind: str, event: events.RunEvent
) -> tuple[dict[str, Any], Value | None]:
    """An activity's event, with the details that a step's event of that kind has."""
    if not isinstance(event, events.EntryRecorded | events.EntryChanged):
        return _content(event)
    entry = event.entry
    if kind == "step_completed":
        return {}, entry.value if entry.verdict is None else entry.verdict.result
    details: dict[str, Any] = {"worker": call.worker, "child": call.child}
    if kind == "step_lost":
        details = {"reason": call.reason}
    elif kind != "step_started":
        until = call.wake_at and call.wake_at.isoformat()
        details = {"error": call.error and asdict(call.error), "until": until}
    return {name: detail for name, detail in details.items() if detail is not None}, None


def status_of(node: Node) -> StepStatus:
    if node.is_exhausted and node.phase is Phase.RETRYING:
        return StepStatus.WAITING
    return StepStatus.RUNNING if node.running else STATUS_OF_PHASE[node.phase]


def _count_statuses(nodes: list[Node]) -> Counter[StepStatus]:
    """They may be very many, so most are counted by their phase alone."""
    special = [node for node in nodes if node.running or node.is_exhausted]
    phases = Counter(map(attrgetter("phase"), nodes)) - Counter(node.phase for node in special)
    counts = Counter(map(status_of, special))
    for phase, count in phases.items():
        counts[STATUS_OF_PHASE[phase]] += count
    return counts


def step_info(state: RunState, node: Node, counts: Counter[StepStatus] | None = None) -> StepInfo:
    spec = state.graph.spec(node)
    wait, wake_at = (node.wait, node.wake_at) if node.phase < FIRST_SETTLED else (None, None)
    awaited = None if wait is None else (node.journal or {}).get(wait.key)
    items = None
    if node.items is not None:
        counts = counts or _count_statuses(state.graph.items_of(node))
        items = {status: counts[status] for status in ORDER_OF_COUNTS if status in counts}
    after = spec.after if node.role is Role.STEP else ()
    return StepInfo(
        name=label(state, node),
        status=status_of(node),
        after=tuple(state.plan.steps[parent].name for parent in after),
        attempt=node.attempt,
        round=node.round,
        losses=node.losses,
        started_at=moment(node.started_at),
        ended_at=moment(node.ended_at),
        worker=node.worker,
        progress=None if node.progress is None else Progress(*node.progress),
        error=node.error,
        reason=node.reason,
        waiting_for=None if wait is None else wait.input,
        child=None if awaited is None else awaited.child,
        wake_at=moment(wake_at),
        items=items,
    )


@cache
def kind_of(event_class: type) -> str:
    return re.sub(r"(?<=.)(?=[A-Z])", "_", event_class.__name__).lower()


def _content(event: events.RunEvent) -> tuple[dict[str, Any], Value | None]:
    """An event's details, as plain data, and the value that it carries."""
    fields = asdict(event)
    value, until = fields.get("value"), fields.get("until")
    details = {name: field for name, field in fields.items() if name in DETAILS}
    match event:
        case events.RunStarted():
            value, until = event.input, event.queued_until
        case events.RunDecided(verdict=verdict):
            value = verdict.result
            details = {"status": str(verdict.status), "reason": verdict.reason}
        case events.StepWaiting(wait=wait):
            until, details = wait.until, {"name": wait.input}
        case events.EntryRecorded(key=key, entry=entry):
            kind, name = parts_of(key)
            value, details = entry.value, {"call": kind, "name": name, "child": entry.child}
            if entry.error is not None:
                value, details["error"] = None, entry.error
        case events.StepInherited():
            details = {"round": event.round}
        case events.MapExpanded():
            details = {"items": len(event.items)}
    if "error" in details:
        details["error"] = asdict(details["error"])
    if until is not None:
        details["until"] = moment(until).isoformat()
    return {name: detail for name, detail in details.items() if detail is not None}, value
