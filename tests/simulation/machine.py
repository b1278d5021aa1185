"""The simulated machine: a clock that can jump, and a disk that can fail or take the host along."""

import math
from enum import Enum

from perdure import StorageError
from perdure.storage.backends.memory import MemoryBackend, MemoryDraft
from tests.simulation.violation import require

MIDNIGHT = 1_900_022_400.0


class Clock:
    def __init__(self):
        self.elapsed = 0.0
        self.offset = MIDNIGHT
        self.jumps = 0
        self.set_back_to = math.inf  # the earliest time that a jump has landed on
        self._highest = 0.0

    def now(self):
        return self.offset + self.elapsed

    def monotonic(self):
        return self.elapsed

    def jump(self, seconds):
        self._highest = self.latest
        self.offset += seconds
        self.jumps += 1
        self.set_back_to = min(self.set_back_to, self.now())

    @property
    def latest(self):
        """The latest time that the wall clock has ever shown."""
        return max(self._highest, self.now())


class Mishap(Enum):
    FAIL_BEFORE = "commit failed"
    FAIL_AFTER = "commit landed, but reported failure"
    DIE_BEFORE = "host died before a commit"
    DIE_AFTER = "host died after a commit"


class HostDied(BaseException):
    pass


class Disk(MemoryBackend):
    """`next_mishap` is asked at each write, and `landed` is told of each batch that is durable."""

    def __init__(self, next_mishap, landed):
        super().__init__()
        self._next_mishap = next_mishap
        self._landed = landed
        self.ending = HostDied  # makes the error with which a mishap ends the host
        self.failing = False  # the last commit was reported as failed
        self.reserve_spent, self.looks_until_room = False, 0

    def commit(self, batch):
        def write():
            # A batch that landed but was reported as failed comes again, and is no news then.
            news = {k: v for k, v in batch.items() if v is None or v != self.get(k)}
            MemoryBackend.commit(self, batch)
            self._landed(news)

        self.failing = True
        self.risk(write)
        self.failing = False

    def spend_reserve(self):
        self.reserve_spent = True

    def has_room(self):
        self.reserve_spent = self.looks_until_room > 0
        self.looks_until_room -= self.reserve_spent
        return not self.reserve_spent

    def upgrade_format(self, version):
        if version > self.format_version:
            self.risk(lambda: MemoryBackend.upgrade_format(self, version))

    def begin_rewrite(self):
        return DraftOnDisk(self)

    def replace_records(self, records):
        require(records == dict(self.contents()), "G1", "a compaction changed the records")
        self.risk(lambda: MemoryBackend.replace_records(self, records))

    def contents(self):
        return list(self.scan(b"\x00", b"\xff"))

    def risk(self, write):
        mishap = self._next_mishap()
        if mishap not in (Mishap.FAIL_BEFORE, Mishap.DIE_BEFORE):
            write()
        if mishap in (Mishap.DIE_BEFORE, Mishap.DIE_AFTER):
            raise self.ending()
        if mishap is not None:
            raise StorageError("the simulated disk is full")


class DraftOnDisk(MemoryDraft):
    """Its writes meet the disk's mishaps too."""

    def commit(self, batch):
        self._target.risk(lambda: MemoryDraft.commit(self, batch))
