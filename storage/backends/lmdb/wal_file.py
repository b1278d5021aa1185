"""The write-ahead log's file, which makes a small batch durable with one write and one sync.

The file has a fixed size and is used over and over. Each pass through it is a *generation*, named
by random bytes. A batch is one *frame*, which starts a block, so that a torn write cannot harm the
frames before it. A frame's checksum covers the generation, so what is left of an earlier one, or
of a value, never passes for a frame. The file ends with the number of the LMDB commit that began
the generation, so that it shows if LMDB goes back.
"""

import contextlib
import os
from collections.abc import Iterator
from zlib import crc32

import msgspec

from perdure.storage import descriptors
from perdure.storage.backends.lmdb.directory import Directory, is_same_file, writing
from perdure.storage.backends.lmdb.syncs import sync_data
from perdure.storage.backends.protocol import Batch

SIZE, BLOCK = 2**19, 2**12
HEADER = 8  # the checksum, then the body's length
FOOTER_AT = SIZE - HEADER - 8

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(dict[bytes, bytes | None]).decode


class LogFile:
    """The file, open for writing. It starts blank, and takes no batch until a generation begins."""

    def __init__(self, directory: Directory) -> None:
        """Write every block now, so that later syncs need no room and no metadata."""
        self._directory = directory
        self._generation, self._empty_frame, self._offset = b"", b"", SIZE
        with writing(directory.wal):
            flags = os.O_RDWR | os.O_CREAT
            self._descriptor = descriptors.hold(descriptors.open_file(directory.wal, flags))
            try:
                self._identity = os.fstat(self._descriptor)
                blank = bytes(FOOTER_AT) + _footer(0)
                with open(self._descriptor, "r+b", closefd=False) as file:
                    for start in range(0, SIZE, BLOCK):
                        file.write(blank[start : start + BLOCK])
                        file.flush()  # or Linux caches it as one large page, which is slow to sync
                sync_data(self._descriptor)
                directory.sync()
            except BaseException:
                self.close()
                raise

    def is_in_place(self) -> bool:
        return is_same_file(self._directory.wal, self._identity)

    def begin_generation(self, generation: bytes, commit: int) -> None:
        self._generation, self._empty_frame, self._offset = generation, _frame(generation, b""), 0
        with contextlib.suppress(OSError):  # an older number is only a weaker check
            os.pwrite(self._descriptor, _footer(commit), FOOTER_AT)

    def end_generation(self) -> None:
        """Take no more batches until the next begins."""
        self._offset = SIZE

    def append(self, batch: Batch) -> bool:
        """True if the batch is durable. After False, nothing more is taken in this generation."""
        offset, self._offset = self._offset, SIZE
        if sum(map(len, filter(None, batch.values()))) >= SIZE - offset:  # so it is not copied
            return False
        frame = _frame(self._generation, _encode(batch))
        if (end := offset + _padded(len(frame))) >= SIZE:
            return False
        try:
            if os.pwrite(self._descriptor, frame, offset) != len(frame):
                return False
            sync_data(self._descriptor)
            # An empty frame shows that this one was whole, so damage is not taken for a tear.
            os.pwrite(self._descriptor, self._empty_frame, end)
        except OSError:
            return False
        self._offset = end
        return True

    def close(self) -> None:
        descriptors.forget(self._descriptor)
        os.close(self._descriptor)


def replay(directory: Directory, generation: bytes, commit: int) -> Iterator[Batch]:
    """The batches of `generation`, if there is one. Only the last write may have been cut short."""
    data = directory.wal.read_bytes() if directory.wal.exists() else b""
    footer = _body_at(data, FOOTER_AT, b"")
    if footer is not None and int.from_bytes(footer) > commit:
        raise directory.damaged(f"{directory.data.name} is older than {directory.wal.name}")
    if not generation:
        return
    if len(data) != SIZE or footer is None:
        raise directory.damaged(f"{directory.wal.name} is missing or incomplete")
    offset = 0
    while body := _body_at(data, offset, generation):
        yield _decode(body)
        offset += _padded(HEADER + len(body))
    later_blocks = range(offset + BLOCK, SIZE, BLOCK)
    if any(_body_at(data, later, generation) is not None for later in later_blocks):
        raise directory.damaged(f"a commit in {directory.wal.name} does not match its checksum")


def _frame(generation: bytes, body: bytes) -> bytes:
    length = len(body).to_bytes(4)
    return crc32(body, crc32(generation + length)).to_bytes(4) + length + body


def _footer(commit: int) -> bytes:
    return _frame(b"", commit.to_bytes(8))


def _body_at(data: bytes, offset: int, generation: bytes) -> bytes | None:
    """The body of the frame at `offset`, or None if no sound one of this generation is there."""
    start = offset + HEADER
    end = start + int.from_bytes(data[start - 4 : start])
    is_sound = end <= SIZE and data.startswith(_frame(generation, data[start:end]), offset)
    return data[start:end] if is_sound else None


def _padded(size: int) -> int:
    return size + -size % BLOCK
