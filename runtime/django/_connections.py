"""Does for each step and activity what Django does with database connections for each request."""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from asgiref.sync import ThreadSensitiveContext
from django.db import connections, reset_queries

from perdure import Context


class _Scopes(threading.local):
    """The steps and activities that this thread is in, each as the databases that it has used."""

    def __init__(self) -> None:
        self.used: list[set[str]] = []


_scopes = _Scopes()


class FreshConnections:
    """The `around_step` of a Django project. `inner` is the project's own, if it has one."""

    def __init__(self, inner: Callable[[Context[Any]], Any] | None, ctx: Context[Any]) -> None:
        self._inner, self._ctx = inner, ctx

    def __enter__(self) -> None:
        if not _scopes.used:
            _begin_outermost()
        _refresh()
        with contextlib.ExitStack() as stack:
            _scopes.used.append(set())
            stack.callback(_refresh)
            stack.callback(_scopes.used.pop)
            if self._inner is not None:
                stack.enter_context(self._inner(self._ctx))
            self._stack = stack.pop_all()

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    async def __aenter__(self) -> None:
        """As under ASGI, the ORM gets a thread of its own, whose connections end with it."""
        thread = ThreadPoolExecutor(1, thread_name_prefix="perdure-django")
        async with contextlib.AsyncExitStack() as stack:
            # Neither is awaited, so a cancellation can neither skip them nor be held up by a query.
            stack.callback(thread.shutdown, wait=False)
            stack.callback(thread.submit, connections.close_all)
            await stack.enter_async_context(ThreadSensitiveContext(executor=thread))
            if self._inner is not None:
                if hasattr(manager := self._inner(self._ctx), "__aenter__"):
                    await stack.enter_async_context(manager)
                else:
                    stack.enter_context(manager)
            self._async_stack = stack.pop_all()

    async def __aexit__(self, *error: Any) -> None:
        await self._async_stack.__aexit__(*error)


def _begin_outermost() -> None:
    reset_queries()
    for connection in connections.all():
        if _note_use not in connection.execute_wrappers:
            connection.execute_wrappers.insert(0, _note_use)  # others are popped from the end


def _note_use(execute: Any, sql: str, params: Any, many: bool, context: dict[str, Any]) -> Any:
    if _scopes.used:
        _scopes.used[-1].add(context["connection"].alias)
    return execute(sql, params, many, context)


def _refresh() -> None:
    """An activity leaves its caller's connections alone: they may hold a transaction or cursor."""
    for connection in connections.all(initialized_only=True):
        is_used = any(connection.alias in used for used in _scopes.used)
        if not (_scopes.used and connection.in_atomic_block) and (
            not is_used or (connection.errors_occurred and not connection.is_usable())
        ):
            connection.close_if_unusable_or_obsolete()
