"""Carries a step's log records from its worker to the host's handlers."""

import logging
from collections.abc import Callable
from typing import Any

from perdure._step.runner import current_task
from perdure.storage.values import storable


class Forwarder(logging.Handler):
    """The worker's one handler. It tags each record with `run_id`, `step` and `attempt`."""

    def __init__(self, send: Callable[[dict[str, Any]], object]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        try:
            logging.Formatter().format(record)  # fills in `message` and `exc_text`
            fields = vars(record) | {"msg": record.message, "args": None, "exc_info": None}
            if (task := current_task.get()) is not None:
                fields |= {"run_id": task.run_id, "step": task.step, "attempt": task.attempt}
            self._send({name: _plain(value) for name, value in fields.items()})
        except Exception:
            self.handleError(record)


def replay(fields: dict[str, Any]) -> None:
    record = logging.makeLogRecord(fields)
    logger = logging.getLogger(record.name)
    if logger.isEnabledFor(record.levelno):
        logger.handle(record)


def read_levels() -> dict[str, int]:
    """The host's levels, so that a worker sends only the records that somebody wants."""
    loggers = list(logging.root.manager.loggerDict.items())
    levels = {name: level for name, logger in loggers if (level := getattr(logger, "level", 0))}
    return levels | {"root": logging.root.level}


def apply_levels(old: dict[str, int], new: dict[str, int]) -> None:
    for name in old | new:
        logging.getLogger(name).setLevel(new.get(name, logging.NOTSET))


def _plain(value: object) -> object:
    if value is None or isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**63):
        return value
    return storable(str(value))
