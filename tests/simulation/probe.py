"""All that the simulation knows of the engine's insides.

The other modules use the public API, the stored records, and the messages of executors.
"""

import contextlib
import inspect
import logging
import os
import sys
from unittest import mock

from perdure._base.arguments import Arguments
from perdure._base.values import decode
from perdure._client.client import AsyncClient
from perdure._client.registry import Registry
from perdure._client.run import AsyncRun
from perdure._host.setup import RELEASE_EXECUTOR, RUNNER_EXECUTOR, Setup
from perdure._step import instances, journal, spawns
from perdure._worker.shipping import Packer
from perdure.actors import engine
from perdure.actors.core import committer
from perdure.actors.dispatch import admission, parked, tracker
from perdure.actors.dispatch.fences import FenceActor
from perdure.actors.handlers import listing
from perdure.actors.maintenance import garbage_collector, summariser
from perdure.actors.protocol import calls, commands
from perdure.actors.protocol.code import CALL_UNDO, HOOKS, ON_FINISH, RUNNER, UNDO
from perdure.actors.protocol.errors import NotMigrated
from perdure.actors.protocol.options import Options
from perdure.actors.purge.actor import PurgeActor
from perdure.actors.run import actor as run_actor
from perdure.actors.run import backlog, deferred_wakes, instance, log, offers, recovery, windows
from perdure.actors.run.actor import RunActor
from perdure.actors.run.catalog import Catalog
from perdure.actors.run.machine import items, repairs
from perdure.actors.run.machine.fast_fold import apply_all
from perdure.actors.run.machine.state import RunState
from perdure.actors.run.task_builder import function_of
from perdure.storage import backlog_index, blocks, copy, run_index, run_sets
from perdure.storage.index_check import IndexCheck
from perdure.storage.schema.events import RunStarted
from perdure.storage.schema.spawns import unpack
from perdure.storage.store import Store
from perdure.storage.table import last_number, u64

__all__ = ["CALL_UNDO", "HOOKS", "ON_FINISH", "RUNNER", "UNDO", "NotMigrated", "decode"]


def spawned_later(effects):
    """The ids of the runs that are built after the commit of `effects`."""
    slices = effects.more_spawns.slices if effects.more_spawns else []
    return [spawn.id for packed in slices for spawn in unpack(packed)]


HOUSEKEEPING = "housekeeping failed"  # what `logged_errors` names a background job by

# With these, a handful of runs meets the snapshots, pages and batches that take thousands.
SMALL_SIZES = [
    (log, "FEWEST_EVENTS_PER_SNAPSHOT", 4),
    (log, "SNAPSHOT_BYTES_PER_EVENT", 10**6),
    (log, "EVENTS_PER_PAGE", 6),
    (spawns, "SLICE", 1),
    (instance, "CANCELS_PER_SLICE", 1),
    (deferred_wakes, "WOKEN_PER_BATCH", 1),
    (items, "ITEMS_PER_PART", 2),
    (windows, "WINDOW", 2),
    (offers, "OFFERS_PER_TURN", 3),
    (garbage_collector, "RUNS_PER_BATCH", 2),
    (garbage_collector, "KEYS_PER_BATCH", 12),
    (copy, "RECORDS_PER_BATCH", 30),
    (listing, "RUNS_PER_COUNT", 2),
    (blocks, "SIZE", 4),
    (summariser, "ENTRIES_PER_BATCH", 2),
    (blocks, "NEWEST_BLOCKS", 0),
    (blocks, "MOST_CHANGED", 3),
    (blocks, "MOST_DROPPED", 2),
    (run_sets, "FEWEST", 2),
    (recovery, "RUNS_PER_BATCH", 2),
    (run_actor, "LARGE_RUN", 4),
    (run_actor, "LARGE_RUNS_KEPT", 1),
    (engine, "CALLS_PER_TURN", 2),
    (engine, "WRITES_PER_TURN", 20),
    (committer, "MOST_BYTES_ON_RESERVE", 100),
]
FALLIBLE = os.path.dirname(log.__file__), os.path.dirname(copy.__file__)


@contextlib.contextmanager
def small_sizes():
    with contextlib.ExitStack() as stack:
        for module, name, size in SMALL_SIZES:
            stack.enter_context(mock.patch.object(module, name, size))
        yield


@contextlib.contextmanager
def backlog_sizes(chance):
    """In half of the seeds, runs go to the backlog as soon as one or two wait."""
    if chance.random() < 0.5:
        yield
        return
    with (
        mock.patch.object(tracker, "MOST_LOADED", chance.choice([0, 0, 1])),
        mock.patch.multiple(admission, LONG_LANE=chance.choice([0, 1]), FEWEST_TO_SWEEP=2),
        mock.patch.multiple(backlog, RUNS_PER_LOAD=chance.choice([1, 2]), LINES_PER_BATCH=1),
        mock.patch.object(engine, "LOADS_PER_TURN", chance.choice([2, 256])),
    ):
        yield


