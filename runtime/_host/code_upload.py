"""Code that a follower uploads to the owner, so that its workflows run there too."""

import os
from weakref import WeakValueDictionary

from msgspec import Struct
from msgspec.msgpack import decode, encode
from msgspec.structs import replace

from perdure._step.program import Program
from perdure._worker.code_loader import Shipment
from perdure._worker.sources import LOADED
from perdure.actors.engine import Engine
from perdure.actors.protocol.code import Code
from perdure.actors.protocol.commands import Register

# Live functions cannot cross a socket, but an owner in the follower's own process finds them here.
_live_code: WeakValueDictionary[bytes, Program] = WeakValueDictionary()


class CodeUpload(Struct, array_like=True):
    """A registration without its live functions, and their key in `_live_code`."""

    registration: Register
    key: bytes = b""


def pack(registration: Register, *, may_replace: bool) -> CodeUpload:
    """What a follower sends. With `may_replace`, an owner in this process gets the live code."""
    if (code := registration.code) is None:
        return CodeUpload(registration)
    key = os.urandom(16)
    if may_replace:
        _live_code[key] = code.live
    return CodeUpload(replace(registration, code=replace(code, live=None)), key)


def accept(upload: CodeUpload, engine: Engine, worker_init: bytes) -> Register:
    """What the owner registers for an upload. Code from another process never replaces its own."""
    graph, code = upload.registration.graph, upload.registration.code
    if code is None or engine.options.passive:
        return Register(graph, None)
    if (live := _live_code.pop(upload.key, None)) is not None:
        return Register(graph, replace(code, live=live))
    if (own := engine.code.get(graph.workflow)) is not None and own.live is not None:
        return Register(graph, None)
    executors = engine.executors
    portable = {
        name: function
        for name, function in code.functions.items()
        if code.shipment and not getattr(executors.get(function.executor), "runs_in_host", False)
    }
    return Register(
        graph, Code(code.workflow, portable, _with_owner_setup(worker_init, code.shipment))
    )


def _with_owner_setup(worker_init: bytes, shipment: bytes) -> bytes:
    """Uploaded code shares the owner's workers, so gets its `worker_init` and module versions."""
    if not shipment:
        return shipment
    uploaded = decode(shipment, type=Shipment)
    return encode(
        replace(uploaded, worker_init=worker_init, sources=uploaded.sources | LOADED.latest)
    )
