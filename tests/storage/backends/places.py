"""The backends that the contract is held against. A new one joins by a line in `PLACES`."""

from itertools import islice

from perdure.storage.backends.lmdb.backend import DirectoryBackend
from perdure.storage.backends.lmdb.directory import Directory
from perdure.storage.backends.memory import MemoryBackend


class StaleScan(AssertionError):
    pass


class CountingBackend:
    """Stands for a backend across a network: it counts round trips and the records they fetch."""

    MOST_RECORDS_PER_TRIP = 2_000

    def __init__(self, inner):
        self._inner = inner
        self.round_trips = self.records_fetched = self._writes = 0

    @property
    def format_version(self):
        return self._inner.format_version

    def get(self, key):
        return self.get_many([key])[0]

    def get_many(self, keys):
        return self._fetch(self._inner.get_many(keys))

    def scan(self, start, stop, *, reverse=False, limit=None):
        return self._pages(
            self._inner.scan(start, stop, reverse=reverse, limit=limit), self._writes
        )

    def commit(self, batch):
        self._write(self._inner.commit, batch)

    def upgrade_format(self, version):
        self._write(self._inner.upgrade_format, version)

    def has_room(self):
        return self._write(self._inner.has_room)

    def spend_reserve(self):
        self._inner.spend_reserve()

    def begin_rewrite(self):
        return CountingDraft(self._inner.begin_rewrite(), self._write)

    def close(self):
        self._inner.close()

    def _fetch(self, records):
        self.round_trips += 1
        self.records_fetched += len(records)
        return records

    def _write(self, write, *arguments):
        self.round_trips += 1
        self._writes += 1
        return write(*arguments)

    def _pages(self, records, writes):
        def require_fresh():
            if self._writes != writes:
                raise StaleScan("a scan was used after a write")

        require_fresh()
        while True:
            page = self._fetch(list(islice(records, self.MOST_RECORDS_PER_TRIP)))
            for record in page:
                yield record
                require_fresh()
            if len(page) < self.MOST_RECORDS_PER_TRIP:
                return


class CountingDraft:
    def __init__(self, inner, write):
        self._inner, self._write = inner, write

    def commit(self, batch):
        self._write(self._inner.commit, batch)

    def finish(self, format_version):
        self._write(self._inner.finish, format_version)

    def abandon(self):
        self._inner.abandon()


def in_memory(path):
    backend = MemoryBackend()
    return lambda: backend


def in_a_directory(path):
    Directory(path).create()
    return lambda: DirectoryBackend.open(Directory(path))


def counted(path):
    open_inner = in_memory(path)
    return lambda: CountingBackend(open_inner())


# Each takes a path that no other has, and gives a function that opens one and the same store.
PLACES = [in_memory, in_a_directory, counted]


class Place:
    """One store, whose `backend` is open."""

    def __init__(self, open_backend):
        self._open = open_backend
        self.backend = open_backend()

    def reopen(self):
        self.backend.close()
        self.backend = self._open()
        return self.backend
