"""What a run does with the reports of its steps: outcomes, effects, requests and output."""

from typing import cast, get_args

from perdure.actors.accounts import kv_page
from perdure.actors.dispatch.execution import INTERRUPTED, Execution
from perdure.actors.protocol import tasks
from perdure.actors.run import contention, durable_calls, effects, spawning
from perdure.actors.run.instance import RunInstance
from perdure.actors.run.log import start_of
from perdure.actors.run.machine import activities, decide, partial_work, waits
from perdure.actors.run.machine.node import READY, Phase, Role
from perdure.storage.schema import events
from perdure.storage.schema.values import Value, are_inline
from perdure.storage.store import Store
from perdure.storage.table import u64

LOOKUPS = frozenset(get_args(tasks.Lookup))
SUCCEED = tasks.Ending.SUCCEED


def receive(run: RunInstance, execution: Execution, report: tasks.Report) -> bool:
    """Act on one report. True if a step has returned, which shows that the run gets on."""
    index, tracker = execution.node, run.services.tracker
    node = run.state.nodes[index]
    current = tracker.owned_by(run.ref).get(index) is execution
    # The fence had passed the report, but the run may have been decided since.
    wanted = current and node.phase is READY
    if wanted and not node.running and execution.began_at is not None:
        run.emit_status(events.StepStarted(execution.began_at, index, execution.worker))
    if type(report) is tasks.Ended:
        outcome = report.outcome
        if wanted and not _is_prepared_for(run, index, outcome):
            tracker.report_again(execution, report)
            return False
        if current:
            tracker.release(execution)
            if run.followers:
                run.followers.pop(index, None)
        if (parked := tracker.parked.by_run.get(run.record.number)) is not None:
            parked.is_sound = wanted and isinstance(outcome, tasks.Suspended)
            if not parked.is_sound or parked.token != report.token:
                tracker.parked.drop(run.record.number)
        if wanted:
            if tracker.is_crowded or run.services.backlog.lines:
                run.forerunner = execution if _is_progress(outcome) else None
            _settle(run, execution, outcome)
        if execution.stored_ahead:
            spawning.drop_unused(run, execution)
        if execution.contested is not None:
            contention.after_execution(run, execution)
        return wanted and type(outcome) is tasks.Returned
    if type(report) is tasks.Asked:
        _answer(run, execution, report, wanted=wanted)
    elif wanted and type(report) is tasks.Progressed:
        event = events.StepProgressed(
            run.now, index, report.done, report.total, report.note, report.call
        )
        run.emit_status(event)
    elif wanted and type(report) is tasks.Emitted:
        effects.append_to_stream(run, index, report.value, report.call)
    return False


def _is_prepared_for(run: RunInstance, index: int, outcome: tasks.Outcome) -> bool:
    """A large map's beginning and end take several turns, each of which does a part."""
    if type(outcome) is tasks.Returned or type(outcome) is tasks.Raised:
        owner = run.state.nodes[index].map
        return owner is None or decide.prepare_to_gather(run.state, owner)
    return type(outcome) is not tasks.Split or run.state.prepare_items(index, outcome.items)


def _answer(run: RunInstance, execution: Execution, asked: tasks.Asked, *, wanted: bool) -> None:
    tracker, question = run.services.tracker, asked.question
    if type(question) in LOOKUPS:
        # In its turn at a key, a step must see the last turn's write, once that has committed.
        is_early = execution.contested is not None and bool(run.services.store.kv.staged)
        keys = run.services.store if is_early else run.services.committed
        answer = _look_up(run, execution.node, cast(tasks.Lookup, question), keys)
        send = tracker.answer if is_early else tracker.notify
        send(execution, tasks.Answer(asked.token, asked.request, answer))
    elif wanted and type(question) is tasks.ConfirmStart:
        run.services.work.flush()
        tracker.answer(execution, tasks.Answer(asked.token, asked.request))
    elif wanted and type(question) is tasks.StoreSlices:
        blobs = spawning.store_ahead(run, execution, question.slices)
        tracker.answer(execution, tasks.Answer(asked.token, asked.request, blobs))
    # A replay could not get past a call that is missing from the middle of its journal.
    elif wanted and not execution.may_have_gap:
        durable_calls.receive(run, execution, asked, cast(tasks.JournalRequest, question))
    else:
        tracker.refuse(execution, asked)


def _is_progress(outcome: tasks.Outcome) -> bool:
    """Not a loop's round, a wait or a failure, after which a step goes behind the others."""
    if isinstance(outcome, tasks.Returned):
        return outcome.ending is not tasks.Ending.CONTINUE
    return isinstance(outcome, tasks.Split | tasks.Yielded)


