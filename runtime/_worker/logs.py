"""Carries a step's log records from its worker to the host's handlers."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any

from perdure._step.current import current_task
from perdure.storage.schema.values import storable

LEVELS_GOOD_FOR = 0.005


class Forwarder(logging.Handler):
    """The worker's one handler. It tags each record with `run_id`, `step` and `attempt`."""

    def __init__(self, send: Callable[[dict[str, Any]], object]) -> None:
        super().__init__()
        self._send = send

    def handle(self, record: logging.LogRecord) -> bool:
        self.emit(record)  # with no lock: the thread that ends a wait for the host may log too
        return True

    def emit(self, record: logging.LogRecord) -> None:
        try:
            logging.Formatter().format(record)  # fills in `message` and `exc_text`
            fields = vars(record) | {"msg": record.message, "args": None, "exc_info": None}
            if (task := current_task.get()) is not None:
                fields |= {"run_id": task.run_id, "step": task.step, "attempt": task.attempt}
            self._send({storable(str(name)): _plain(value) for name, value in fields.items()})
        except Exception:
            self.handleError(record)


def replay(fields: dict[str, Any]) -> None:
    """In the host: handle a worker's record as if it had been logged here."""
    record = logging.makeLogRecord(fields)
    logger = logging.getLogger(record.name)
    if logger.isEnabledFor(record.levelno):
        logger.handle(record)


def read_levels() -> dict[str, int]:
    """The host's levels, so that a worker sends only the records that somebody wants."""
    levels = {logger.name: logger.level for logger in _loggers() if logger.level}
    return levels | {"root": logging.root.level}


class LevelCache:
    """The host's levels, which are too slow to read for every step."""

    def __init__(self) -> None:
        self._latest: dict[str, int] = {}
        self._good_until = 0.0

    def read(self) -> dict[str, int]:
        """It is the same object for as long as they are the same."""
        if (now := time.monotonic()) >= self._good_until:
            self._good_until = now + LEVELS_GOOD_FOR
            if (levels := read_levels()) != self._latest:
                self._latest = levels
        return self._latest


def apply_levels(old: dict[str, int], new: dict[str, int]) -> None:
    for name in old | new:
        logging.getLogger(name).setLevel(new.get(name, logging.NOTSET))


@contextlib.contextmanager
def routing_kept() -> Iterator[None]:
    """Undo what imports do to logging. They did it in the host too, which is where records go."""
    before = {each: (each.handlers[:], each.propagate, each.level) for each in _loggers()}
    try:
        yield
    finally:
        for logger in _loggers():
            logger.handlers, logger.propagate, level = before.get(logger, ([], True, 0))
            logger.disabled = False
            if level and level != logger.level:
                logger.setLevel(level)


def _loggers() -> list[logging.Logger]:
    known = list(logging.root.manager.loggerDict.values())
    return [logging.root, *[each for each in known if isinstance(each, logging.Logger)]]


def _plain(value: object) -> object:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, float):
        return float(value)
    if isinstance(value, int) and abs(value) < 2**63:
        return int(value)
    return storable(str(value))
