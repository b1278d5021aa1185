"""Holds back the commands for a run with a long log, until that has been read a page at a time."""

from collections.abc import Callable
from functools import partial

from perdure.actors.core.jobs import BackgroundJobs, Batches
from perdure.actors.core.replies import Then, refuse
from perdure.actors.handlers.lookups import require_run
from perdure.actors.protocol import commands
from perdure.actors.protocol.calls import Call, Reply, RunRef
from perdure.actors.run.registry import RunRegistry
from perdure.actors.run.retries import Retries
from perdure.storage.store import Store

FOR_A_RUN = {
    commands.Send, commands.CompleteStep, commands.Pause, commands.Resume, commands.Cancel,
    commands.RetryNow, commands.Retry,
}  # fmt: skip


class Preloader:
    """`carry_out` gets each command once its run's log is read: at once, unless that is long."""

    def __init__(
        self,
        store: Store,
        runs: RunRegistry,
        retries: Retries,
        jobs: BackgroundJobs,
        carry_out: Callable[[Call[object], Reply], None],
    ) -> None:
        self._store, self._runs, self._retries = store, runs, retries
        self._jobs, self._carry_out = jobs, carry_out
        self._held: dict[int, list[tuple[Call[object], Reply]]] = {}  # by run, in order

    def receive(self, command: Call[object], reply: Reply) -> None:
        """`command` is of one of the classes in `FOR_A_RUN`."""
        run: RunRef = command.run  # type: ignore[attr-defined]
        try:
            number = run.number or require_run(self._store, run, despite_gate=True).number
        except Exception:
            self._carry_out(command, reply)  # which will meet that error too
            return
        is_first = number not in self._held
        self._held.setdefault(number, []).append((command, reply))
        reader = self._retries if type(command) is commands.Retry else self._runs
        if is_first and _is_read(reader, number):
            self._release(number)
        elif is_first:
            then = Then(partial(self._release, number), partial(self._refuse, number))
            self._jobs.add(_read(reader, number), then, needs_commits=False)

    def _release(self, number: int) -> None:
        for command, reply in self._held.pop(number):
            self._carry_out(command, reply)
        self._retries.forget_read_ahead(number)  # if a retry was refused

    def _refuse(self, number: int, error: Exception) -> None:
        self._runs.forget_read_ahead(number)
        self._retries.forget_read_ahead(number)
        refuse([reply for _, reply in self._held.pop(number)], error)


def _read(reader: RunRegistry | Retries, number: int) -> Batches:
    while not _is_read(reader, number):
        yield


def _is_read(reader: RunRegistry | Retries, number: int) -> bool:
    try:
        return reader.read_ahead(number)
    except Exception:
        return True  # damage is for the command, or the run's supervisor, to deal with
