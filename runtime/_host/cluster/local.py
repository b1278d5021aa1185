"""This process's own code and executors, whether or not it is the owner."""

import os
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Protocol

from msgspec.structs import replace

from perdure._define.reach import patch_names
from perdure._executors.guard import GuardedExecutors
from perdure._executors.protocol import TaskExecutor
from perdure._host.cluster.wire import Manifest, Offer
from perdure._os import forks
from perdure._os.lock_marks import identity, thread_mark
from perdure._os.poller import Action
from perdure.actors.core.clock import Timer
from perdure.actors.protocol import tasks
from perdure.actors.protocol.code import CALL_UNDO, Code, FunctionSpec
from perdure.actors.protocol.commands import Register


class Loop(Protocol):
    """The thread that serves the executors. `ExecutorHost` describes each method."""

    def post(self, action: Action) -> None: ...

    def call_later(self, delay: float, action: Action) -> Timer: ...

    def watch(self, descriptor: int, events: int, action: Action) -> None: ...


def spec_for(functions: Mapping[str, FunctionSpec], task: tasks.Task) -> FunctionSpec | None:
    """The function that says where a task runs. An activity's undo runs where the activity did."""
    if task.function.startswith(CALL_UNDO):
        return functions.get(task.workflow) or functions.get(task.step)
    return functions.get(task.function)


class LocalCode:
    """What a system has registered. Any thread may use it."""

    def __init__(self, executors: Mapping[str, TaskExecutor]) -> None:
        self.executors = executors
        self.by_workflow: dict[str, Code] = {}
        self.manifest = Manifest(frozenset(executors), {})
        # Workers inherit it as they do a directory's lock, which marks them as workers.
        with forks.held_off:
            self.lock, unused = os.pipe()
        os.close(unused)
        weakref.finalize(self, os.close, self.lock).atexit = False
        self.mark = identity(self.lock)

    def add(self, registration: Register) -> None:
        if (code := registration.code) is not None:
            patches = patch_names(code.live.functions.values())
            offer = Offer(registration.graph, code.functions, patches, time.time())
            self.by_workflow[code.workflow] = code
            self.manifest.offers[code.workflow] = offer
            self.manifest = replace(self.manifest)  # a new object says that it has changed


class LocalSteps:
    """Runs tasks with this process's code. It is the `ExecutorHost` of this process's executors.

    A task is built from the newest code of any replica, so it is fitted to the code that is here.
    """

    def __init__(self, name: str, code: LocalCode) -> None:
        self.name, self._code, self.lock = name, code, code.lock
        self._guards = GuardedExecutors(code.executors)
        self.executors, self.close = self._guards.by_name, self._guards.close
        self.running: dict[int, TaskExecutor] = {}  # by token

    def open(self, host: Loop, report: Callable[[tasks.Report], None]) -> None:
        self.post, self.call_later, self.watch = host.post, host.call_later, host.watch
        self._report = report
        self._guards.open(self)

    def code(self, workflow: str) -> Code:
        thread_mark.set(self._code.mark)  # a step that runs in the host begins by asking for this
        return self._code.by_workflow[workflow]

    def report(self, report: tasks.Report) -> None:
        if isinstance(report, tasks.Began | tasks.Ended) and report.worker is not None:
            report = replace(report, worker=f"{report.worker} on {self.name}")
        if type(report) is tasks.Ended:
            self.running.pop(report.token, None)
        self._report(report)

    def submit(self, task: tasks.Task) -> bool:
        code = self._code.by_workflow.get(task.workflow)
        spec = None if code is None else spec_for(code.functions, task)
        if spec is None or spec.executor not in self.executors:  # it was registered anew just now
            self._report(tasks.Ended(task.token, lacking(task)))
            return True
        is_own_call = task.split is None and not task.function.startswith(CALL_UNDO)
        if is_own_call and spec.is_async != task.is_async:
            task = replace(task, is_async=spec.is_async, shares_loop=spec.is_async)
        executor = self.running[task.token] = self.executors[spec.executor]
        if executor.submit(task):
            return True
        self.running.pop(task.token, None)
        return False

    def notify(self, notice: tasks.Notice) -> None:
        if (executor := self.running.get(notice.token)) is not None:
            executor.notify(notice)
        elif type(notice) is tasks.Cancelled:  # its function may be parked in any of them
            for executor in self.executors.values():
                executor.notify(notice)

    def kill(self, token: int) -> None:
        if (executor := self.running.get(token)) is not None:
            executor.kill(token)

    def flush(self) -> None:
        for executor in self.executors.values():
            executor.flush()

    def recall(self) -> None:
        for executor in self.executors.values():
            executor.recall()

    def workers(self) -> dict[str, dict[str, int]]:
        return {name: executor.workers() for name, executor in self.executors.items()}


def lacking(task: tasks.Task) -> tasks.Missing:
    return tasks.Missing(
        f"no live replica has step {task.step!r} of workflow {task.workflow!r} and its executor; "
        "start one that has"
    )
