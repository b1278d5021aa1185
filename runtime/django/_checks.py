"""The system checks of one backend. None of them opens the store or the database."""

import os
import pkgutil
from collections.abc import Iterator, Mapping
from typing import Any

from django.apps import apps
from django.conf import settings
from django.core.checks import CheckMessage, Error, Warning
from django.db import router

from perdure import Workflow
from perdure.django._api import Task
from perdure.django._options import DOTTED_PATHS, Options, as_store, problems_in


def check_settings(alias: str, params: Mapping[str, Any]) -> Iterator[CheckMessage]:
    """What must hold before the options can be read at all."""
    where = f"TASKS[{alias!r}]"
    if not apps.is_installed("perdure.django"):
        yield Error('add "perdure.django" to INSTALLED_APPS', obj=where, id="perdure.E001")
    if isinstance(params.get("QUEUES"), str):
        yield Error("QUEUES must be a list of names", obj=where, id="perdure.E002")
    for problem in problems_in(params.get("OPTIONS", {})):
        yield Error(problem, obj=where, id="perdure.E002")


def check_options(alias: str, options: Options, queues: set[str]) -> Iterator[CheckMessage]:
    """Whether the options fit the rest of the project."""
    for code, problem in _problems(alias, options, queues):
        kind = Error if code.startswith("E") else Warning
        yield kind(problem, obj=f"TASKS[{alias!r}]", id=f"perdure.{code}")


def _problems(alias: str, options: Options, queues: set[str]) -> Iterator[tuple[str, str]]:
    for path in options.workflows:
        if problem := _import_problem(path, must_start=True):
            yield "E003", f"WORKFLOWS has {path!r}, which {problem}"
    for name in DOTTED_PATHS:
        if isinstance(hook := options.system.get(name), str) and (problem := _import_problem(hook)):
            yield "E003", f"SYSTEM has the {name} {hook!r}, which {problem}"
    names = [queue.name for queue in options.limits]
    for name in dict.fromkeys(names):
        if names.count(name) > 1:
            yield "E004", f"LIMITS has the queue {name!r} twice"
        if queues and name not in queues:
            yield "E004", f"LIMITS has the queue {name!r}, which is not in QUEUES"
    for other, params in settings.TASKS.items():
        if other != alias and _has_store(params, options):
            yield "E005", f"STORE is also that of {other!r}; use one backend with several QUEUES"
    if not router.allow_migrate(options.database, "perdure", model_name="outboxrow"):
        yield "E006", f"a router keeps the outbox table out of the database {options.database!r}"
    if isinstance(directory := options.store, str):
        if os.path.isfile(directory):
            yield "E007", f"STORE must be a directory, but {directory} is a file"
        if not os.path.isabs(directory):
            yield "W001", "STORE is a relative path, so each working directory gets its own store"


def _has_store(params: Mapping[str, Any], options: Options) -> bool:
    try:
        return str(as_store(params["OPTIONS"]["STORE"])) == str(options.store)
    except (KeyError, TypeError, ValueError):  # another kind of backend, or one that is reported
        return False


def _import_problem(path: str, *, must_start: bool = False) -> str | None:
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        return f"cannot be imported: {error}"
    if must_start and not (isinstance(found, Workflow | Task) or hasattr(found, "bind")):
        return "is not a workflow, an activity or a task"
    return None
