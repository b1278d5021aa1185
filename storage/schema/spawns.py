"""Runs that a step has spawned, as they are stored until they are built."""

import msgspec
from msgspec import Struct

from perdure.storage.errors import CorruptStore


class StoredSpawn(Struct, frozen=True, array_like=True, gc=False):
    """One such run. As with events, a new field goes last."""

    id: str
    workflow: str
    graph: bytes | None  # its digest; None for the newest under that name
    input: bytes
    priority: int | None  # None: its parent's
    serial_key: str | None
    delay: float | None
    tags: dict[str, str] | None


def pack(spawns: list[StoredSpawn]) -> bytes:
    """A slice: the spawns that are built together."""
    return msgspec.msgpack.encode(spawns)


def unpack(packed: bytes) -> list[StoredSpawn]:
    try:
        return msgspec.msgpack.decode(packed, type=list[StoredSpawn])
    except msgspec.DecodeError as error:
        raise CorruptStore(f"a step's spawns do not decode ({error}); restore a backup") from error
