"""The system that runs a project's tasks and workflows."""

import pkgutil
import sys
from collections.abc import Iterable, Iterator
from datetime import timedelta
from functools import partial
from importlib import import_module
from typing import Any

from django.apps import apps
from django.conf import settings
from django.urls import set_script_prefix
from django.utils.module_loading import autodiscover_modules

from perdure import ActorSystem
from perdure.django._api import Task
from perdure.django._connections import FreshConnections
from perdure.django._messages import AnyTask
from perdure.django._options import DOTTED_PATHS
from perdure.django._outbox import Outbox, Sweeper
from perdure.django._workflows import TaskWorkflows

SWEEPER_GRACE = 1.0  # a row that is cut short is relayed again


class ProjectSystem(ActorSystem):
    """Its workers have Django set up, and it sweeps the outbox while it is open."""

    def __init__(
        self, store: Any, tasks: TaskWorkflows, workflows: Iterable[Any], **arguments: Any
    ) -> None:
        arguments = {**tasks.options.system, **arguments}
        worker_init = partial(set_up_worker, arguments.pop("worker_init", None))
        arguments |= {name: _resolved(arguments[name]) for name in arguments.keys() & DOTTED_PATHS}
        around_step = partial(FreshConnections, arguments.pop("around_step", None))
        listed = [*map(_resolved, tasks.options.workflows), *workflows]
        served = [each for each in listed if not isinstance(each, Task)]
        served += [each for task in _project_tasks() for each in tasks.all_of(task)]
        super().__init__(
            store, served, worker_init=worker_init, around_step=around_step, **arguments
        )
        self._sweeper = Sweeper(Outbox(tasks))

    def close(self, timeout: float | timedelta = 10) -> None:
        try:
            super().close(timeout)
        finally:
            self._sweeper.stop(SWEEPER_GRACE)


def set_up_worker(then: Any) -> None:
    """`django.setup()`, without `LOGGING`: a worker's records go to the host's handlers."""
    set_script_prefix(settings.FORCE_SCRIPT_NAME or "/")
    apps.populate(settings.INSTALLED_APPS)
    if then is not None:
        _resolved(then)()


def _resolved(code: Any) -> Any:
    return pkgutil.resolve_name(code) if isinstance(code, str) else code


def _project_tasks() -> Iterator[AnyTask]:
    """Those of every backend, since `using(backend=...)` may send any of them to this one."""
    autodiscover_modules("tasks")
    if urls := getattr(settings, "ROOT_URLCONF", None):
        import_module(urls)
    for module_name, module in list(sys.modules.items()):
        for name, value in list(getattr(module, "__dict__", {}).items()):
            # `isinstance` would evaluate lazy objects.
            if issubclass(type(value), Task) and value.module_path == f"{module_name}.{name}":
                yield value
