"""What a run does with its steps' durable calls: it records each in the step's journal.

An execution keeps a copy of its journal. It is sent the changes, in order and only once they have
committed, with the answer to each request; and as they come, if it asks to follow them.
"""

from typing import cast

from msgspec.structs import replace

from perdure.actors.dispatch.execution import Execution
from perdure.actors.protocol import tasks
from perdure.actors.protocol.errors import InvalidWorkflow, RunConflict, TooManyTags
from perdure.actors.protocol.tasks import NO_REQUEST
from perdure.actors.run import contention, effects
from perdure.actors.run.instance import RunInstance
from perdure.actors.run.log import start_of
from perdure.actors.run.machine import activities, waits
from perdure.storage.schema import events, values
from perdure.storage.schema.events import Attempts, AttemptState, Entry, Site, UndoCall
from perdure.storage.schema.values import ErrorInfo


def receive(
    run: RunInstance, execution: Execution, asked: tasks.Asked, request: tasks.JournalRequest
) -> None:
    index, tracker = execution.node, run.services.tracker
    run.followers.setdefault(index, execution.task.journal_order)
    value: object = None
    must_commit = True
    match request:
        case tasks.BeginActivity():
            value = must_commit = _begin(run, execution, request, asked.request != NO_REQUEST)
        case tasks.EndActivity():
            value = _end(run, execution, request)
        case tasks.OpenCall():
            run.emit_all(waits.on_open(run.state, index, request, run.now))
            must_commit = False  # until it has its answer, the step does nothing that rests on it
        case tasks.CancelCall():
            _cancel(run, execution, request.key)
        case tasks.ReopenCall():
            run.emit_all(waits.on_reopen(run.state, index, request.key, run.now))
        case tasks.Follow():
            run.followers[index], execution.follows = request.after, True
        case _:
            value = _record(run, index, request)
    has_news = run.state.nodes[index].last_answer > run.followers[index]
    if has_news or (must_commit and asked.request != NO_REQUEST):
        run.services.work.flush()
        tracker.answer(execution, _with_changes(run, execution, asked.request, value))
    elif asked.request != NO_REQUEST:
        tracker.notify(execution, tasks.Answer(asked.token, asked.request, value))


def send_answers(run: RunInstance) -> None:
    """Tell the executions that follow their journals of the answers that they have not had."""
    tracker = run.services.tracker
    for index in run.state.journals.answered:
        execution, seen = tracker.owned_by(run.ref).get(index), run.followers.get(index)
        if execution and execution.follows and run.state.nodes[index].last_answer > (seen or 0):
            tracker.answer(execution, _with_changes(run, execution, NO_REQUEST, None))


def settle_call(
    run: RunInstance,
    execution: Execution,
    key: str,
    outcome: tasks.Returned | tasks.Raised | tasks.Lost,
) -> None:
    """End an activity's attempt, unless it has ended already."""
    index = execution.node
    if (attempts := _running(run, index, key)) is None:
        return
    if isinstance(outcome, tasks.Returned) and outcome.effects is not None:
        outcome = contention.commit_in_turn(run, execution, key, outcome.effects) or outcome
    if execution.contested is not None:
        run.services.tracker.key_queues.end_turns(execution, key)
    if isinstance(outcome, tasks.Returned):
        run.emit(events.EntryRecorded(run.now, index, key, Entry(run.stow(outcome.value))))
    elif isinstance(outcome, tasks.Lost):
        run.emit(activities.on_call_lost(run.state, index, key, attempts, outcome, run.now))
    else:
        run.emit(activities.on_raise(run.state, index, key, attempts, outcome, run.stow, run.now))


def _with_changes(
    run: RunInstance, execution: Execution, request: int, value: object
) -> tasks.Answer:
    journals, index = run.state.journals, execution.node
    changes = journals.changes_after(index, run.followers[index])
    run.followers[index] = journals.changes
    return tasks.Answer(execution.task.token, request, value, entries=changes)


def _begin(run: RunInstance, execution: Execution, begin: tasks.BeginActivity, asks: bool) -> bool:
    """A call that does not ask has begun already. A crash may lose that, but not its key."""
    state, index, tracker = run.state, execution.node, run.services.tracker
    entry = state.journals.entry(index, begin.key)
    if entry is not None and (entry.is_answered or entry.is_exhausted):
        return False  # a person has settled it meanwhile, or has yet to
    may_run = not (asks and _must_stop(run, begin.site))
    if may_run and execution.contested is not None:
        may_run = contention.may_attempt(run, execution, begin)
    if may_run and tracker.is_live(execution):
        may_run = tracker.watchdog.begin_call(execution, begin)
    if begin.undo is not None:
        label = entry.site.label if entry and entry.site else None
        label = label or activities.next_label(state, begin.activity)
        _register_undo(run, index, begin.key, begin.undo, label)
    if event := activities.on_begin(state, index, begin, may_run=may_run, now=run.now):
        run.emit_status(event)
    return may_run


