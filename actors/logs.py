"""Perdure's own log, for code that may run on the dispatcher thread.

Handlers, filters and record factories are users' code. They may block, or call the system, so the
dispatcher has another thread write its records.
"""

import logging
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeAlias

Write: TypeAlias = Callable[[], None]

# How this thread has a record written. Unless it says otherwise, it does so itself.
writer: ContextVar[Callable[[Write], None]] = ContextVar("writer", default=lambda write: write())

_logger = logging.getLogger("perdure")


def _log(level: int, message: str, *arguments: object, **options: Any) -> None:
    writer.get()(partial(_logger.log, level, message, *arguments, **options))


warning = partial(_log, logging.WARNING)
error = partial(_log, logging.ERROR)
critical = partial(_log, logging.CRITICAL)
