"""What the engine needs of whatever runs its tasks."""

from typing import Protocol

from perdure.actors.protocol.tasks import Notice, Task


class Executor(Protocol):
    """The part of `TaskExecutor` that the engine uses, and where each method is described."""

    def submit(self, task: Task) -> bool: ...

    def flush(self) -> None: ...

    def notify(self, notice: Notice) -> None: ...

    def kill(self, token: int) -> None: ...

    def recall(self) -> None: ...

    def workers(self) -> dict[str, int]: ...
