"""A file of fixed size that makes a small batch durable with one write and one sync.

Each frame starts a block, so a torn write cannot harm the frames before it. Its checksum covers
a random *lap*, so what is left of an earlier lap, or of a value, never passes for a frame.
"""

import contextlib
import os
from collections.abc import Iterator
from zlib import crc32

import msgspec

from perdure.storage.backend import Batch
from perdure.storage.directory import Directory, sync, writing

SIZE, BLOCK = 2**19, 2**12
HEADER = 8  # the checksum, then the body's length

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(dict[bytes, bytes | None]).decode
_sync_data = getattr(os, "fdatasync", os.fsync)


class Journal:
    """It takes no batch until `begin_lap` is called."""

    def __init__(self, directory: Directory) -> None:
        """Write every block now, so that later syncs need no room and no metadata."""
        self._directory = directory
        self._lap, self._offset = b"", SIZE
        with writing(directory.journal):
            directory.journal.touch(mode=0o600)
            with directory.journal.open("r+b") as file:  # not emptied: a replay may still need it
                file.seek(0, os.SEEK_END)
                file.write(bytes(max(SIZE - file.tell(), 0)))
            sync(directory.journal)
            sync(directory.path)
            self._descriptor = os.open(directory.journal, os.O_WRONLY)

    def begin_lap(self, lap: bytes) -> None:
        self._lap, self._offset = lap, 0

    def append(self, batch: Batch) -> bool:
        """True if the batch is durable. After False, nothing more is taken in this lap."""
        frame = _frame(self._lap, _encode(batch))
        offset, self._offset = self._offset, SIZE
        if (end := offset + _padded(len(frame))) >= SIZE:
            return False
        with contextlib.suppress(OSError):
            if os.pwrite(self._descriptor, frame, offset) == len(frame):
                _sync_data(self._descriptor)
                # An empty frame shows that this one was whole, so damage is not taken for a tear.
                os.pwrite(self._descriptor, _frame(self._lap, b""), end)
                self._offset = end
                return True
        return False

    def close(self) -> None:
        os.close(self._descriptor)


def replay(directory: Directory, lap: bytes) -> Iterator[Batch]:
    """The batches of a lap, in order. Only the last write may have been cut short."""
    data = directory.journal.read_bytes() if directory.journal.exists() else b""
    if len(data) != SIZE:
        raise directory.damaged(f"{directory.journal.name} is missing or has the wrong size")
    offset = 0
    while body := _body_at(data, offset, lap):
        yield _decode(body)
        offset += _padded(HEADER + len(body))
    if any(_body_at(data, later, lap) is not None for later in range(offset + BLOCK, SIZE, BLOCK)):
        raise directory.damaged(f"a commit in {directory.journal.name} does not match its checksum")


def _frame(lap: bytes, body: bytes) -> bytes:
    length = len(body).to_bytes(4)
    return crc32(body, crc32(lap + length)).to_bytes(4) + length + body


def _body_at(data: bytes, offset: int, lap: bytes) -> bytes | None:
    start = offset + HEADER
    end = start + int.from_bytes(data[start - 4 : start])
    is_sound = end <= SIZE and data.startswith(_frame(lap, data[start:end]), offset)
    return data[start:end] if is_sound else None


def _padded(size: int) -> int:
    return size + -size % BLOCK
