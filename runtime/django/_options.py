"""A backend's `OPTIONS`, and what can be wrong with each."""

import importlib.util
import inspect
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from typing import Any

from django.conf import settings
from django.db import DEFAULT_DB_ALIAS

import perdure
from perdure import PostgresStore, Queue, Retry, Workflow

# The arguments of `ActorSystem` that take code, which settings cannot import.
DOTTED_PATHS = "worker_init", "around_step", "purge_runner", "gate_release", "on_failure"


@dataclass(frozen=True)
class Options:
    """The `OPTIONS` of one entry of `TASKS`, under their names in lower case."""

    store: str | PostgresStore
    database: str = DEFAULT_DB_ALIAS
    workflows: Sequence[str] = ()
    limits: Sequence[Queue] = ()
    retry: Retry = field(default_factory=lambda: Retry(attempts=1))
    timeout: float | timedelta | None = None
    system: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "store", as_store(self.store))

    @property
    def is_directory(self) -> bool:
        return isinstance(self.store, str)


_store_at = cache(PostgresStore)  # one for each URL, since clients are kept by the object


def as_store(given: object) -> str | PostgresStore:
    """A directory's path, or a `PostgresStore`. Raises `ValueError` if it stands for neither."""
    if isinstance(given, PostgresStore):
        return given
    if not (given and isinstance(given, str | os.PathLike)):
        raise ValueError("must be a directory or a PostgreSQL URL")
    if not (url := re.match(r"\s*([\w+.-]+)://", text := os.fsdecode(given))):
        return text
    try:
        return _store_at(text)
    except ValueError:
        raise ValueError(
            f"must be a directory or a PostgreSQL URL, not a {url[1]}:// one"
        ) from None


def problems_in(options: object) -> Iterator[str]:
    """Why `options` cannot be used. No message shows the store, whose URL may hold a password."""
    if not isinstance(options, Mapping):
        yield "OPTIONS must be a dict"
        return
    for name, value in ({"STORE": None} | dict(options)).items():
        if name not in _CHECKS:
            yield f"there is no option {name!r}; the options are {', '.join(_CHECKS)}"
        elif problem := _CHECKS[name](value):
            yield f"{name} {problem}"


def timeout_problem(timeout: Any) -> str | None:
    try:
        Workflow("any", timeout=timeout)
    except (TypeError, ValueError):
        return "must be a positive number of seconds, a timedelta or None"
    return None


def retry_problem(retry: object) -> str | None:
    return None if isinstance(retry, Retry) else "must be a perdure.Retry"


def _store_problem(given: object) -> str | None:
    try:
        store = as_store(given)
    except ValueError as error:
        return str(error)
    if isinstance(store, PostgresStore) and importlib.util.find_spec("psycopg") is None:
        return "is in PostgreSQL, which needs the extra: pip install 'perdure[postgres]'"
    return None


def _database_problem(alias: object) -> str | None:
    is_known = isinstance(alias, str) and alias in settings.DATABASES
    return None if is_known else f"must be a key of DATABASES, not {alias!r}"


def _list_of(kind: type, description: str) -> Callable[[object], str | None]:
    def problem(value: object) -> str | None:
        fits = isinstance(value, list | tuple) and all(isinstance(each, kind) for each in value)
        return None if fits else f"must be a list of {description}"

    return problem


def _system_problem(arguments: object) -> str | None:
    if not isinstance(arguments, Mapping):
        return "must be a dict of arguments for perdure.ActorSystem"
    parameters = inspect.signature(perdure.ActorSystem).parameters.values()
    known = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
    unknown = [name for name in arguments if name not in known]
    return f"has {unknown[0]!r}, which is none of {', '.join(known)}" if unknown else None


_CHECKS: dict[str, Callable[[Any], str | None]] = {
    "STORE": _store_problem,
    "DATABASE": _database_problem,
    "WORKFLOWS": _list_of(str, "dotted paths"),
    "LIMITS": _list_of(Queue, "perdure.Queue objects"),
    "RETRY": retry_problem,
    "TIMEOUT": timeout_problem,
    "SYSTEM": _system_problem,
}
