"""Background jobs: long work on the dispatcher, in bounded batches so that no caller waits."""

from collections import deque
from collections.abc import Generator
from typing import Any, TypeAlias

from msgspec import Struct

from perdure.actors.core import logs
from perdure.actors.core.replies import answer
from perdure.actors.core.unit_of_work import UnitOfWork
from perdure.actors.protocol.calls import Reply

Batches: TypeAlias = Generator[None, None, None]  # it yields between two batches

OBJECTS_PER_BATCH = 5_000  # that are freed


class _Job(Struct, eq=False):
    """A background job, and whoever waits for its end."""

    batches: Batches
    reply: Reply | None
    needs_commits: bool
    done: bool = False


class BackgroundJobs:
    """Jobs take turns. A batch runs only when nothing is staged, so it sees what the last did."""

    def __init__(self, work: UnitOfWork) -> None:
        self._work = work
        self._jobs: deque[_Job] = deque()

    def add(
        self, batches: Batches, reply: Reply | None = None, *, needs_commits: bool = True
    ) -> None:
        """A job that does not need commits goes on while they fail, too."""
        self._jobs.append(_Job(batches, reply, needs_commits))

    def free_gradually(self, *containers: list[Any] | dict[Any, Any]) -> None:
        """Empty what nothing will read again, if freeing it at once would take long."""
        if large := [each for each in containers if len(each) > OBJECTS_PER_BATCH]:
            self.add(_free(large), needs_commits=False)

    @property
    def may_run(self) -> bool:
        return bool(self._jobs) and self._next() is not None

    def run_batch(self) -> None:
        if (job := self._next()) is None:
            return
        self._jobs.remove(job)
        error = self._work.attempt(_advance, job)
        if error is None and not job.done:
            self._jobs.append(job)
        elif job.reply is not None and job.needs_commits:
            self._work.reply(job.reply, error)
        elif job.reply is not None:
            answer(job.reply, error)
        elif error is not None:
            logs.error("housekeeping failed", exc_info=error)

    def take_replies(self) -> list[Reply]:
        """The callers of the jobs that need commits. Those go on, but answer nobody."""
        replies = []
        for job in self._jobs:
            if job.needs_commits and job.reply is not None:
                replies.append(job.reply)
                job.reply = None
        return replies

    def abandon(self) -> list[Reply]:
        """End every job, and give the callers that still wait."""
        replies = [job.reply for job in self._jobs if job.reply is not None]
        while self._jobs:
            self._jobs.popleft().batches.close()
        return replies

    def _next(self) -> _Job | None:
        if self._work.failure is not None:
            return next((job for job in self._jobs if not job.needs_commits), None)
        return None if self._work.needs_write else self._jobs[0]


def _free(containers: list[list[Any] | dict[Any, Any]]) -> Batches:
    for objects in containers:
        remove_last = objects.popitem if isinstance(objects, dict) else objects.pop
        while objects:
            for _ in range(min(len(objects), OBJECTS_PER_BATCH)):
                remove_last()
            yield


def _advance(job: _Job) -> None:
    job.done = next(job.batches, True) is True
