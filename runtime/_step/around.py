"""Calls a step or an activity inside the context manager that `around_step` gives."""

from collections.abc import Awaitable, Callable
from typing import Any

from perdure._base.errors import StepMisuse


def manager_of(around_step: Callable[[Any], object], context: object) -> object:
    manager = around_step(context)
    if not (is_async_manager(manager) or hasattr(type(manager), "__enter__")):
        raise TypeError(f"around_step must give a context manager, not {type(manager).__name__}")
    return manager


def is_async_manager(manager: object) -> bool:
    return hasattr(type(manager), "__aenter__")


def call_inside(manager: Any, call: Callable[[], Any]) -> Any:
    """The manager sees the call's error, but cannot turn it into a success."""
    if not hasattr(type(manager), "__enter__"):
        raise StepMisuse(
            "around_step gave an async context manager for a plain function; "
            "give one that also has __enter__ and __exit__"
        )
    with manager:
        try:
            return call()
        except BaseException as error:
            failure = error
            raise
    raise failure


async def await_inside(manager: Any, call: Callable[[], Awaitable[Any]]) -> Any:
    """Like `call_inside`, with `async with` if the manager supports that."""
    if is_async_manager(manager):
        async with manager:
            try:
                return await call()
            except BaseException as error:
                failure = error
                raise
    else:
        with manager:
            try:
                return await call()
            except BaseException as error:
                failure = error
                raise
    raise failure
