"""Gathers the figures that the engine's parts keep."""

from collections import Counter
from collections.abc import Mapping

from msgspec import Struct

from perdure.actors.core.committer import Committer
from perdure.actors.core.supervisor import Supervisor
from perdure.actors.core.unit_of_work import UnitOfWork
from perdure.actors.dispatch.tracker import TaskTracker
from perdure.actors.protocol import views
from perdure.actors.protocol.executor import Executor
from perdure.actors.purge.services import PurgeMeter
from perdure.actors.run.registry import RunRegistry
from perdure.storage import run_index
from perdure.storage.schema import events
from perdure.storage.store import Store


class StatsReader(Struct, frozen=True):
    """Its fields are the parts that count something. It changes none of them."""

    hosted: bool
    committed: Store
    executors: Mapping[str, Executor]
    event_counts: Counter[type]
    work: UnitOfWork
    committer: Committer
    supervisor: Supervisor
    tracker: TaskTracker
    runs: RunRegistry
    purge_meter: PurgeMeter

    def read(self) -> views.Stats:
        return views.Stats(
            hosted=self.hosted,
            runs=run_index.count_by_status(self.committed),
            steps_ready=self.tracker.count_waiting(),
            steps_running=len(self.tracker.live()),
            steps_completed=self.event_counts[events.StepCompleted],
            steps_failed=self.event_counts[events.StepFailed],
            steps_retried=self.event_counts[events.StepRetrying],
            steps_lost=self.event_counts[events.StepLost],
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
        )
