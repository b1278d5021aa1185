"""The event loop that async steps share, on a thread of its own."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Coroutine, Generator
from contextvars import ContextVar
from typing import Any

from perdure._step.program import Program
from perdure._step.runner import Execution
from perdure.actors.protocol import tasks

NEVER_BEGAN = tasks.Killed()

_execution: ContextVar[Execution | None] = ContextVar("execution", default=None)


class StepLoop:
    """`blame`, if given, is kept set to the token of the step that has the loop, or else to 0."""

    def __init__(self, blame: "memoryview[int] | None" = None) -> None:
        self._loop = asyncio.new_event_loop()
        self._blame = blame
        self._running: dict[int, asyncio.Task[None]] = {}
        self._closed = False
        if blame is not None:
            self._loop.set_task_factory(self._create_watched_task)
        self.thread = threading.Thread(target=self._serve, name="perdure-loop", daemon=True)
        self.thread.start()

    def start(
        self,
        execution: Execution,
        load: Callable[[str], Program],
        done: Callable[[tasks.Ended], object],
    ) -> None:
        task = execution.session.task

        async def run() -> None:
            # Handed in from here, as a cancellation that is still pending would swallow a result.
            finish(await execution.run_async(load))

        def finish(ended: tasks.Ended) -> None:
            if self._running.pop(task.token, None) is not None:
                done(ended)

        def begin() -> None:
            _execution.set(execution)  # for the task factory; this callback has its own context
            future = self._running[task.token] = self._loop.create_task(run())
            future.add_done_callback(lambda _: finish(tasks.Ended(task.token, NEVER_BEGAN)))
            if execution.session.cancelled:
                future.cancel()

        self._loop.call_soon_threadsafe(begin)

    def cancel(self, token: int) -> None:
        def cancel() -> None:
            if token in self._running:
                self._running[token].cancel()

        self._loop.call_soon_threadsafe(cancel)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._stop)

    def wind_down(self) -> None:
        """Cancel every step, and close once they have all ended."""

        def cancel_all() -> None:
            steps = asyncio.gather(*self._running.values(), return_exceptions=True)
            steps.add_done_callback(lambda _: self._stop())
            steps.cancel()

        self._loop.call_soon_threadsafe(cancel_all)

    def _stop(self) -> None:
        self._closed = True
        self._loop.stop()

    def _serve(self) -> None:
        asyncio.set_event_loop(self._loop)
        while not self._closed:
            # `sys.exit` in a step's own task comes out here, and to whoever awaits that task.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                self._loop.run_forever()
        self._loop.close()

    def _create_watched_task(
        self, loop: asyncio.AbstractEventLoop, coroutine: Any, /, **options: Any
    ) -> "asyncio.Task[Any]":
        if (execution := _execution.get()) is not None and self._blame is not None:
            coroutine = _Watched(coroutine, self._blame, execution)
        return asyncio.Task(coroutine, loop=loop, **options)


class _Watched(Coroutine[Any, Any, Any]):
    """A coroutine of a step's, which makes that step the current one whenever it runs."""

    def __init__(self, inner: Any, blame: "memoryview[int]", execution: Execution) -> None:
        self._inner, self._blame, self._execution = inner, blame, execution

    def send(self, value: Any, /) -> Any:
        return self._resume(self._inner.send, value)

    def throw(self, *error: Any) -> Any:
        return self._resume(self._inner.throw, *error)

    def close(self) -> None:
        self._inner.close()

    def __await__(self) -> Generator[Any, Any, Any]:
        return self._inner.__await__()  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)  # asyncio and anyio look at its frame and state

    def _resume(self, method: Callable[..., Any], *arguments: Any) -> Any:
        execution = self._execution.newest
        self._blame[0] = execution.session.task.token
        try:
            execution.resume()
            return method(*arguments)
        finally:
            self._blame[0] = 0
