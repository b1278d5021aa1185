"""Waiting, in a thread or on an event loop, for an answer that another thread gives."""

import contextlib
import threading
from typing import Any


class BlockingReply:
    """A future that is cheaper than the standard one, and as open to Ctrl-C."""

    __slots__ = ("_error", "_pending", "_result")

    def __init__(self) -> None:
        self._error: BaseException | None = None
        self._pending = threading.Lock()
        self._pending.acquire()

    def set_result(self, result: object, /) -> None:
        self._result = result
        self._pending.release()

    def set_exception(self, exception: BaseException, /) -> None:
        self._error = exception
        self._pending.release()

    def wait(self) -> Any:
        self._pending.acquire()
        if self._error is not None:
            raise self._error
        return self._result


class AwaitedReply:
    """Await `future`. An answer that comes after its waiter has gone is dropped."""

    __slots__ = ("future",)

    def __init__(self) -> None:
        import asyncio  # the caller has it loaded; others should not pay for it

        self.future: asyncio.Future[Any] = asyncio.get_running_loop().create_future()

    def set_result(self, result: object, /) -> None:
        self._hand_over(self.future.set_result, result)

    def set_exception(self, exception: BaseException, /) -> None:
        self._hand_over(self.future.set_exception, exception)

    def _hand_over(self, setter: Any, value: object) -> None:
        def settle() -> None:
            if not self.future.done():
                setter(value)

        with contextlib.suppress(RuntimeError):  # its loop is closed
            self.future.get_loop().call_soon_threadsafe(settle)


class Latch:
    """An event that takes no lock, so a signal handler may wait for it inside another wait."""

    def __init__(self) -> None:
        self.is_open = False
        self._waiters: list[BlockingReply] = []

    def open(self) -> None:
        self.is_open = True
        for waiter in list(self._waiters):
            waiter.set_result(None)

    def wait(self) -> None:
        self._waiters.append(waiter := BlockingReply())
        if not self.is_open:
            waiter.wait()
