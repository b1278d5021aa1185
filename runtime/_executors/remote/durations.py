"""Which steps are so brief that a worker would spend much of its time waiting for the next."""

from perdure._executors.durations import TINY, Paces
from perdure.actors.protocol.tasks import Task

BRIEF = 0.025
DEEPEST = 256


class RemotePaces(Paces):
    def depth(self, task: Task) -> int:
        """How many such tasks a worker should hold, to stay busy for a round trip to the host."""
        usual = self._seconds.get(task.pace, float("inf"))
        return DEEPEST if usual < TINY else 1 + int(BRIEF / usual)
