"""The queries that fold a run's log. Each is a generator, which yields between two pages of it."""

from collections.abc import Callable, Generator
from functools import partial
from typing import TypeAlias, TypeVar

from perdure.actors.core.clock import Timers
from perdure.actors.core.jobs import BackgroundJobs, Batches
from perdure.actors.core.replies import Then
from perdure.actors.handlers.lookups import require_run, step_of
from perdure.actors.protocol import queries
from perdure.actors.protocol.calls import Reply, RunRef
from perdure.actors.protocol.errors import BadArgument
from perdure.actors.protocol.views import RunInfo
from perdure.actors.run import views
from perdure.actors.run.activity_views import ActivityViews
from perdure.actors.run.catalog import Catalog
from perdure.actors.run.history import Histories
from perdure.actors.run.log import MANY_NODES, Replay, RunLog
from perdure.actors.run.machine import inheritance
from perdure.storage import attribute_index
from perdure.storage.schema.events import SpawnsBuilt, SpawnsStored, StepCompleted, StepSettled
from perdure.storage.store import Store
from perdure.storage.table import u64

T = TypeVar("T")
Paged: TypeAlias = Generator[None, None, T]


class LogQueries:
    """`committed` is a view of the store with nothing staged."""

    def __init__(
        self,
        committed: Store,
        catalog: Catalog,
        timers: Timers,
        jobs: BackgroundJobs,
        delays: Callable[[int], dict[int, str]],
    ) -> None:
        self._store, self._catalog, self._delays = committed, catalog, delays
        self._jobs = jobs
        self._histories = Histories(committed, catalog, timers, jobs)

    def run(
        self, run: RunRef, reading: Paged[T], then: Callable[[T], object], reply: Reply
    ) -> None:
        """Pass on what `reading` gives: at once or, if the log is long, from a background job."""

        def read() -> Batches:
            then((yield from reading))

        def read_on() -> Batches:
            while True:
                require_run(self._store, run)  # it may have been deleted, or its account locked
                if next(pages, True):
                    return
                yield

        if next(pages := read(), True) is None:
            self._jobs.add(read_on(), Then(lambda: None, reply.set_exception), needs_commits=False)

    def answer(self, query: queries.RunQuery[object], number: int) -> Paged[object]:
        if isinstance(query, queries.ReadHistory):
            return (yield from self._histories.read(number, query.after, query.limit))
        replay = yield from self._replay(number)
        if len(replay.state.nodes) >= MANY_NODES:
            yield  # looking through so many takes a turn
        found = yield from self._answer_from(replay, query, number)
        self._jobs.free_gradually(*replay.state.containers())
        return found

    def _answer_from(
        self, replay: Replay, query: queries.RunQuery[object], number: int
    ) -> Paged[object]:
        state, fetch = replay.state, partial(self._store.fetch, u64(number))
        match query:
            case queries.ReadInfo():
                return (yield from self._info(number, replay))
            case queries.ReadFailures():
                return views.failures(state)
            case queries.ReadCheckpoint():
                steps, input = inheritance.for_checkpoint(state, fetch), state.lifecycle.start.input
                return queries.Checkpoint(state.plan.graph.workflow, fetch(input), steps)
            case queries.ReadLastInput():
                return state.nodes[step_of(state, query.step)].last_input
        raise BadArgument(f"{type(query).__name__} is not a call that this release knows")

    def watch_step(self, wait: queries.AwaitStep) -> Paged[Callable[[], queries.StepResult | None]]:
        """The check of a wait for a step. It replays once, and then reads only the new events."""
        replay = yield from self._replay(require_run(self._store, wait.run).number)
        log, step = replay.log, step_of(replay.state, wait.step)
        value, unbuilt = replay.state.nodes[step].result, len(replay.state.spawns or ())
        self._jobs.free_gradually(*replay.state.containers())

        def check() -> queries.StepResult | None:
            nonlocal value, unbuilt
            record = require_run(self._store, wait.run)
            for event in log.events():
                match event:
                    case StepCompleted() | StepSettled(key=None) if event.node == step:
                        value = event.value
                    case SpawnsStored():
                        unbuilt += len(event.slices)
                    case SpawnsBuilt():
                        unbuilt -= 1
            if unbuilt:  # the result may name those runs
                return None
            if value is not None:  # it goes whole, as the run may expire before another call
                whole = self._store.fetch(u64(record.number), value)
                return queries.StepResult(whole, record.verdict)
            return None if record.verdict is None else queries.StepResult(None, record.verdict)

        return check

    def _replay(self, number: int) -> Paged[Replay]:
        replay = Replay(RunLog(self._store, number), self._catalog)
        while not replay.advance():
            yield
        return replay

    def _info(self, number: int, replay: Replay) -> Paged[RunInfo]:
        calls, state = ActivityViews(), replay.state
        if state.labels:  # only the whole log tells of its activities
            log, is_last = RunLog(self._store, number), False
            while not is_last:
                page, is_last = log.read_page()
                for event in page:
                    calls.follow(event)
                if not is_last:
                    yield
        replay.finish()  # the log may have grown meanwhile
        record = attribute_index.complete(self._store, self._store.runs.require(u64(number)))
        delays = self._delays(number)  # of the same moment as the state and the record
        counted = yield from views.count_large_maps(state)
        info = views.info(record, state, delays, counted=counted)
        for count, (label, shown) in enumerate(calls.labelled(state), 1):
            info.steps[label] = shown
            if count % MANY_NODES == 0:
                yield
        return info
