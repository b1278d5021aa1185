"""What every call from a host to the engine is: serialisable, and safe to send twice."""

from typing import Generic, Protocol, TypeVar

from msgspec import Struct

T = TypeVar("T", covariant=True)

BY_ID = 0  # in place of a run's number: whichever run has the id


class Reply(Protocol):
    """Where a call's answer goes. A `concurrent.futures.Future` is one."""

    def set_result(self, result: object, /) -> None: ...

    def set_exception(self, exception: BaseException, /) -> None: ...


class Call(Struct, Generic[T], array_like=True, tag=True, gc=False):
    """A call whose answer is a `T`."""


class RunRef(Struct, frozen=True, array_like=True, gc=False):
    """Names a run. The number tells it from a later run that has taken its id."""

    number: int
    id: str
