"""What a run does with the reports of its steps: outcomes, effects, requests and output."""

from perdure.actors.accounts import kv_page
from perdure.actors.dispatch.execution import Execution
from perdure.actors.protocol import tasks
from perdure.actors.protocol.errors import InvalidWorkflow
from perdure.actors.run.instance import RunInstance
from perdure.actors.run.machine import decide
from perdure.actors.run.machine.node import Phase, Role
from perdure.actors.run.messages import NewRun
from perdure.storage.schema import events
from perdure.storage.schema.events import Entry
from perdure.storage.schema.records import Emission
from perdure.storage.schema.values import ErrorInfo
from perdure.storage.table import last_number, u64

CONFLICT = tasks.Lost("another commit changed a key that it read and wrote", counted=False)


def receive(run: RunInstance, execution: Execution, report: tasks.Report) -> bool:
    """Act on one report. True if a step has returned, which shows that the run gets on."""
    index, tracker = execution.node, run.services.tracker
    node = run.state.nodes[index]
    current = tracker.owned_by(run.ref).get(index) is execution
    # The fence had passed the report, but the run may have been decided since.
    wanted = current and node.phase is Phase.READY
    if wanted and not node.running and execution.began_at is not None:
        run.emit_status(events.StepStarted(execution.began_at, index, execution.worker))
    match report:
        case tasks.Ended():
            if current:
                tracker.release(execution)
            if wanted:
                _settle(run, execution, report.outcome)
                return isinstance(report.outcome, tasks.Returned)
        case tasks.Asked(question=question) if isinstance(question, tasks.Lookup):
            answer = _look_up(run, index, question)
            tracker.notify(execution, tasks.Answer(report.token, report.request, answer))
        case tasks.Asked() if wanted:
            tracker.answer(execution, report, _journal(run, index, report.question))
        case tasks.Asked():
            tracker.refuse(execution, report)
        case tasks.Progressed() if wanted:
            event = events.StepProgressed(run.now, index, report.done, report.total, report.note)
            run.emit_status(event)
        case tasks.Emitted() if wanted:
            _append_to_stream(run, index, report.value)
    return False


def _settle(run: RunInstance, execution: Execution, outcome: tasks.Outcome) -> None:
    state, index, now = run.state, execution.node, run.now
    if isinstance(outcome, tasks.Returned) and outcome.effects is not None:
        outcome = _commit_effects(run, outcome.effects) or outcome
    match outcome:
        case tasks.Returned():
            in_flight: tuple[int, ...] = ()
            if outcome.ending is tasks.Ending.SUCCEED and state.life.verdict is None:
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
            run.emit_all(decide.on_suspend(state, index, outcome.wait, now))
        case tasks.Split() if state.life.chosen is None:
            run.emit(events.MapExpanded(now, index, [run.stow(item) for item in outcome.items]))
        case tasks.Split():
            run.emit(events.StepSkipped(now, index, "another step returned Succeed"))
        case tasks.Missing():
            run.emit(events.StepLost(now, index, outcome.reason, counted=False))
            if state.life.blocked is None and state.nodes[index].phase is Phase.READY:
                run.block(index, outcome.reason, outcome.traceback)
        case tasks.Lost(counted=False) if not (state.nodes[index].running or state.life.chosen):
            state.graph.newly_ready.append(index)  # it never began, so there is nothing to record
        case tasks.Lost():
            run.emit_all(decide.on_loss(state, index, outcome, now))


def _commit_effects(run: RunInstance, effects: tasks.Effects) -> tasks.Outcome | None:
    """Stage a step's effects, or stage nothing and return what its outcome becomes instead."""
    kv, space = run.services.store.kv, u64(run.record.space)
    if any(tasks.kv_digest(kv.get(space + key)) != seen for key, seen in effects.reads.items()):
        return CONFLICT
    try:
        graphs = [run.services.catalog.resolve(spawn.workflow) for spawn in effects.spawns]
    except InvalidWorkflow as error:
        return tasks.Raised(ErrorInfo("InvalidWorkflow", str(error)), retryable=False)
    for key, value in effects.writes.items():
        kv.put(space + key, value)
    for spawn, graph in zip(effects.spawns, graphs, strict=True):
        _start_child(run, spawn, graph, None)
    return None


def _start_child(run: RunInstance, spawn: tasks.Spawn, graph: bytes, caller: int | None) -> None:
    record, start = run.record, run.state.life.start
    if run.peers.find(spawn.id) is None:
        child = NewRun(spawn.id, graph, spawn.input, record.account, record.space, caller=caller)
        child.priority, child.trace = start.priority, start.trace
        run.peers.create(child)


def _look_up(run: RunInstance, index: int, lookup: tasks.Lookup) -> object:
    committed, space = run.services.committed, run.record.space
    match lookup:
        case tasks.ReadBlob():
            return run.fetch(lookup.blob)
        case tasks.ReadKey():
            return committed.kv.get(u64(space) + lookup.key)
        case tasks.ReadKeys():
            return kv_page(committed, space, lookup.prefix, lookup.after)
        case tasks.ReadResult():  # False for a step that it may not read, None for no result
            state, node = run.state, run.state.nodes[index]
            step = state.plan.position.get(lookup.step)
            if step is None or (
                node.role is Role.STEP and not state.plan.is_ancestor(step, node.step)
            ):
                return False
            return state.nodes[step].result


def _journal(run: RunInstance, index: int, question: tasks.Question) -> Entry | str | None:
    """Record what a step asks for. The answer is its entry, if it has one yet, or an objection."""
    state, now = run.state, run.now
    if not isinstance(question, tasks.Remember | tasks.TakeInput | tasks.CallChild):
        run.services.work.flush()  # its start
        return None
    node, key = state.nodes[index], question.key
    if key not in (node.journal or ()):
        match question:
            case tasks.Remember():
                run.emit(events.EntryRecorded(now, index, key, Entry(run.stow(question.value))))
            case tasks.TakeInput() if question.name in state.inbox:
                run.emit(events.InputReceived(now, index, key, question.name))
            case tasks.TakeInput() if question.poll:
                run.emit(events.EntryRecorded(now, index, key, Entry()))
            case tasks.CallChild(child=child):
                try:
                    graph = run.services.catalog.resolve(child.workflow)
                except InvalidWorkflow as error:
                    return str(error)
                _start_child(run, child, graph, run.record.number)
                run.emit(events.EntryRecorded(now, index, key, Entry(child=child.id)))
    return (node.journal or {}).get(key)


def _append_to_stream(run: RunInstance, index: int, value: bytes) -> None:
    node, streams = run.state.nodes[index], run.services.store.streams
    if run.last_cursor is None:
        last = next(streams.scan(run.key, reverse=True), None)
        run.last_cursor = 0 if last is None else last_number(last[0])
    run.last_cursor += 1
    step = decide.label(run.state, node)
    emission = Emission(step, node.item, node.round, node.attempt, node.executions, run.stow(value))
    streams.put(run.key + u64(run.last_cursor), emission)