@contextlib.contextmanager
def caches(park_from, room):
    """From how many entries a function is parked and its run stays loaded, and how many may be."""
    with (
        mock.patch.object(instances, "PARK_FROM", park_from),
        mock.patch.object(journal, "PARK_FROM", park_from),
        mock.patch.object(parked, "MOST_PARKED", room),
        mock.patch.multiple(run_actor, LONG_JOURNAL=2 * park_from, LONG_JOURNALS_KEPT=room),
    ):
        yield


def input_of(is_function, *arguments):
    return Arguments(arguments, {}) if is_function else arguments


def arguments_in(input):
    return input.args if isinstance(input, Arguments) else input


def journal_key_of(context):
    """That of an activity's call."""
    return context._call_key


class Deployment:
    """The code that a host brings: workflows and purge hooks."""

    def __init__(self, workflows, purge_runner, gate_release):
        setup = Setup(Packer(lambda executor: True), workflows, purge_runner, gate_release)
        self.registrations = {call.graph.workflow: call for call in setup.registrations}
        self._hooks = setup.hooks

    def client(self, link):
        return AsyncClient(link, Registry(None), self._hooks)


def handle(link, record):
    return AsyncRun(link, calls.RunRef(record.number, record.id))


def number_of(run):
    return run._ref.number


def crash_call(name):
    return commands.CrashActor(name)


class Host:
    """One opening of the store. A passive one has no executors, as with `perdure.connect`."""

    def __init__(self, disk, clock, step_pool, hook_pool, new_nonce, **options):
        pools = {"processes": step_pool, RUNNER_EXECUTOR: hook_pool, RELEASE_EXECUTOR: hook_pool}
        self.passive = options["passive"]
        self._engine = engine.Engine(disk, clock, {} if self.passive else pools, Options(**options))
        self._engine._runs.new_nonce = new_nonce
        for name in ("open", "report", "turn", "begin_closing", "close"):
            setattr(self, name, getattr(self._engine, name))

    has_work = property(lambda self: self._engine.has_work)
    closing = property(lambda self: self._engine._tracker.is_closing)
    may_close = property(lambda self: self._engine.may_close)
    has_staged = property(lambda self: self._engine.has_uncommitted)

    def call(self, call, reply):
        if self.passive and isinstance(call, commands.Register):
            call = commands.Register(call.graph, None)  # it borrows no code
        self._engine.call(call, reply)

    def program(self, workflow):
        return self._engine.code[workflow].live

    def die(self):
        self._engine._jobs.abandon()  # now, rather than whenever the collector finds them

    def is_working_on(self, number):
        return bool(self._engine._tracker.owned_by(self._engine._runs._refs.get(number)))

    def will_load(self, record):
        """Whether each of a run's places in the backlog has a placeholder at or before it."""
        lines = self._engine._backlog.lines
        keys = [backlog_index.key_of(record, place) for place in record.backlog]
        heads = [lines.get(key[backlog_index.LINE]) for key in keys]
        return all(h and h.wanted and h.key <= key for h, key in zip(heads, keys, strict=True))

    def live_state(self, number):
        mailbox = self._engine._supervisor._mailboxes.get(self._engine._runs._refs.get(number))
        return mailbox and mailbox.actor and _essence(mailbox.actor._run.state)


class Stored:
    """Reads what is on the disk."""

    def __init__(self, disk):
        self._store = store = Store(disk)
        self._catalog = Catalog(store)
        self._of_runs = store.runs._tag, store.log._tag, store.snapshots._tag
        self._topics = {store.kv._tag: "kv", store.accounts._tag: "accounts"}
        self._topics[store.purge_log._tag] = "accounts"

    def changes(self, batch):
        """The numbers of the runs that a commit wrote to, and which other topics it touched."""
        numbers = {int.from_bytes(key[1:9]) for key in batch if key[:1] in self._of_runs}
        return sorted(numbers), {self._topics.get(key[:1]) for key in batch}

    def record(self, number):
        return self._store.runs.get(u64(number))

    def is_gone(self, number):
        record = self.record(number)
        return record is None or run_index.is_erased(self._store, record)

    def value(self, number, value):
        return self._store.fetch(u64(number), value)

    def timers(self):
        """When each run that has a stored timer is first woken."""
        keys = reversed(list(self._store.timers.stored_keys()))
        return {last_number(key): int.from_bytes(key[:8]) / 1e6 for key in keys}

    def keyspace(self, space):
        return {key[8:]: value for key, value in self._store.kv.scan(u64(space))}

    def stream(self, number):
        emissions = self._store.streams.scan(u64(number))
        return [self.value(number, emission.value) for _, emission in emissions]

    def holders(self):
        return {name.decode(): set(found.holders) for name, found in self._store.accounts.scan()}

    def purge_logs(self):
        return {last_number(key): events for key, events in self._store.purge_log.scan()}

    def schedules(self):
        return [schedule for _, schedule in self._store.schedules.scan()]

    def runs_with_records(self):
        store = self._store
        tables = store.runs, store.log, store.sent, store.streams, store.snapshots, store.blobs
        tables += (store.joins_by_run,)
        return {int.from_bytes(key[:8]) for table in tables for key in table.stored_keys()}

    def index_problems(self):
        check = IndexCheck(self._store)
        of_runs = [
            problem for _, run in self._store.runs.scan() for problem in check.check_run(run)
        ]
        return [*of_runs, *check.check_entries()]

    def count_by_status(self):
        return run_index.count_by_status(self._store)

    def count_by_workflow(self):
        found = run_index.count_by_workflow(self._store).items()
        return {(name, status): n for name, counts in found for status, n in counts.items()}

    def backlog(self):
        """The runs in each of its two indexes, and the steps that its routes count."""
        store = self._store
        indexes = store.backlog, store.backlog_ages
        listed = [sorted(map(last_number, index.stored_keys())) for index in indexes]
        return *listed, sum(counted.steps for _, counted in store.routes.scan())

    def spaces_with_rates(self):
        return {int.from_bytes(key[:8]) for key in self._store.account_rates.stored_keys()}

    def follow(self, number):
        return Follower(self._store, self._catalog, number)


