"""Code that a follower lends to the owner, so that its workflows run there too."""

import os
from weakref import WeakValueDictionary

from msgspec import Struct
from msgspec.msgpack import decode, encode
from msgspec.structs import replace

from perdure._step.runner import Program
from perdure._worker.code_loader import Shipment
from perdure._worker.sources import LOADED
from perdure.actors.engine import Engine
from perdure.actors.protocol.code import Code
from perdure.actors.protocol.commands import Register

# Live functions cannot cross a socket, but an owner in the lender's own process finds them here.
_at_hand: WeakValueDictionary[bytes, Program] = WeakValueDictionary()


class Loan(Struct, array_like=True):
    registration: Register
    key: bytes = b""


def lend(registration: Register, *, may_replace: bool) -> Loan:
    if (code := registration.code) is None:
        return Loan(registration)
    key = os.urandom(16)
    if may_replace:
        _at_hand[key] = code.live
    return Loan(replace(registration, code=replace(code, live=None)), key)


def borrow(loan: Loan, engine: Engine, worker_init: bytes) -> Register:
    """What the owner registers for a loan. Code from another process never replaces its own."""
    graph, code = loan.registration.graph, loan.registration.code
    if code is None or engine.options.passive:
        return Register(graph, None)
    if (live := _at_hand.pop(loan.key, None)) is not None:
        return Register(graph, replace(code, live=live))
    if (own := engine.code.get(graph.workflow)) is not None and own.live is not None:
        return Register(graph, None)
    executors = engine.executors
    portable = {
        name: function
        for name, function in code.functions.items()
        if code.shipment and not getattr(executors.get(function.executor), "runs_in_host", False)
    }
    return Register(graph, Code(code.workflow, portable, _set_up_by(worker_init, code.shipment)))


def _set_up_by(worker_init: bytes, shipment: bytes) -> bytes:
    """Lent code shares the owner's workers, so gets its `worker_init` and its modules' versions."""
    if not shipment:
        return shipment
    lent = decode(shipment, type=Shipment)
    return encode(replace(lent, worker_init=worker_init, sources=lent.sources | LOADED.latest))
