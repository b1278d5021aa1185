"""huey on SQLite with fsync, and a consumer of two worker processes that poll each millisecond."""

# ruff: noqa: E402

import os
import sys
import uuid
from typing import Any

# huey loads psycopg if it can, and only DBOS put it here: that would slow huey's cold start.
sys.modules["psycopg"] = None  # type: ignore[assignment]

from huey import SqliteHuey
from huey.api import Result, Task

from benchmarks.engines import Engine

POLL = 0.001


def add_one(value: int) -> int:
    return value + 1


def reverse(value: bytes) -> bytes:
    return value[::-1]


def add_up(values: list[int]) -> int:
    return sum(values)


class Huey(Engine):
    def __init__(self, directory: str) -> None:
        file = os.path.join(directory, "huey.sqlite")
        self._huey = huey = SqliteHuey(filename=file, fsync=True, timeout=30)

        # A task that enqueues its successor beats huey's pipelines, which store every result on
        # the way and carry all the remaining tasks in each message.
        @huey.task()
        def link(step: Any, value: Any, steps_left: int, result_id: str) -> None:
            if steps_left > 1:
                link(step, step(value), steps_left - 1, result_id)
            else:
                huey.put_result(result_id, step(value))

        self._link = link
        self._add_one = huey.task()(add_one)
        self._add_up = huey.task()(add_up)
        self._consumer = huey.create_consumer(
            workers=2,
            worker_type="process",
            periodic=False,
            initial_delay=POLL,
            max_delay=POLL,
            backoff=1,
        )
        self._consumer.start()

    def start(self, shape: str, value: Any) -> Any:
        match shape:
            case "single":
                return self._add_one(value)
            case "triple":
                return self._in_a_row(add_one, value, 3)
            case "relay":
                return self._in_a_row(reverse, value, 3)
            case "chain":
                return self._in_a_row(add_one, 0, value)
            case "fan_out":
                # The caller joins: huey's chords, which would outlive it, take twice the commits.
                branches = [self._add_one(index) for index in range(value)]
                return self._add_up([self.result(branch) for branch in branches])
        raise ValueError(f"huey has nothing like {shape!r}")

    def result(self, handle: Any) -> Any:
        # Without `preserve`, reading a result deletes it, at the cost of a commit.
        return handle.get(blocking=True, max_delay=POLL, preserve=True)

    def stored_bytes(self) -> int:
        query = "select page_count * page_size from pragma_page_count, pragma_page_size"
        return int(self._huey.storage.sql(query, results=True)[0][0])

    def close(self) -> None:
        self._consumer.stop(graceful=True)
        self._huey.storage.close()

    def _in_a_row(self, step: Any, value: Any, steps: int) -> Result:
        result_id = uuid.uuid4().hex
        self._link(step, value, steps, result_id)
        return Result(self._huey, Task(id=result_id))