class Follower:
    """Folds a run's log as it grows, from its first event and with no snapshot."""

    def __init__(self, store, catalog, number):
        self._open_log = lambda: log.RunLog(store, number)
        self._log, self._catalog = self._open_log(), catalog
        self._state = self.graph = None

    def new_events(self):
        for event in self._log.events():
            if isinstance(event, RunStarted):
                self._state = RunState.begin(self._catalog.plan(event.graph), event)
                self.graph = self._state.plan.graph
            else:
                self._state.apply(event)
            yield event

    def name_of(self, index):
        """A node as its tasks name it: by function and item."""
        node = self._state.nodes[index]
        return function_of(self._state, node), node.item

    def state(self):
        return _essence(self._state)

    def unread(self):
        return [value for kept in self._state.inbox.values() for _, value in kept]

    def replayed(self, *, use_snapshot):
        return _essence(self._open_log().replay(self._catalog, use_snapshot=use_snapshot))

    def folded_fast(self):
        start, *rest = self._open_log().events()
        apply_all(state := RunState.begin(self._catalog.plan(start.graph), start), rest)
        return _essence(state)


def _essence(state):
    graph = state.graph
    listeners = {name: list(nodes) for name, nodes in graph.listeners.items()}
    derived = set(graph.ready), listeners, graph.unsettled, graph.asleep, graph.next_timer()
    journals = state.journals
    awaited = [journals.awaited(index) for index in range(len(state.nodes))]
    names = {name for calls in awaited for _, e in calls if e.site for name in e.site.inputs}
    waits = {name: list(journals.listeners(name)) for name in names}
    # A live state forgets, as it meets them, the steps that no longer wait for a person.
    listed, state.exhausted = state.exhausted, {}
    frozen, state.exhausted = state.freeze(), listed
    exhausted = {each for each in listed if repairs._exhausted_by(state, *each)}
    return frozen, exhausted, derived, awaited, waits, journals.next_timer()


class InjectedBug(Exception):
    pass


@contextlib.contextmanager
def bug_at_call(count):
    """Make the `count`th call that an actor makes into a state machine or the store raise."""

    def watch(frame, event, argument):
        nonlocal count
        code = frame.f_code
        if event != "call" or code.co_flags & inspect.CO_GENERATOR:
            return
        if code.co_filename.startswith(FALLIBLE) and _is_in_a_handler(frame.f_back):
            count -= 1
            if count == 0:
                raise InjectedBug(f"in {code.co_qualname}")

    outer = sys.getprofile()
    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(outer)


@contextlib.contextmanager
def crashing_handlers(due):
    """`due` counts, by an actor's name or a run's number, the next messages that crash it."""

    def fragile(handler):
        def on_receive(actor, message):
            if due[actor._mailbox.ref.name]:
                due[actor._mailbox.ref.name] -= 1
                raise InjectedBug("in a crash loop")
            return handler(actor, message)

        return on_receive

    with contextlib.ExitStack() as stack:
        for kind in (RunActor, FenceActor, PurgeActor):
            stack.enter_context(mock.patch.object(kind, "on_receive", fragile(kind.on_receive)))
        yield


def _is_in_a_handler(frame):
    """Not if a check is reading the store."""
    while frame is not None and frame.f_globals["__package__"] != __package__:
        if frame.f_code.co_name in ("on_receive", "on_start"):
            return True
        frame = frame.f_back
    return False


@contextlib.contextmanager
def logged_errors(on_error, on_drop):
    """`on_error` gets the actor that crashed (its name, or a run's number) and the exception.

    `on_drop` is called when the engine drops all that it has not committed.
    """

    def intercept(record):
        if record.exc_info:
            name = record.args[0] if "crashed" in record.msg else record.getMessage()
            on_error(name, record.exc_info[1])
        elif "is dropped" in record.msg:
            on_drop()
        return False

    logger = logging.getLogger("perdure")
    logger.addFilter(intercept)
    try:
        yield
    finally:
        logger.removeFilter(intercept)
