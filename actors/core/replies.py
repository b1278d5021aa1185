"""Giving a caller its answer."""

from collections.abc import Callable, Iterable
from typing import Any, cast

from perdure.actors.core import logs
from perdure.actors.protocol.calls import Reply


class Then:
    """A reply that is passed to functions inside the engine."""

    def __init__(self, done: Callable[[], object], failed: Callable[[Exception], object]) -> None:
        self._done, self._failed = done, failed

    def set_result(self, result: Any, /) -> None:
        self._done()

    def set_exception(self, error: BaseException, /) -> None:
        self._failed(cast(Exception, error))  # the engine catches no other kind


def answer(reply: Reply, value: object) -> None:
    """Give a caller its result, or raise `value` to it. A reply that raises harms nobody else."""
    try:
        if isinstance(value, Exception):
            reply.set_exception(value)
        else:
            reply.set_result(value)
    except Exception as error:
        logs.error("a caller could not be given its answer", exc_info=error)


def refuse(replies: Iterable[Reply], error: Exception) -> None:
    """Raise an error to several callers. Each gets a copy, as raising one changes its traceback."""
    for reply in replies:
        answer(reply, type(error)(*error.args))
