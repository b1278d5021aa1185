"""Durable workflows inside a Python process, with no server."""

import importlib
from typing import TYPE_CHECKING

from perdure import _old_paths
from perdure._base.checks import MAX_KV_VALUE_SIZE
from perdure._base.errors import (
    ActivityFailed,
    ConflictingEffect,
    EffectsSealed,
    NonRetryable,
    NoResult,
    PurgeFailed,
    ReservedKey,
    RetryAfter,
    RunCancelled,
    RunFailed,
    StepMisuse,
    UnstorableValue,
    ValueTooLarge,
    WaitTimeout,
)
from perdure._define.endings import Cancel, Continue, Fail, Skip, Succeed
from perdure._define.functions import Call
from perdure._define.policies import Queue, Retry
from perdure._define.workflow import Workflow
from perdure._step.context import Context, Outcome
from perdure._step.decorators import activity, current, workflow
from perdure._step.effects import EffectsHandle
from perdure.actors.protocol.errors import (
    AccountLocked,
    ActorCrashed,
    CompletionRejected,
    InvalidCheckpoint,
    InvalidWorkflow,
    NotWaiting,
    PurgeConflict,
    RunConflict,
    RunEnded,
    RunNotClosed,
    RunNotFound,
    SystemClosed,
)
from perdure.storage.errors import CorruptStore, PerdureError, StorageError
from perdure.storage.schema.events import RunStatus
from perdure.storage.schema.values import ErrorInfo

if TYPE_CHECKING:
    from perdure._client.client import Client
    from perdure._client.fences import CompletionFences
    from perdure._client.purges import PurgeJob, PurgeQueue
    from perdure._client.records import Event, Output, StoredValue
    from perdure._client.run import Run
    from perdure._define.purge_order import PurgeOrder
    from perdure._executors.processes import ProcessExecutor
    from perdure._executors.protocol import ExecutorHost, TaskExecutor
    from perdure._executors.ray.executor import RayExecutor
    from perdure._executors.remote.executor import RemoteExecutor
    from perdure._executors.threads import ThreadExecutor
    from perdure._host.connect import connect
    from perdure._host.system import ActorSystem
    from perdure._ui.dashboard import dashboard
    from perdure.actors.protocol.views import (
        Failure,
        Progress,
        PurgeReport,
        PurgeState,
        RunInfo,
        ScheduleInfo,
        Stats,
        StepInfo,
        StepStatus,
        WorkerInfo,
    )
    from perdure.storage.backends.postgres.address import PostgresStore

__all__ = [
    "MAX_KV_VALUE_SIZE",
    "AccountLocked",
    "ActivityFailed",
    "ActorCrashed",
    "ActorSystem",
    "Call",
    "Cancel",
    "Client",
    "CompletionFences",
    "CompletionRejected",
    "ConflictingEffect",
    "Context",
    "Continue",
    "CorruptStore",
    "EffectsHandle",
    "EffectsSealed",
    "ErrorInfo",
    "Event",
    "ExecutorHost",
    "Fail",
    "Failure",
    "InvalidCheckpoint",
    "InvalidWorkflow",
    "NoResult",
    "NonRetryable",
    "NotWaiting",
    "Outcome",
    "Output",
    "PerdureError",
    "PostgresStore",
    "ProcessExecutor",
    "Progress",
    "PurgeConflict",
    "PurgeFailed",
    "PurgeJob",
    "PurgeOrder",
    "PurgeQueue",
    "PurgeReport",
    "PurgeState",
    "Queue",
    "RayExecutor",
    "RemoteExecutor",
    "ReservedKey",
    "Retry",
    "RetryAfter",
    "Run",
    "RunCancelled",
    "RunConflict",
    "RunEnded",
    "RunFailed",
    "RunInfo",
    "RunNotClosed",
    "RunNotFound",
    "RunStatus",
    "ScheduleInfo",
    "Skip",
    "Stats",
    "StepInfo",
    "StepMisuse",
    "StepStatus",
    "StorageError",
    "StoredValue",
    "Succeed",
    "SystemClosed",
    "TaskExecutor",
    "ThreadExecutor",
    "UnstorableValue",
    "ValueTooLarge",
    "WaitTimeout",
    "WorkerInfo",
    "Workflow",
    "activity",
    "connect",
    "current",
    "dashboard",
    "workflow",
]

# What only a host needs is loaded on first use, since every worker imports this package too.
_LAZY = {
    "_client.client": ("Client",),
    "_client.fences": ("CompletionFences",),
    "_client.purges": ("PurgeJob", "PurgeQueue"),
    "_client.records": ("Event", "Output", "StoredValue"),
    "_client.run": ("Run",),
    "_define.purge_order": ("PurgeOrder",),
    "_host.connect": ("connect",),
    "_ui.dashboard": ("dashboard",),
    "_executors.processes": ("ProcessExecutor",),
    "_executors.protocol": ("ExecutorHost", "TaskExecutor"),
    "_executors.threads": ("ThreadExecutor",),
    "_executors.ray.executor": ("RayExecutor",),
    "_executors.remote.executor": ("RemoteExecutor",),
    "_host.system": ("ActorSystem",),
    "storage.backends.postgres.address": ("PostgresStore",),
    "actors.protocol.views": (
        "Failure",
        "Progress",
        "PurgeReport",
        "PurgeState",
        "RunInfo",
        "ScheduleInfo",
        "Stats",
        "StepInfo",
        "StepStatus",
        "WorkerInfo",
    ),
}

_old_paths.install()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _LAZY.items():
            if name in names:
                return getattr(importlib.import_module(f"perdure.{module}"), name)
        raise AttributeError(f"module 'perdure' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return list(__all__)
