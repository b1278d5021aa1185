"""A store that replicas own in turn, each for as long as its lease holds, as on PostgreSQL."""

import math
import random

from perdure.storage.errors import LeaseLost

REPLICAS = "replica-0", "replica-1", "replica-2"
LOST_AT_A_COMMIT, LOST_ELSEWHERE = "lease lost at a commit", "lease lost between commits"
TAKEOVER, SURVIVOR = "takeover", "step of a survivor"
HAPPENINGS = LOST_AT_A_COMMIT, LOST_ELSEWHERE, TAKEOVER, SURVIVOR


def is_leased(seed):
    """A third of the seeds are."""
    return random.Random(f"lease {seed}").random() < 1 / 3


def replica_of(task):
    return REPLICAS[task.token % len(REPLICAS)]


def worker_name(task):
    return f"a worker on {replica_of(task)}"


class LeasedDisk:
    """One owner's backend. Once its lease is lost, every call raises `LeaseLost`."""

    def __init__(self, disk, note):
        self._disk, self._note = disk, note
        self.calls_left = math.inf  # until the lease runs out
        self.is_lost = self.is_closed = False
        self.spend_reserve = disk.spend_reserve
        for name in "get", "get_many", "scan", "commit", "upgrade_format", "begin_rewrite":
            setattr(self, name, self._under_lease(getattr(disk, name)))
        self.has_room = self._under_lease(disk.has_room)

    @property
    def format_version(self):
        return self._disk.format_version

    def close(self):
        self.is_closed = True

    def lose(self, how=LOST_AT_A_COMMIT):
        """Gives the error, from which the owner cannot tell whether its commit has landed."""
        if not self.is_lost:
            self._note(how)
        self.is_lost = True
        return LeaseLost("the simulated lease has run out")

    def _under_lease(self, method):
        def call(*arguments, **options):
            self.calls_left -= 1
            if self.is_lost or self.calls_left < 0:
                raise self.lose(LOST_ELSEWHERE)
            return method(*arguments, **options)

        return call
