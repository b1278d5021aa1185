"""The system that a host opens."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from perdure._base import checks as check
from perdure._base.checks import Duration
from perdure._client.client import Client
from perdure._define.functions import Bindable
from perdure._define.purge_order import PurgeOrder
from perdure._define.workflow import Workflow
from perdure._executors.processes import ProcessExecutor
from perdure._executors.protocol import TaskExecutor
from perdure._executors.threads import ThreadExecutor
from perdure._host.config import OwnerConfig
from perdure._host.dry_run import current_dry_run
from perdure._host.opening import open_transport
from perdure._host.setup import RELEASE_EXECUTOR, RUNNER_EXECUTOR, Setup, optional_hook
from perdure._step.program import AroundStep
from perdure._worker.shipping import Packer, dumps
from perdure.actors.protocol.options import Options
from perdure.storage.backends.lmdb.directory import Directory
from perdure.storage.backends.locations import Location, locate
from perdure.storage.exports import public


@public
class ActorSystem(Client):
    """Durable workflows in the store at `path`, which is created if need be.

    `path` is a directory, a PostgreSQL URL or a `PostgresStore`. The system is open on return, and
    every unfinished run is under way again. Any number of systems may open one store. One of them
    is the owner, and another takes over when that one goes. In a directory the owner runs the
    steps; on PostgreSQL they all do. It has all the calls of a `Client`.

    Args:
        workflows: Are registered at once: workflow functions, activities and graphs.
        workers: The most worker processes. By default it is `min(32, cores + 4)`.
        worker_init: Is called in each worker, before any workflow's code is loaded.
        around_step: Is called with the `Context`, and gives a context manager for each execution
            and, nested in that, for each attempt of a recorded activity. It sees errors but cannot
            swallow them. Around an async function it is entered with `async with`, if it supports
            that.
        executors: More executors, by name.
        flush_threshold: Status updates (a step began; its progress) are written with the next
            commit, or else once there are this many.
        flush_interval: Or else after this long.
        retention: How long a closed run is kept: one duration, or one for each outcome. By default
            it is for ever.
        purge_runner: Is called with the `PurgeOrder`, to erase an account in your other systems.
        gate_release: Is called with the account and the job's id, once a purge has unlocked it.
        purge_timeout: The longest that a purge waits for steps to end, or for either of those
            hooks.
        on_failure: A workflow or an activity. It is started with the `RunInfo` of each run that
            fails, becomes blocked or has its clean-up fail.
    """

    def __init__(
        self,
        path: Location,
        workflows: Iterable[Workflow[Any, Any] | Bindable] = (),
        *,
        workers: int | None = None,
        worker_init: Callable[[], object] | None = None,
        around_step: AroundStep | None = None,
        executors: Mapping[str, TaskExecutor] | None = None,
        flush_threshold: int = 256,
        flush_interval: Duration = 0.05,
        retention: Duration | Mapping[str, Duration | None] | None = None,
        purge_runner: Callable[[PurgeOrder], object] | None = None,
        gate_release: Callable[[str, int], object] | None = None,
        purge_timeout: Duration = 300,
        on_failure: Workflow[Any, Any] | Bindable | None = None,
    ) -> None:
        check.time_limit("purge_timeout", purge_timeout)
        options = Options(
            check.integer("flush_threshold", flush_threshold, 1),
            check.duration("flush_interval", flush_interval),
            check.retention(retention),
            check.duration("purge_timeout", purge_timeout),
        )
        named = _all_executors(workers, {} if executors is None else executors)
        packer = Packer(
            lambda name: getattr(named.get(name), "runs_in_host", False),
            optional_hook("worker_init", worker_init),
            optional_hook("around_step", around_step, "ctx"),
        )
        setup = Setup(packer, workflows, purge_runner, gate_release, on_failure)
        options = replace(options, on_failure=setup.on_failure)
        config = OwnerConfig(options, named, _pickled(worker_init))
        if (dry := current_dry_run.get()) is not None:
            place, dry.code = locate(path), setup.registry.code
            dry.store = str(place.path) if isinstance(place, Directory) else place
            dry.executors, dry.worker_init = named.keys(), worker_init
            path, config = dry.scratch, OwnerConfig(Options(passive=True), {})
        transport = open_transport(path, config, setup.registrations)
        super().__init__(transport, setup.registry, setup.hooks)


def _pickled(worker_init: Callable[[], object] | None) -> bytes:
    """For code that other processes pack. One that will not pickle is reported by `register`."""
    try:
        return dumps(worker_init)
    except Exception:
        return dumps(None)


def _all_executors(
    workers: int | None, added: Mapping[str, TaskExecutor]
) -> dict[str, TaskExecutor]:
    if not isinstance(added, Mapping):
        raise TypeError(f"executors must map names to executors, not be a {type(added).__name__}")
    executors: dict[str, TaskExecutor] = {
        "processes": ProcessExecutor(workers),
        "threads": ThreadExecutor(),
        RUNNER_EXECUTOR: ProcessExecutor(1),
        RELEASE_EXECUTOR: ThreadExecutor(1),
    }
    for name, executor in added.items():
        if isinstance(executor, type) or not hasattr(executor, "submit"):
            raise TypeError(f"executor {name!r} must be a TaskExecutor, not {executor!r}")
        executors[check.name("an executor's name", name)] = executor
    return executors
