"""What a run does with the reports of its steps: outcomes, effects, requests and output."""

from typing import TYPE_CHECKING

from perdure.actors import tasks
from perdure.actors.accounts import kv_page
from perdure.actors.errors import InvalidWorkflow
from perdure.actors.execution import Execution
from perdure.actors.run import decide
from perdure.actors.run.node import Phase, Role
from perdure.storage import events
from perdure.storage.events import Entry
from perdure.storage.records import Emission
from perdure.storage.table import last_number, u64
from perdure.storage.values import ErrorInfo

if TYPE_CHECKING:
    from perdure.actors.run.actor import RunActor

CONFLICT = tasks.Lost("another commit changed a key that it read and wrote", counted=False)


def receive(run: "RunActor", execution: Execution, report: tasks.Report) -> None:
    index, broker = execution.node, run.engine.broker
    current = run.mailbox.executions.get(index) is execution
    # The fence had passed the report, but the run may have been decided since.
    wanted = current and run.state.nodes[index].phase is Phase.READY
    if wanted and not execution.announced and execution.began_at is not None:
        execution.announced = True
        run.emit_status(events.StepStarted(execution.began_at, index, execution.worker))
    match report:
        case tasks.Ended():
            if wanted:
                _settle(run, execution, report.outcome)
            elif current:
                del run.mailbox.executions[index]
        case tasks.Asked(question=question) if isinstance(question, tasks.Lookup):
            answer = _look_up(run, index, question)
            broker.notify(execution, tasks.Answer(report.token, report.request, answer))
        case tasks.Asked() if wanted:
            broker.answer(execution, report, _journal(run, index, report.question))
        case tasks.Asked():
            broker.refuse(execution, report)
        case tasks.Progressed() if wanted:
            event = events.StepProgressed(run.now, index, report.done, report.total, report.note)
            run.emit_status(event)
        case tasks.Emitted() if wanted:
            _append_to_stream(run, index, report.value)


def _settle(run: "RunActor", execution: Execution, outcome: tasks.Outcome) -> None:
    state, index, now = run.state, execution.node, run.now
    del run.mailbox.executions[index]
    if isinstance(outcome, tasks.Returned) and outcome.effects is not None:
        outcome = _commit_effects(run, outcome.effects) or outcome
    match outcome:
        case tasks.Returned():
            in_flight: tuple[int, ...] = ()
            if outcome.ending is tasks.Ending.SUCCEED and state.life.verdict is None:
                run.engine.broker.withdraw(run.mailbox)
                in_flight = tuple(run.mailbox.executions)
            value = run.stow(outcome.value)
            run.emit_all(decide.on_return(state, index, outcome, value, in_flight, now))
            run.mailbox.crashes = 0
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
        case tasks.Lost(counted=False) if not (execution.announced or state.life.chosen):
            state.graph.newly_ready.append(index)  # it never began, so there is nothing to record
        case tasks.Lost():
            run.emit_all(decide.on_loss(state, index, outcome, now))


def _commit_effects(run: "RunActor", effects: tasks.Effects) -> tasks.Outcome | None:
    """Stage a step's effects, or stage nothing and return what its outcome becomes instead."""
    engine, space = run.engine, u64(run.record.space)
    kv = engine.store.kv
    if any(tasks.kv_digest(kv.get(space + key)) != seen for key, seen in effects.reads.items()):
        return CONFLICT
    try:
        graphs = [engine.catalog.resolve(spawn.workflow) for spawn in effects.spawns]
    except InvalidWorkflow as error:
        return tasks.Raised(ErrorInfo("InvalidWorkflow", str(error)), retryable=False)
    for key, value in effects.writes.items():
        kv.put(space + key, value)
    for spawn, graph in zip(effects.spawns, graphs, strict=True):
        _start_child(run, spawn, graph, None)
    return None


def _start_child(run: "RunActor", spawn: tasks.Spawn, graph: bytes, caller: int | None) -> None:
    record, start = run.record, run.state.life.start
    if run.engine.runs.find(spawn.id) is None:
        run.engine.runs.create(
            spawn.id,
            graph,
            spawn.input,
            record.account,
            record.space,
            priority=start.priority,
            caller=caller,
            trace=start.trace,
        )


def _look_up(run: "RunActor", index: int, lookup: tasks.Lookup) -> object:
    committed, space = run.engine.committed, run.record.space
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


def _journal(run: "RunActor", index: int, question: tasks.Question) -> Entry | str | None:
    """Record what a step asks for. The answer is its entry, if it has one yet, or an objection."""
    state, now = run.state, run.now
    if not isinstance(question, tasks.Remember | tasks.TakeInput | tasks.CallChild):
        run.engine.commits.flush()  # its start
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
                    graph = run.engine.catalog.resolve(child.workflow)
                except InvalidWorkflow as error:
                    return str(error)
                _start_child(run, child, graph, run.record.number)
                run.emit(events.EntryRecorded(now, index, key, Entry(child=child.id)))
    return (node.journal or {}).get(key)


def _append_to_stream(run: "RunActor", index: int, value: bytes) -> None:
    node, streams = run.state.nodes[index], run.engine.store.streams
    if run.last_cursor is None:
        last = next(streams.scan(run.key, reverse=True), None)
        run.last_cursor = 0 if last is None else last_number(last[0])
    run.last_cursor += 1
    step = decide.label(run.state, node)
    emission = Emission(step, node.item, node.round, node.attempt, node.executions, run.stow(value))
    streams.put(run.key + u64(run.last_cursor), emission)
    run.engine.waiters.touch(run.record.number)
