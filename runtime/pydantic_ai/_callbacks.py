"""Where an agent's plain functions run: its instructions, validators, hooks and tools."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor, Future
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

from perdure import current

T = TypeVar("T")

_on_threads: ContextVar[list[Future[Any]]] = ContextVar("perdure_callbacks_on_threads")


class CallbackExecutor(Executor):
    """Runs workflow code at once, and an activity's code on a thread.

    Pydantic AI would give each a thread, but threads end in another order on every replay.
    """

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future = Future[T]()
        future.set_running_or_notify_cancel()
        call = partial(fn, *args, **kwargs)
        if current().can_suspend:
            _settle(future, call)
        else:
            _on_threads.get([]).append(future)
            threading.Thread(target=_settle, args=(future, call), daemon=True).start()
        return future


@contextlib.asynccontextmanager
async def outlasting_its_threads() -> AsyncIterator[None]:
    """An activity that is cancelled ends only with its threads, so a timeout kills their worker."""
    token = _on_threads.set(futures := list[Future[Any]]())
    try:
        yield
    except asyncio.CancelledError:
        await asyncio.gather(*map(asyncio.wrap_future, futures), return_exceptions=True)
        raise
    finally:
        with contextlib.suppress(ValueError):  # it is being closed, in another context
            _on_threads.reset(token)


def _settle(future: Future[T], call: Callable[[], T]) -> None:
    try:
        future.set_result(call())
    except BaseException as error:
        future.set_exception(error)
