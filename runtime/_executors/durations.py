"""Estimates how long a task will take, so that short ones can be sent to a worker in batches."""

from perdure.actors.protocol.tasks import Task

TINY = 0.001  # seconds; such a task costs less to run than to send
BRIEF = 0.025  # such a task is shorter than a round trip to a remote worker may be
UNKNOWN = float("inf")
MOST_REMEMBERED = 10_000
WEIGHT_OF_LATEST = 0.1


class DurationEstimator:
    """A moving average of the seconds that tasks take, for each function that they run."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}  # by `Task.duration_key`

    def record(self, task: Task, seconds: float) -> None:
        known, key = self.seconds, task.duration_key
        if key in known:
            known[key] += WEIGHT_OF_LATEST * (seconds - known[key])
            return
        if len(known) > MOST_REMEMBERED:
            known.clear()
        known[key] = seconds

    def forget(self, task: Task) -> None:
        self.seconds.pop(task.duration_key, None)