def _settle(run: RunInstance, execution: Execution, outcome: tasks.Outcome) -> None:
    state, index, now = run.state, execution.node, run.now
    if type(outcome) is tasks.Returned and outcome.effects is not None:
        outcome = contention.commit_in_turn(run, execution, None, outcome.effects) or outcome
    if type(outcome) is tasks.Yielded:
        durable_calls.settle_call(run, execution, outcome.key, outcome.outcome)
        run.emit(events.StepWoke(now, index))
        return
    if type(outcome) is tasks.CallOverdue:
        durable_calls.settle_call(run, execution, outcome.key, outcome.outcome)
        reason = "one of its activities ran out of time"
        outcome = tasks.Lost(reason, counted=False, alone=execution.refused_to_stop)
    elif state.nodes[index].journal and not isinstance(outcome, tasks.Lost):
        for key in activities.running(state, index):
            durable_calls.settle_call(run, execution, key, INTERRUPTED)
    match outcome:
        case tasks.Returned():
            in_flight: tuple[int, ...] = ()
            if outcome.ending is SUCCEED and state.lifecycle.verdict is None:
                run.services.tracker.withdraw(run.ref)
                in_flight = tuple(run.services.tracker.owned_by(run.ref))
            value = run.stow(outcome.value)
            run.emit_all(decide.on_return(state, index, outcome, value, in_flight, now))
        case tasks.Raised():
            if execution.refused_to_stop:
                run.emit(events.StepLost(now, index, "it would not stop", False, alone=True))
            if state.nodes[index].phase is Phase.READY:
                run.emit(decide.on_raise(state, index, outcome, now))
        case tasks.Suspended():
            if outcome.queue is not None and state.nodes[index].last_answer <= outcome.seen:
                run.queues[index] = outcome.queue, outcome.queued_call
                if execution.reserved_in is None:  # it may have run only to name that queue
                    run.orders[index] = execution.order
            run.emit_all(waits.on_suspend(state, index, outcome, now))
        case tasks.Split() if state.lifecycle.chosen is None:
            run.emit(events.MapExpanded(now, index, _stow_all(run, outcome.items)))
        case tasks.Split():
            run.emit(events.StepSkipped(now, index, "another step returned Succeed"))
        case tasks.Missing():
            run.emit(events.StepLost(now, index, outcome.reason, counted=False))
            if state.lifecycle.blocked is None and state.nodes[index].phase is Phase.READY:
                run.block(
                    index, outcome.reason, outcome.traceback, only_arguments=outcome.only_arguments
                )
        case tasks.Lost(counted=False) if not (
            state.nodes[index].running or state.lifecycle.chosen
        ):
            state.graph.newly_ready.append(index)  # it never began, so there is nothing to record
        case tasks.Lost():
            run.emit_all(activities.on_loss(state, index, outcome, now))


def _stow_all(run: RunInstance, items: list[bytes]) -> list[Value]:
    return cast(list[Value], items) if are_inline(items) else [run.stow(item) for item in items]


def _look_up(run: RunInstance, index: int, lookup: tasks.Lookup, keys: Store) -> object:
    """`keys` is the view of the store from which KV keys are read."""
    space = run.record.space
    match lookup:
        case tasks.ReadBlob():
            return run.fetch(lookup.blob)
        case tasks.ReadKey():
            return keys.kv.get(u64(space) + lookup.key)
        case tasks.ReadKeys():
            return kv_page(keys, space, lookup.prefix, lookup.after)
        case tasks.ReadResult():  # False for a step that it may not read, None for no result
            state, node = run.state, run.state.nodes[index]
            step = state.plan.position.get(lookup.step)
            if step is None or (
                node.role is Role.STEP and not state.plan.is_ancestor(step, node.step)
            ):
                return False
            return state.nodes[step].result
        case tasks.ReadTags():
            return run.state.lifecycle.tags
        case tasks.ReadEarlierCalls():
            return partial_work.earlier_calls(run.state, run.state.nodes[index])
        case tasks.ReadChildStart():
            if (child := run.services.retries.latest(lookup.id)) is None:
                return None
            input = start_of(run.services.store, child).input
            return child.workflow, run.services.store.fetch(u64(child.number), input)
        case tasks.FindClash():
            return spawning.find_clash(run, lookup.spawns)
        case tasks.ReadChild():
            child = run.peers.find(lookup.id)
            return child and child.workflow
