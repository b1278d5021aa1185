"""Temporal's development server, on a SQLite file and on loopback, with a worker in the host.

A step is an ordinary activity. A local one is quicker, but its result is not stored before the
workflow goes on.
"""

import asyncio
import contextlib
import json
import os
import socket
import subprocess
import threading
import time
import uuid
from collections.abc import Coroutine, Iterable
from datetime import timedelta
from typing import Any, TypeVar

from temporalio import activity, workflow
from temporalio.client import Client, WorkflowHandle
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from benchmarks.engines import Engine, temporal_program

T = TypeVar("T")

LOOPBACK, QUEUE = "127.0.0.1", "benchmark"
TIME_TO_START, LOOK_EVERY = 60.0, 0.05
TIMEOUT = timedelta(minutes=5)  # so that no task is repeated because it had to wait
STARTS_AT_ONCE = 8
SETTINGS = {
    "frontend.enableServerVersionCheck": False,  # which would call its makers
    "system.enableActivityEagerExecution": True,
    "system.enableEagerWorkflowStart": True,
    "history.transferProcessorMaxPollRPS": 10_000,  # at its default, a chain takes 50 ms a step
    "matching.numTaskqueueReadPartitions": 1,
    "matching.numTaskqueueWritePartitions": 1,
}


@activity.defn
async def add_one(value: int) -> int:
    return value + 1


async def step(value: int) -> int:
    return await workflow.execute_activity(add_one, value, start_to_close_timeout=TIMEOUT)


@workflow.defn
class InARow:
    @workflow.run
    async def run(self, value: int, steps: int) -> int:
        for _ in range(steps):
            value = await step(value)
        return value


@workflow.defn
class FanOut:
    @workflow.run
    async def run(self, size: int) -> int:
        return sum(await asyncio.gather(*map(step, range(size))))


class Temporal(Engine):
    def __init__(self, directory: str) -> None:
        self._file = os.path.join(directory, "temporal.sqlite")
        with contextlib.ExitStack() as stack:
            address = self._start_server(stack)
            self._loop = asyncio.new_event_loop()
            (thread := threading.Thread(target=self._loop.run_forever)).start()
            stack.callback(thread.join)
            stack.callback(self._loop.call_soon_threadsafe, self._loop.stop)
            worker = self._wait(self._start_worker(address))
            stack.callback(lambda: self._wait(worker.shutdown()))
            self._stack = stack.pop_all()

    def start(self, shape: str, value: Any) -> WorkflowHandle[Any, int]:
        return self._wait(self._start(shape, value))

    def call(self, shape: str, value: Any) -> int:
        # With many at once, the first task of an eager start was at times lost until its timeout.
        return self.result(self._wait(self._start(shape, value, eager=True)))

    def start_many(self, shape: str, values: Iterable[Any]) -> list[Any]:
        async def start(value: Any, places: asyncio.Semaphore) -> WorkflowHandle[Any, int]:
            async with places:
                return await self._start(shape, value)

        async def start_all() -> list[Any]:
            places = asyncio.Semaphore(STARTS_AT_ONCE)
            return await asyncio.gather(*(start(value, places) for value in values))

        return self._wait(start_all())

    def result(self, handle: WorkflowHandle[Any, int]) -> int:
        return self._wait(handle.result())

    def stored_bytes(self) -> int:
        return os.path.getsize(self._file)

    def close(self) -> None:
        self._stack.close()

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def _start_server(self, stack: contextlib.ExitStack) -> str:
        """The result is its address, once it listens there."""
        with socket.create_server((LOOPBACK, 0)) as free:
            port = free.getsockname()[1]
        command = [
            temporal_program(), "server", "start-dev",
            "--headless", "--ip", LOOPBACK, "--port", str(port), "--db-filename", self._file,
            "--sqlite-pragma", "journal_mode=wal", "--sqlite-pragma", "synchronous=full",
            "--log-level", "never", "--disable-config-file", "--disable-config-env",
        ]  # fmt: skip
        for name, value in SETTINGS.items():
            command += ["--dynamic-config-value", f"{name}={json.dumps(value)}"]
        server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL))
        stack.callback(server.kill)
        deadline = time.monotonic() + TIME_TO_START
        while server.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(ConnectionError), socket.create_connection((LOOPBACK, port)):
                return f"{LOOPBACK}:{port}"
            time.sleep(LOOK_EVERY)
        raise RuntimeError("Temporal's server did not start")

    async def _start_worker(self, address: str) -> Worker:
        self._client = await Client.connect(address)
        worker = Worker(
            self._client,
            task_queue=QUEUE,
            workflows=[InARow, FanOut],
            activities=[add_one],
            workflow_runner=UnsandboxedWorkflowRunner(),  # a sandbox is set up anew for each run
        )
        self._working = asyncio.create_task(worker.run())
        return worker

    async def _start(
        self, shape: str, value: Any, *, eager: bool = False
    ) -> WorkflowHandle[Any, int]:
        match shape:
            case "single":
                name, arguments = "InARow", [value, 1]
            case "triple" | "three_activities":
                name, arguments = "InARow", [value, 3]
            case "chain" | "activities":
                name, arguments = "InARow", [0, value]
            case "fan_out":
                name, arguments = "FanOut", [value]
            case _:
                raise ValueError(f"Temporal is not measured with {shape!r}")
        return await self._client.start_workflow(
            name,
            args=arguments,
            id=uuid.uuid4().hex,
            task_queue=QUEUE,
            request_eager_start=eager,
        )
