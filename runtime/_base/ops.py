"""Makes the blocking and the awaitable form of a method from one implementation.

That implementation is an operation, `Op`: a generator that yields requests, is sent their answers,
and does no I/O itself. With `def _flush(self): yield Flush()`, a class has `flush =
blocking(_flush)` and its async twin `flush = awaitable(_flush)`.
"""

import functools
from collections.abc import AsyncIterator, Callable, Coroutine, Generator, Iterable, Iterator
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeAlias, TypeVar

T = TypeVar("T")
P = ParamSpec("P")

Op: TypeAlias = Generator[Any, Any, T]


class Port(Protocol):
    """Performs an operation's requests: a transport in a host, or a session in a step."""

    def perform(self, request: Any, /) -> Any: ...

    async def perform_async(self, request: Any, /) -> Any: ...


class Handle(Protocol):
    """An object whose methods are operations, such as a `Run`."""

    @property
    def _port(self) -> Port: ...


H = TypeVar("H", bound=Handle)


class Pages(Generic[T]):
    """A result that is read a page at a time. `fetch` gives the next, or None after the last."""

    def __init__(self, fetch: Callable[[], Op[Iterable[T] | None]]) -> None:
        self.fetch = fetch


def drive(op: Op[T], port: Port) -> T:
    """Run an operation to its end, blocking on each request.

    A request's error is thrown into it.
    """
    try:
        request = next(op)
        while True:
            try:
                answer = port.perform(request)
            except BaseException as error:
                request = op.throw(error)
            else:
                request = op.send(answer)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]


async def drive_async(op: Op[T], port: Port) -> T:
    """Like `drive`, but awaits each request."""
    try:
        request = next(op)
        while True:
            try:
                answer = await port.perform_async(request)
            except BaseException as error:
                request = op.throw(error)
            else:
                request = op.send(answer)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]


def blocking(op: Callable[Concatenate[H, P], Op[T]]) -> Callable[Concatenate[H, P], T]:
    """Make a blocking method from an operation."""

    def call(handle: H, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return drive(op(handle, *args, **kwargs), handle._port)

    return _named(call, op)


def awaitable(
    op: Callable[Concatenate[H, P], Op[T]],
) -> Callable[Concatenate[H, P], Coroutine[Any, Any, T]]:
    """Make an async method from an operation."""

    async def call(handle: H, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await drive_async(op(handle, *args, **kwargs), handle._port)

    return _named(call, op)


def iterating(
    op: Callable[Concatenate[H, P], Pages[T]],
) -> Callable[Concatenate[H, P], Iterator[T]]:
    """Make a method that returns an iterator from one that returns `Pages`."""

    def items(pages: Pages[T], port: Port) -> Iterator[T]:
        while (page := drive(pages.fetch(), port)) is not None:
            yield from page

    def call(handle: H, /, *args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        return items(op(handle, *args, **kwargs), handle._port)

    return _named(call, op)


def async_iterating(
    op: Callable[Concatenate[H, P], Pages[T]],
) -> Callable[Concatenate[H, P], AsyncIterator[T]]:
    """Make a method that returns an async iterator from one that returns `Pages`."""

    async def items(pages: Pages[T], port: Port) -> AsyncIterator[T]:
        while (page := await drive_async(pages.fetch(), port)) is not None:
            for item in page:
                yield item

    def call(handle: H, /, *args: P.args, **kwargs: P.kwargs) -> AsyncIterator[T]:
        return items(op(handle, *args, **kwargs), handle._port)

    return _named(call, op)


def _named(call: T, op: Any) -> T:
    """Give the public form the operation's signature and docstring, for `help`."""
    functools.update_wrapper(call, op)  # type: ignore[arg-type]
    call.__name__ = call.__qualname__ = op.__name__.lstrip("_")  # type: ignore[attr-defined]
    op.__qualname__ = op.__name__.lstrip("_")  # which the error for a wrong argument shows
    return call
