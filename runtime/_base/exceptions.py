"""Storing an exception itself, beside its text, where a copy can stand for it."""

import contextlib
from typing import Any

from perdure._base.errors import RunCancelled, RunFailed
from perdure._base.values import decode, encode
from perdure.storage.schema.events import RunStatus, Verdict


def encode_exception(error: BaseException) -> bytes | None:
    """The error, if it survives a round trip with its class and its message."""
    if not isinstance(error, Exception):
        return None
    with contextlib.suppress(Exception):
        copy = decode(encoded := encode("the error", error))
        if type(copy) is type(error) and str(copy) == str(error):
            return encoded
    return None


def encode_likeness(error: Exception) -> bytes:
    """The error or, failing that, one of its class or the nearest base, with its message."""
    if (encoded := encode_exception(error)) is not None:
        return encoded
    for kind in type(error).__mro__:
        if issubclass(kind, Exception):
            with contextlib.suppress(Exception):
                decode(encoded := encode("the error", _Likeness(kind, str(error))))
                return encoded
    return encode("the error", Exception())


def rebuilt(encoded: bytes | None) -> Exception | None:
    """A stored exception, unless there is none or it can no longer be loaded."""
    with contextlib.suppress(Exception):
        if encoded is not None and isinstance(error := decode(encoded), Exception):
            return error
    return None


class _Likeness:
    """Loads as an exception that was made without its `__init__`, whose arguments are unknown."""

    def __init__(self, kind: type[Exception], message: str) -> None:
        self._kind, self._message = kind, message

    def __reduce__(self) -> tuple[Any, ...]:
        builtin = next(base for base in self._kind.__mro__ if base.__module__ == "builtins")
        return builtin.__new__, (self._kind,), {"args": (self._message,)}


def raise_unless_completed(run_id: str, verdict: Verdict) -> None:
    """Raise what a caller gets for a run that was cancelled or has failed."""
    if verdict.status is RunStatus.CANCELLED:
        raise RunCancelled(run_id, verdict.reason or "")
    if verdict.error is not None:
        failure = RunFailed(run_id, verdict.step, verdict.error)
        if verdict.error.traceback:
            failure.add_note(verdict.error.traceback.rstrip())
        failure.__cause__ = rebuilt(verdict.exception)
        raise failure
