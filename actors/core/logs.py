"""Perdure's own log, for code that may run on the dispatcher thread.

Handlers, filters and record factories are users' code. They may block, or call the system, so the
dispatcher has another thread write its records.
"""

import logging
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import TypeAlias

Write: TypeAlias = Callable[[], None]

# How this thread has a record written. Unless it says otherwise, it does so itself.
writer: ContextVar[Callable[[Write], None]] = ContextVar("writer", default=lambda write: write())

_logger = logging.getLogger("perdure")


def _log(
    level: int,
    message: str,
    *arguments: object,
    exc_info: BaseException | None = None,
    exc_text: str = "",
    extra: dict[str, object] | None = None,
) -> None:
    """`exc_text` is shown below the message. It is for a traceback that exists only as text."""
    raised = None if exc_info is None else (type(exc_info), exc_info, exc_info.__traceback__)

    def write() -> None:
        if _logger.isEnabledFor(level):
            record = _logger.makeRecord(
                _logger.name, level, __file__, 0, message, arguments, raised, extra=extra
            )
            record.exc_text = exc_text.rstrip() or None
            _logger.handle(record)

    writer.get()(write)


warning = partial(_log, logging.WARNING)
error = partial(_log, logging.ERROR)
critical = partial(_log, logging.CRITICAL)