def _end(run: RunInstance, execution: Execution, end: tasks.EndActivity) -> bool:
    run.services.tracker.watchdog.end_call(execution, end.key)
    settle_call(run, execution, end.key, end.outcome)
    entry = run.state.journals.entry(execution.node, end.key)
    return _must_stop(run, None if entry is None else entry.site)


def _must_stop(run: RunInstance, site: Site | None) -> bool:
    """A function is one long execution, so a pause, a gate or closing stop it between calls."""
    if site is None or not site.replayed:
        return False
    return run.state.lifecycle.held or not run.services.tracker.takes_new_work(run.record.account)


def _running(run: RunInstance, index: int, key: str) -> Attempts | None:
    entry = run.state.journals.entry(index, key)
    attempts = None if entry is None else entry.attempts
    return attempts if attempts and attempts.state is AttemptState.RUNNING else None


def _cancel(run: RunInstance, execution: Execution, key: str) -> None:
    run.services.tracker.watchdog.end_call(execution, key)
    run.emit_all(waits.on_cancel(run.state, execution.node, key, run.now))
    entry = run.state.journals.entry(execution.node, key)
    if entry is not None and entry.child is not None and entry.verdict is None:
        run.cancel_child(entry.child, f"its call in run {run.record.id!r} was cancelled")


def _record(run: RunInstance, index: int, request: tasks.Recording) -> ErrorInfo | None:
    """Record a call that needs no attempts. The result is why it was refused, if it was."""
    old, site = run.state.journals.entry(index, request.key), request.site
    if old is not None and not (old.open and isinstance(request, tasks.Remember)):
        return None
    try:
        entry = _entry_for(run, index, request)
    except (InvalidWorkflow, RunConflict, TooManyTags) as error:
        refusal = ErrorInfo(type(error).__name__, str(error))
        if site is None or not site.replayed:
            return refusal
        entry = Entry(site=site, error=refusal)  # a function may catch it, and must again
    run.emit(events.EntryRecorded(run.now, index, request.key, entry))
    return None


def _entry_for(run: RunInstance, index: int, request: tasks.Recording) -> Entry:
    site = request.site
    match request:
        case tasks.Remember():
            value = None if request.value is None else run.stow(request.value)
            return Entry(value, site=site, error=request.error)
        case tasks.RecordTime():
            return Entry(values.encode_plain(run.now), site=site)
        case tasks.RecordOutput():
            effects.append_to_stream(run, index, request.value)
        case tasks.RecordTags():
            effects.add_tags(run, request.tags)
        case tasks.RecordSpawn(child=child):
            effects.spawn(run, child, effects.graph_of(run, child))
            return Entry(values.encode_plain(child.id), site=site)
        case tasks.KeepAnswer():
            return replace(request.answer, site=_site_of(run, index, request))
        case tasks.CallChild():
            return _call_child(run, index, request)
    return Entry(site=site)


def _call_child(run: RunInstance, index: int, call: tasks.CallChild) -> Entry:
    """Start the child. A retry may keep it, retry it in turn, or start it under its old keys."""
    graph, earlier, retries = (
        effects.graph_of(run, call.child),
        call.continues,
        run.services.retries,
    )
    if call.activity is not None and call.activity not in run.services.catalog.code:
        raise InvalidWorkflow(
            f"activity {call.activity!r} has an executor of its own, but its code is not known to "
            "the host; list it among the system's workflows, or define it outside its caller"
        )
    old = retries.latest(earlier.child) if earlier and earlier.child else None
    nonce = start_of(run.services.store, old).nonce if old else earlier and earlier.site.nonce
    site = replace(_site_of(run, index, call), nonce=nonce or run.peers.new_nonce())
    if old is not None and old.verdict is not None and old.verdict.result is not None:
        return Entry(None, old.id, run.copy_verdict(old.number, old.verdict), site)
    child = effects.child_of(run, call.child, graph)
    if old is not None and call.activity is None:
        if old.closed_at is None:
            raise RunConflict(f"a person is retrying the child as run {old.id!r}; wait for that")
        child = replace(retries.describe(old, child.id), parent=child.parent)
    if run.peers.find(child.id) is None:
        run.peers.create(replace(child, caller=run.record.number, nonce=site.nonce))
    return Entry(child=child.id, site=site)


def _site_of(run: RunInstance, index: int, call: tasks.CallChild | tasks.KeepAnswer) -> Site:
    """An activity's call gets its label here, and has its undo registered."""
    if call.activity is None:
        return call.site or Site()
    label = activities.next_label(run.state, call.activity)
    if call.undo is not None:
        _register_undo(run, index, call.key, call.undo, label)
    return replace(call.site or Site(), label=label)


def _register_undo(run: RunInstance, index: int, key: str, undo: UndoCall, label: str) -> None:
    """Clean-up is not itself undone."""
    if run.state.lifecycle.verdict is None and f"{index}/{key}" not in run.state.undos:
        arguments = run.stow(cast(bytes, undo.arguments))
        undo = replace(undo, spec=replace(undo.spec, name=label), arguments=arguments)
        run.emit(events.UndoRegistered(run.now, index, key, undo))
