"""Gathers the figures that the engine's parts keep."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from msgspec import Struct

from perdure.actors.core.clock import Clock
from perdure.actors.core.committer import Committer
from perdure.actors.core.supervisor import Supervisor
from perdure.actors.core.unit_of_work import UnitOfWork
from perdure.actors.dispatch.tracker import TaskTracker
from perdure.actors.protocol import views
from perdure.actors.protocol.code import HOOKS, KEY_QUEUE
from perdure.actors.protocol.executor import Executor
from perdure.actors.protocol.metrics import Breakdown, QueueFigures
from perdure.actors.purge.services import PurgeMeter
from perdure.actors.run.instance import LAST_LOSS
from perdure.actors.run.registry import RunRegistry
from perdure.actors.run.task_builder import TaskBuilder
from perdure.storage import backlog_index, run_index
from perdure.storage.schema import events
from perdure.storage.store import Store

OUTCOMES: dict[object, str] = {
    events.StepCompleted: "completed",
    events.StepFailed: "failed",
    events.StepRetrying: "retried",
    events.StepLost: "lost",
}

Queues = dict[tuple[str, str | None], QueueFigures]  # by workflow and queue


class StatsReader(Struct, frozen=True):
    """Its fields are the parts that count something. It changes none of them."""

    hosted: bool
    committed: Store
    executors: Mapping[str, Executor]
    event_counts: defaultdict[tuple[str, object], int]
    work: UnitOfWork
    committer: Committer
    supervisor: Supervisor
    tracker: TaskTracker
    runs: RunRegistry
    purge_meter: PurgeMeter
    store: Store  # with its staged writes, so that a step is either in the backlog or loaded
    builder: TaskBuilder
    clock: Clock

    def read(self) -> views.Stats:
        breakdown, totals = Breakdown(), Counter[object]()
        for (workflow, kind), count in self.event_counts.items():
            totals[kind] += count
            if isinstance(kind, events.RunStatus):
                breakdown.runs_ended.append((workflow, kind, count))
            elif kind in OUTCOMES:
                breakdown.executions.append((workflow, OUTCOMES[kind], count))
        for workflow, counts in run_index.count_by_workflow(self.committed).items():
            breakdown.runs += [(workflow, s, counts.get(s, 0)) for s in events.RunStatus]
        queues = self._loaded_steps()
        in_backlog = self._add_backlog(queues) if self.hosted else 0
        breakdown.queues = list(queues.values())
        breakdown.executing = sum(each.began_at is not None for each in self.tracker.live())
        breakdown.losses = totals[events.StepLost] + totals[LAST_LOSS]
        return views.Stats(
            hosted=self.hosted,
            runs=run_index.count_by_status(self.committed),
            steps_ready=self.tracker.count_waiting() + in_backlog,
            steps_running=len(self.tracker.live()),
            steps_completed=totals[events.StepCompleted],
            steps_failed=totals[events.StepFailed],
            steps_retried=totals[events.StepRetrying],
            steps_lost=totals[events.StepLost],
            actors=self.runs.count_loaded(),
            actor_restarts=self.supervisor.restarts,
            commits=self.committer.commits,
            failed_commits=self.committer.failures,
            buffered_updates=self.work.buffered_updates,
            purge_runner_calls=self.purge_meter.runner_calls,
            purges_peak_in_flight=self.purge_meter.peak_in_flight,
            workers=[
                views.WorkerInfo(name.lstrip("\0"), worker, steps)
                for name, executor in self.executors.items()
                for worker, steps in executor.workers().items()
            ],
            _breakdown=breakdown,
        )

    def _loaded_steps(self) -> Queues:
        queues: Queues = {}
        now = self.clock.now()
        for execution in self.tracker.executions():
            if (workflow := execution.task.workflow) == HOOKS:
                continue
            figures = _figures(queues, workflow, execution.reserved_in or execution.queue)
            if not execution.launched:
                figures.add_ready(1, now - execution.order / 1e6)
            elif self.tracker.is_live(execution):
                figures.running += 1
        for window in self.tracker.every_window():
            if oldest := next(iter(window.deferred.values()), None):
                figures = _figures(queues, window.workflow, window.queue)
                figures.add_ready(len(window.deferred), now - oldest / 1e6)
        return queues

    def _add_backlog(self, queues: Queues) -> int:
        """It reads two records for each route, however many steps take that."""
        total, now = 0, self.clock.now()
        for key, counted in list(self.store.routes.scan()):
            oldest = backlog_index.order_at_end(self.store, key, newest=False)
            figures = _figures(queues, counted.route.workflow, self.builder.queue_of(counted.route))
            figures.add_ready(counted.steps, now - oldest / 1e6)
            total += counted.steps
        return total


def _figures(queues: Queues, workflow: str, queue: str | None) -> QueueFigures:
    if queue is not None and queue.startswith(KEY_QUEUE):
        queue = None
    if (workflow, queue) not in queues:
        queues[workflow, queue] = QueueFigures(workflow, queue or "")
    return queues[workflow, queue]
