"""Runs steps on a Ray cluster."""

import pickle
import socket
from importlib.util import find_spec
from typing import Any

from perdure._base import checks as check
from perdure._base.checks import Duration
from perdure._executors.protocol import ExecutorHost
from perdure._executors.ray.driver_process import SharedDriver
from perdure._executors.remote.executor import RemoteExecutor
from perdure.storage.exports import public

# Perdure does the retrying. An actor has one thread to read with, and one to write.
FIXED_OPTIONS = {"max_restarts": 0, "max_task_retries": 0, "max_concurrency": 2}
REFUSED_OPTIONS = {
    *FIXED_OPTIONS,
    *("max_retries", "retry_exceptions", "max_calls", "num_returns"),
    *("name", "lifetime", "get_if_exists"),
}


@public
class RayExecutor(RemoteExecutor):
    """Runs steps on the cluster at `address`, as `ray.init` takes it. It needs the extra `ray`.

    Each worker is an actor with `ray_options`, such as `num_gpus=1`; by default it holds one CPU.
    Nothing is connected to until a step needs it.
    """

    def __init__(
        self,
        address: str,
        *,
        workers: int = 64,
        idle_timeout: Duration = 60,
        silence_timeout: Duration = 30,
        **ray_options: Any,
    ) -> None:
        super().__init__(
            workers=workers, idle_timeout=idle_timeout, silence_timeout=silence_timeout
        )
        if not check.typed("address", address, str):
            raise ValueError('address must not be empty; give "host:port" or "auto"')
        if refused := sorted(REFUSED_OPTIONS & ray_options.keys()):
            raise ValueError(
                f"{', '.join(refused)} cannot be set: Perdure starts and ends its own actors, "
                "and retries a step as its Retry says"
            )
        if find_spec("ray") is None:
            raise ModuleNotFoundError(
                "RayExecutor needs ray; install Perdure with its extra 'ray'", name="ray"
            )
        options = {"num_cpus": 1} | ray_options
        try:
            self._settings = pickle.dumps((address, options | FIXED_OPTIONS))
        except Exception as error:
            raise TypeError(f"Ray's options cannot be pickled ({error})") from error
        self._address = address
        # An environment may hold secrets, and has no part in finding room.
        self._needs = ", ".join(f"{k}={v!r}" for k, v in options.items() if k != "runtime_env")

    def open(self, host: ExecutorHost) -> None:
        self._driver = SharedDriver(self._settings)  # anew, since this may be a forked child
        super().open(host)

    def run_worker(self, connection: socket.socket) -> None:
        with self._driver.use() as driver:
            try:
                driver.relay(connection)
            except OSError as error:
                raise ConnectionError(f"Ray at {self._address}: {error}") from None

    def _start_delay(self) -> str:
        if not self._driver.has_connected:
            return f"no answer yet from Ray at {self._address}"
        return f"Ray at {self._address} has yet to start a worker with {self._needs}"
