"""Applies the starts and inputs that users have committed with their own transactions.

A row is deleted right after the commit that applies it, and before any later one. So if it comes
again after a crash, the store is as that commit left it, and the repeat does nothing.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

from perdure._host import protocol
from perdure._host.dispatcher import Dispatcher
from perdure.actors.protocol import commands, queries
from perdure.actors.protocol.calls import Call, Reply
from perdure.actors.protocol.errors import RunConflict, SystemClosed
from perdure.storage.errors import StorageError
from perdure.storage.schema.records import Refusal
from perdure.storage.schema.values import storable

ROWS_PER_PAGE = 200
TRY_AGAIN_AFTER = 0.25
# These must see every run whose transaction has committed. A handle begins with `FindRun`.
AFTER_INBOX = frozenset({
    queries.FindRun, queries.ListRuns, queries.CountRuns, queries.TallyRuns, queries.ReadStats,
    queries.ListRefusals, commands.CollectGarbage, commands.EnqueuePurge,
})  # fmt: skip


class Held(NamedTuple):
    """A call that waits until the rows up to `last_row` are applied, once that is known."""

    call: Call[object]
    reply: Reply
    last_row: int | None = None


class Page(NamedTuple):
    """The oldest rows, the id of the newest, and the calls that were held before they were read."""

    rows: list[tuple[int, bytes]]
    last_row: int
    held: list[Held]


class Inbox:
    """The replica's thread reads a page whenever this `is_idle`, and gives it to `apply`."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        consume: Callable[[Sequence[int]], None],
        wake: Callable[[], None],
    ) -> None:
        self._dispatcher, self._engine = dispatcher, dispatcher.engine
        self._consume, self._wake = consume, wake
        self.held: deque[Held] = deque()
        self.is_idle = True
        self._applied: list[int] = []  # rows that have yet to be deleted

    def perform(self, call: Call[object], reply: Reply) -> None:
        """Pass a call to the engine, behind the inbox if it must be. Any thread may."""
        if type(call) in AFTER_INBOX:
            self.held.append(Held(call, reply))
            self._wake()
        else:
            self._engine.call(call, reply)

    def apply(self, page: Page) -> None:
        if not page.rows:
            self._release(page.held)
            return
        self.is_idle = False
        calls = [_decode(body) for _, body in page.rows]
        self._call_all(calls, partial(self._settle, page, calls), partial(self._note_answer, page))

    def _note_answer(self, page: Page, place: int, outcome: object) -> None:
        """A page may take several commits, so its rows do not wait for each other."""
        if _error_of(outcome) is None:
            if not self._applied:
                self._dispatcher.post(self._consume_applied)
            self._applied.append(page.rows[place][0])

    def _consume_applied(self) -> None:
        applied, self._applied = self._applied, []
        self._consume(applied)

    def _settle(self, page: Page, calls: Sequence[Call[Any] | None], answers: list[object]) -> None:
        """Store why rows were refused, and delete those too."""
        refused, is_whole = [], True
        for (row, _), call, error in zip(page.rows, calls, map(_error_of, answers), strict=True):
            if isinstance(error, StorageError | SystemClosed):
                is_whole = False
                break  # the rest must come after it
            if error is not None:
                refused.append(_refusal(row, call, error))

        def finish(outcomes: list[object]) -> None:
            if is_noted := not any(outcomes):
                self._consume([each.row for each in refused])
            if is_noted and is_whole:
                self._finish(page)
            else:
                self._release(page.held)  # reads go on while commits fail
                self._dispatcher.call_later(TRY_AGAIN_AFTER, self._resume)

        self._call_all([commands.NoteRefusals(refused)] if refused else [], finish)

    def _finish(self, page: Page) -> None:
        held = [each._replace(last_row=each.last_row or page.last_row) for each in page.held]
        reached = page.rows[-1][0]
        self.held.extendleft(each for each in held[::-1] if (each.last_row or 0) > reached)
        self._release([each for each in held if (each.last_row or 0) <= reached])
        self._resume()

    def _resume(self) -> None:
        self.is_idle = True
        self._wake()

    def _release(self, held: list[Held]) -> None:
        for call, reply, _ in held:
            self._engine.call(call, reply)

    def _call_all(
        self,
        calls: Sequence[Call[Any] | None],
        done: Callable[[list[object]], None],
        each: Callable[[int, object], None] = lambda place, outcome: None,
    ) -> None:
        """`each` gets a result or an error as it comes, and `done` all, before the next commit."""
        futures: list[Future[object]] = [Future() for _ in calls]
        waiting = {future: place for place, future in enumerate(futures)}

        def note(future: Future[object]) -> None:
            each(waiting.pop(future), future.exception() or future.result())
            if not waiting:
                self._dispatcher.post(gather)

        def gather() -> None:
            done([future.exception() or future.result() for future in futures])

        def send() -> None:
            for call, future in zip(calls, futures, strict=True):
                future.add_done_callback(note)
                if call is None:
                    future.set_exception(ValueError("the row is no call that this release knows"))
                else:
                    self._engine.call(call, future)

        self._dispatcher.post(send if calls else gather)


def _decode(body: bytes) -> commands.Start | commands.Send | None:
    try:
        call = protocol.decode_call(body)
    except Exception:
        return None
    return call if isinstance(call, commands.Start | commands.Send) else None


def _error_of(outcome: object) -> Exception | None:
    if isinstance(outcome, commands.Started) and outcome.differing:
        return RunConflict("the id is taken by a run with another input; use another id")
    return outcome if isinstance(outcome, Exception) else None


def _refusal(row: int, call: Call[Any] | None, error: Exception) -> Refusal:
    refusal = partial(Refusal, row, time.time(), type(error).__name__, storable(str(error)))
    if isinstance(call, commands.Start):
        return refusal("start", call.ids[0], call.workflow, call.account)
    if isinstance(call, commands.Send):
        return refusal("send", call.run.id, call.name)
    return refusal("call", "", "")
