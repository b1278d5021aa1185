"""Length-prefixed frames, which every stream between two processes is made of.

A frame is a fixed header and then a body. The header's last field is the body's size, and a
protocol may put fields of its own before that.
"""

import sys
from struct import Struct
from typing import TypeAlias

from msgspec.msgpack import Encoder

SIZE_ONLY = Struct("!Q")
LARGEST_FRAME = 2**40 - 1  # so that stray text, read as a size, is refused rather than waited for
READ_SIZE = 2**16

Frame: TypeAlias = tuple[tuple[int, ...], bytearray]  # the header's fields, and the body

_encode = Encoder().encode


class ProtocolError(ConnectionError):
    """The peer has sent something that is not a message, or that it has no reason to send."""


class OversizedFrame(ProtocolError):
    """A header announces a body that is over the limit."""


def put_frame(buffer: bytearray, body: bytes, header: Struct = SIZE_ONLY, *fields: int) -> None:
    buffer += header.pack(*fields, len(body))
    buffer += body


def put_message(buffer: bytearray, message: object) -> None:
    """Add a frame whose body is the message, as msgpack."""
    buffer += SIZE_ONLY.pack(len(body := _encode(message)))
    buffer += body


class FrameParser:
    """Cuts into frames the bytes that are added to `unparsed`. It does no I/O."""

    def __init__(self, header: Struct = SIZE_ONLY, largest: int = LARGEST_FRAME) -> None:
        self._header, self._largest = header, largest
        self.unparsed = bytearray()

    def take(self, most: int = sys.maxsize) -> list[Frame]:
        """The next whole frames. An oversized one raises only once those before it are taken."""
        buffer, unpack, header_size = self.unparsed, self._header.unpack_from, self._header.size
        frames: list[Frame] = []
        held, taken = len(buffer), 0
        while (start := taken + header_size) <= held and len(frames) < most:
            fields = unpack(buffer, taken)
            if (size := fields[-1]) > self._largest or start + size > held:
                break
            taken = start + size
            frames.append((fields, buffer[start:taken]))
        if frames:
            del buffer[:taken]
        # Padded with zeros, a partial header gives the least that the size can be.
        elif (size := unpack(buffer[:header_size].ljust(header_size, b"\0"))[-1]) > self._largest:
            raise OversizedFrame(f"a message has {size} bytes; the limit is {self._largest}")
        return frames
