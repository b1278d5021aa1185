"""Holds back the commands for a run with a long log, until that has been read a page at a time."""

from collections.abc import Callable
from functools import partial

from perdure.actors.core.jobs import BackgroundJobs, Batches
from perdure.actors.core.replies import Then, refuse
from perdure.actors.handlers.lookups import require_run
from perdure.actors.protocol import commands
from perdure.actors.protocol.calls import Call, Reply, RunRef
from perdure.actors.run.registry import RunRegistry
from perdure.storage.store import Store

FOR_A_RUN = {
    commands.Send, commands.CompleteStep, commands.Pause, commands.Resume, commands.Cancel,
    commands.RetryNow,
}  # fmt: skip


class Preloader:
    """`carry_out` gets each command once its run's log is read: at once, unless that is long."""

    def __init__(
        self,
        store: Store,
        runs: RunRegistry,
        jobs: BackgroundJobs,
        carry_out: Callable[[Call[object], Reply], None],
    ) -> None:
        self._store, self._runs, self._jobs, self._carry_out = store, runs, jobs, carry_out
        self._held: dict[int, list[tuple[Call[object], Reply]]] = {}  # by run, in order

    def receive(self, command: Call[object], reply: Reply) -> None:
        """`command` is of one of the classes in `FOR_A_RUN`."""
        run: RunRef = command.run  # type: ignore[attr-defined]
        number = self._to_wait_for(run)
        if number is None:
            self._carry_out(command, reply)
            return
        if number not in self._held:
            then = Then(partial(self._release, number), partial(self._refuse, number))
            self._jobs.add(self._read(number), then, needs_commits=False)
        self._held.setdefault(number, []).append((command, reply))

    def _to_wait_for(self, run: RunRef) -> int | None:
        try:
            number = run.number or require_run(self._store, run, despite_gate=True).number
        except Exception:
            return None  # the command will meet that error too
        return number if number in self._held or not self._is_read(number) else None

    def _read(self, number: int) -> Batches:
        while not self._is_read(number):
            yield

    def _is_read(self, number: int) -> bool:
        try:
            return self._runs.read_ahead(number)
        except Exception:
            return True  # damage is for the run's supervisor to deal with

    def _release(self, number: int) -> None:
        for command, reply in self._held.pop(number):
            self._carry_out(command, reply)

    def _refuse(self, number: int, error: Exception) -> None:
        self._runs.forget_read_ahead(number)
        refuse([reply for _, reply in self._held.pop(number)], error)
