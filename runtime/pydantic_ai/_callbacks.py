"""Where an agent's plain functions run: its instructions, validators, hooks and tools."""

import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any, TypeVar

from perdure import current

T = TypeVar("T")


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
            threading.Thread(target=_settle, args=(future, call), daemon=True).start()
        return future


def _settle(future: Future[T], call: Callable[[], T]) -> None:
    try:
        future.set_result(call())
    except BaseException as error:
        future.set_exception(error)
