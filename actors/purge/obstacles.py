"""Says what a purge job that has not ended is waiting for."""

from perdure.actors.protocol.queries import Obstacle
from perdure.actors.purge.actor import hooks_of
from perdure.actors.purge.job import Job
from perdure.actors.purge.services import PurgeServices
from perdure.storage.store import Store
from perdure.storage.table import u64


def obstacle_of(services: PurgeServices, committed: Store, job: Job) -> Obstacle | None:
    if job.ended_at is not None:
        return None
    _, first = next(committed.purge_queue.scan(limit=1))
    if first == job.order.job_id:
        return _of_first(services, job)
    ahead = _of_first(services, Job.fold(committed.purge_log.require(u64(first))))
    return Obstacle(f"is behind job {first}, which {ahead.reason}", ahead.needs_host)


def _of_first(services: PurgeServices, job: Job) -> Obstacle:
    hooks, queued = hooks_of(services.catalog), job.queued
    if job.started_at is None and services.meter.stopped:
        return Obstacle("waits for a host to open the store again, as purges were stopped", True)
    if queued.needs_runner and not hooks.runner and not job.runner_returned:
        return Obstacle("waits for a host that has a purge_runner", True)
    if job.hold_released and queued.needs_release:
        if not hooks.release:
            return Obstacle("waits for a host that has a gate_release", True)
        return Obstacle("waits for gate_release to return")
    if job.erased:
        return Obstacle("is compacting the store" if job.order.compact else "is deleting records")
    if any(each.task.account == job.order.account for each in services.tracker.live()):
        return Obstacle("waits for the account's steps to end")
    if job.runner_calls and not job.runner_returned:
        return Obstacle("waits for purge_runner to return")
    return Obstacle("is about to go on")
