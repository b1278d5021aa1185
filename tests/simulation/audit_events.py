"""What must be true when an event becomes durable. Each check runs before its trail follows."""

from functools import partial

from perdure import RunStatus
from perdure.actors.protocol import tasks
from perdure.storage.schema import events
from tests.simulation.probe import ON_FINISH, UNDO, decode
from tests.simulation.trail import DONE, is_cleanup
from tests.simulation.violation import require


def check_run_event(audit, trail, event):
    require(trail.closed_at is None, "G5", "{} is closed, but got {}", trail, event)
    match event:
        case events.RunStarted() if event.scheduled_at is not None and event.inherited is None:
            tick = trail.record.id, trail.record.space
            require(tick not in audit.ticks, "schedule", "the tick {} started two runs", tick)
            require(event.at >= event.scheduled_at, "schedule", "{} started early", trail)
            if "@by-hand-" in trail.record.id:
                audit.triggers -= 1
                require(audit.triggers >= 0, "schedule", "a trigger started two runs")
            audit.ticks.add(tick)
            audit.world.note("tick", trail)
        case events.RunBegan():
            require(event.at >= trail.start.queued_until, "timer", "{} began early", trail)
            require(not ahead_of(audit, trail), "limit", "{} began out of its turn", trail)
        case events.InputSent():
            require(event.value not in trail.inputs, "G1", "{} got one input twice", trail)
        case events.RunDecided():
            require(trail.verdict is None, "G5", "{} was decided twice", trail)
            _check_verdict(trail, event.verdict)
        case events.RunClosed():
            _check_closing(audit, trail)


def check_record(trail, before):
    """A run's record, which callers are shown, agrees with its log."""
    record, verdict = trail.record, trail.verdict
    require(record.verdict in (None, verdict), "G5", "{} shows another outcome", trail)
    require(before.verdict in (None, record.verdict), "G5", "{} changed its outcome", trail)
    require(record.closed_at == trail.closed_at, "G5", "{} is closed by one account only", trail)
    if record.closed_at is not None:
        require(record.reason == verdict.reason, "G5", "{} ended for another reason", trail)
    if verdict is not None:
        require(record.status is verdict.status, "G5", "{} shows {}", trail, record.status)
    elif trail.blocked:
        require(record.status is RunStatus.BLOCKED, "G6", "{} hides that it is blocked", trail)


def ahead_of(audit, trail):
    """The older runs that hold its serial key."""
    record = trail.record
    return [
        other
        for other in audit.unclosed()
        if other.number < trail.number
        and record.serial_key is not None
        and (other.record.space, other.record.serial_key) == (record.space, record.serial_key)
    ]


def _check_verdict(trail, verdict):
    failed = [
        name
        for name, node in trail.nodes.items()
        if node.settled == "failed" and (name[1] is None or not trail.spec(name[0]).collect)
    ]
    if verdict.status is RunStatus.COMPLETED:
        undone = [
            s.name for s in trail.graph.steps if trail.nodes[s.name, None].settled not in DONE
        ]
        require(not failed, "G5", "{} completed, though {} failed", trail, failed)
        require(trail.chosen or not undone, "G5", "{} completed without {}", trail, undone)
    elif verdict.status is RunStatus.FAILED:
        timed_out = verdict.error.type == "WorkflowTimeout" and trail.graph.timeout
        require(failed or timed_out, "G8", "{} failed, though none of its steps did", trail)


def _check_closing(audit, trail):
    require(trail.verdict is not None, "G5", "{} closed with no outcome", trail)
    running = [job for job in audit.world.workers.jobs.values() if job.trail is trail]
    require(not running, "G5", "{} closed while {} ran", trail, running)
    owed = [] if trail.graph.on_finish is None else [(ON_FINISH, None)]
    if trail.verdict.status is not RunStatus.COMPLETED:
        owed += [
            (UNDO + function, item)
            for (function, item), node in trail.nodes.items()
            if not is_cleanup(function)
            and trail.spec(function).undoable
            and any(job.acted for job in node.jobs)
        ]
        owed += [(function, None) for function in trail.owed_undos]
    for name in owed:
        require(trail.nodes[name].settled, "clean-up", "{} closed without {!r}", trail, name)


def check_node_event(audit, trail, name, event):
    node = trail.nodes[name]
    if isinstance(event, events.EntryRecorded | events.InputReceived):
        _check_entry(audit, trail, node, event)
        return
    require(node.settled is None, "G2", "{} had settled {!r}, and got {}", trail, name, event)
    undecided = trail.verdict is None or is_cleanup(name[0])
    require(undecided, "G4", "{} is decided, but {!r} wrote {}", trail, name, event)
    match event:
        case events.StepStarted():
            require(node.jobs, "G2", "{!r} of {} was never dispatched", name, trail)
        case events.StepProgressed():
            in_time = node.jobs and (event.done, event.note) not in trail.refused_progress
            require(in_time, "G4", "{!r} of {} was fenced off, but wrote {}", name, trail, event)
        case events.EntryChanged():
            _check_change(trail, node, event)
        case events.UndoRegistered():
            require(not node.is_answered(event.key), "G2", "{} owes an undo too late", trail)
        case events.StepInherited():
            is_first = trail.start.inherited is not None and not (
                node.running or node.has_inherited
            )
            require(is_first, "retry", "{!r} of {} inherits out of turn", name, trail)
        case events.StepWaiting() if trail.start.inherited and not node.jobs:
            require(event.wait.until, "G6", "{!r} of {} waits to inherit for ever", name, trail)
        case events.StepSettled():
            asked = name[0], decode(audit.stored.value(trail.number, event.value))
            require(asked in trail.by_hand, "G1", "{!r} of {} was settled unasked", name, trail)
        case events.StepWoke() if not node.resting:
            _check_outcome(audit, trail, name, event)
        case events.StepWoke():
            is_asked = node.is_exhausted or trail.hurries
            due = node.wait is not None or is_asked or node.until <= event.at
            require(due, "timer", "{!r} of {} woke early", name, trail)
        case events.StepLost():
            if event.counted:
                _check_loss(trail, name)
        case _ if node.items is not None:
            items = [trail.nodes[name[0], item].settled for item in range(node.items)]
            require(all(items), "G5", "the map {!r} of {} settled before its items", name, trail)
        case events.StepFailed() | events.StepExhausted() if event.error.type == "StepLost":
            _check_loss(trail, name)
        case _:
            _check_outcome(audit, trail, name, event)


