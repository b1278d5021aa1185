"""Giving a caller its answer."""

from collections.abc import Iterable

from perdure.actors.core import logs
from perdure.actors.protocol.calls import Reply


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
