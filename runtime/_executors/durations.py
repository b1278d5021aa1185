"""Learns which steps are so short that they are best sent to a worker in batches."""

from perdure.actors.protocol.tasks import Task

TINY = 0.001
MOST_REMEMBERED = 10_000
WEIGHT_OF_LATEST = 0.1


class Paces:
    def __init__(self) -> None:
        self._seconds: dict[str, float] = {}

    def learn(self, task: Task, seconds: float) -> None:
        if not seconds:  # it was lost, or never began
            return
        if len(self._seconds) > MOST_REMEMBERED:
            self._seconds.clear()
        usual = self._seconds.get(task.pace, seconds)
        self._seconds[task.pace] = usual + WEIGHT_OF_LATEST * (seconds - usual)

    def is_tiny(self, task: Task) -> bool:
        return self._seconds.get(task.pace, TINY) < TINY

    def forget(self, task: Task) -> None:
        self._seconds.pop(task.pace, None)
