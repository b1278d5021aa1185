"""What a step or an activity changes outside its own run: keys, other runs, and the stream."""

from perdure.actors.protocol import tasks
from perdure.actors.protocol.errors import InvalidWorkflow, RunConflict, TooManyTags
from perdure.actors.run.instance import RunInstance
from perdure.actors.run.machine import decide
from perdure.actors.run.messages import NewRun, check_same_run
from perdure.storage.schema.events import RunTagged, SpawnsStored
from perdure.storage.schema.records import Emission
from perdure.storage.schema.values import ErrorInfo
from perdure.storage.table import last_number, u64

CONFLICT = tasks.Lost("another commit changed a key that it read and wrote", counted=False)


def commit_effects(run: RunInstance, effects: tasks.Effects) -> tasks.Lost | tasks.Raised | None:
    """Stage the effects of an outcome, or stage nothing and return what that becomes instead."""
    kv, space = run.services.store.kv, u64(run.record.space)
    if effects.reads and changed_key(run, effects) is not None:
        return CONFLICT
    try:
        graphs = [graph_of(run, child) for child in effects.spawns]
        for sample in effects.more_spawns.samples if effects.more_spawns else ():
            graph_of(run, sample)
        if effects.tags:  # last, since it stages them
            add_tags(run, effects.tags)
    except (InvalidWorkflow, RunConflict, TooManyTags) as error:
        return tasks.Raised(ErrorInfo(type(error).__name__, str(error)), retryable=False)
    for key, value in effects.writes.items():
        kv.put(space + key, value)
    for child, graph in zip(effects.spawns, graphs, strict=True):
        spawn(run, child, graph)
    if effects.more_spawns is not None:
        slices = effects.more_spawns.slices
        run.emit(SpawnsStored(run.now, [s if isinstance(s, int) else run.stow(s) for s in slices]))
    return None


def changed_key(run: RunInstance, effects: tasks.Effects) -> bytes | None:
    """The first key that the step both read and wrote, and that has changed since."""
    kv, space, reads = run.services.store.kv, u64(run.record.space), effects.reads
    return next((key for key in reads if tasks.kv_digest(kv.get(space + key)) != reads[key]), None)


def add_tags(run: RunInstance, tags: dict[str, str]) -> None:
    """Raises if the run would have too many. Those that it has already are not recorded again."""
    present = run.state.lifecycle.tags or {}
    TooManyTags.check(present | tags)
    if changed := {name: value for name, value in tags.items() if present.get(name) != value}:
        run.emit(RunTagged(run.now, changed))


def graph_of(run: RunInstance, spawn: tasks.Spawn) -> bytes:
    """The digest of a child's graph. Raises if there is none, or if its id is another run's."""
    if spawn.has_given_id and (existing := run.peers.find(spawn.id)) is not None:
        check_same_run(existing, spawn.workflow_name, run.record.account)
    return run.services.catalog.resolve(spawn.workflow)


def spawn(run: RunInstance, child: tasks.Spawn, graph: bytes) -> None:
    if run.peers.find(child.id) is None:
        run.peers.create(child_of(run, child, graph))


def child_of(run: RunInstance, spawn: tasks.Spawn, graph: bytes) -> NewRun:
    record, start = run.record, run.state.lifecycle.start
    child = NewRun(spawn.id, graph, spawn.input, record.account, record.space)
    child.priority = start.priority if spawn.priority is None else spawn.priority
    child.trace, child.serial_key, child.delay = start.trace, spawn.serial_key, spawn.delay
    child.tags, child.parent, child.is_alert = spawn.tags, record.id, start.is_alert
    return child


def append_to_stream(run: RunInstance, index: int, value: bytes, call: str | None = None) -> None:
    """`call` is the key of the activity's call that emitted it, if one did."""
    node, streams = run.state.nodes[index], run.services.store.streams
    if run.last_cursor is None:
        last = next(streams.scan(run.key, reverse=True), None)
        run.last_cursor = 0 if last is None else last_number(last[0])
    run.last_cursor += 1
    step, attempt = decide.label(run.state, node), node.attempt
    entry = None if call is None else run.state.journals.entry(index, call)
    if entry is not None and entry.site is not None and entry.attempts is not None:
        step, attempt = entry.site.label, entry.attempts.attempt
    emission = Emission(step, node.item, node.round, attempt, node.executions, run.stow(value))
    streams.put(run.key + u64(run.last_cursor), emission)