def _check_entry(audit, trail, node, event):
    entry = getattr(event, "entry", None)
    if entry is not None and entry.verdict is not None:
        child = audit.by_id.get(entry.child)
        record = child and audit.stored.record(child.number)
        if record is not None:
            same = record.verdict is not None and record.verdict.status is entry.verdict.status
            require(same, "G1", "{} was told another outcome of {}", trail, child)
        return
    old = node.journal.get(event.key)
    require(old is None or old.open, "G2", "{} recorded {!r} twice", trail, event.key)
    late = entry is not None and entry.value in trail.refused_memos
    require(not late, "G4", "a step of {} was fenced off, but wrote {}", trail, event)
    if entry == events.Entry() and old is not None:
        is_due = old.until is not None and old.until <= event.at
        require(is_due, "timer", "a wait of {} ran out early", trail)
    is_result = entry is not None and entry.error is None and not entry.child
    is_inherited = node.has_inherited and old is None
    if is_result and "/activity/" in event.key and not is_inherited:
        outcome = node.jobs[-1].attempts.get(event.key)
        value = audit.stored.value(trail.number, entry.value)
        is_its = isinstance(outcome, tasks.Returned) and outcome.value == value
        require(is_its, "G4", "{} is not what the newest dispatch of {} said", event, trail)
        audit.apply_effects(trail, outcome.effects)
    if entry is None:
        listens = old is not None and event.name in old.site.inputs and not old.cancelled
        require(listens, "G1", "{} gave input to {!r}, which does not wait", trail, event.key)


def _check_change(trail, node, event):
    """An answer stays, unless its caller gives up on the call without having seen it."""
    old = node.journal.get(event.key)
    stays = not node.is_answered(event.key) or event.entry.cancelled or old.cancelled
    require(stays, "G2", "{} opened {!r} again", trail, event.key)
    if old is not None and old.until is not None and event.entry.attempts is not None:
        is_due = trail.hurries or old.until <= event.at or event.entry.until == old.until
        require(is_due, "timer", "a backoff of {} ended early", trail)
    before = old.attempts.losses if old is not None and old.attempts else 0
    if event.entry.attempts is not None and event.entry.attempts.losses > before:
        require(node.may_be_lost, "G8", "{!r} of {} pays for a loss not its own", event.key, trail)


def _check_loss(trail, name):
    node = trail.nodes[name]
    require(node.may_be_lost, "G8", "{!r} of {} pays for a loss not its own", name, trail)
    node.may_be_lost = False


def _check_outcome(audit, trail, name, event):
    """The event is the outcome of the node's newest dispatch, which was still in good standing."""
    jobs = trail.nodes[name].jobs
    require(jobs, "G2", "{!r} of {} got {} without running", name, trail, event)
    job = jobs[-1]
    require(job.outcome and not job.recorded, "G4", "{} is not the outcome of {}", event, job)
    job.recorded = True
    error = getattr(event, "error", None)
    if error is not None and error.type == "StepTimeout":
        require(job.timed_out, "G8", "{} did not time out", job)
        return
    require(not job.stale, "G4", "{} was fenced off, but wrote {}", job, event)
    fetch = partial(audit.stored.value, trail.number)
    matches = _matches(trail.nodes[name], job.outcome, event, fetch)
    require(matches, "G4", "{} ended as {}, but the log has {}", job, job.outcome, event)
    audit.accept(job)


def _matches(node, outcome, event, fetch):
    match outcome, event:
        case tasks.Returned(), events.StepCompleted() | events.StepContinued():
            continues = outcome.ending is tasks.Ending.CONTINUE
            same_kind = continues == isinstance(event, events.StepContinued)
            return same_kind and outcome.value == fetch(event.value)
        case tasks.Returned(ending=tasks.Ending.SKIP), events.StepSkipped():
            return outcome.reason == event.reason
        case tasks.Returned(ending=tasks.Ending.FAIL), events.StepFailed():
            return outcome.reason == event.error.message
        case tasks.Raised(), events.StepFailed() | events.StepRetrying() | events.StepExhausted():
            return outcome.error == event.error
        case tasks.Suspended(), events.StepWaiting():
            opening = outcome.opening
            return not opening or opening.key == event.wait.key or node.is_answered(opening.key)
        case tasks.Yielded(), events.StepWoke():
            return node.is_answered(outcome.key)
        case tasks.Split(), events.MapExpanded():
            return outcome.items == list(map(fetch, event.items))
        case tasks.Split(), events.StepSkipped():
            return True  # another step returned Succeed meanwhile
    return False
