"""Where a store is in PostgreSQL, and how that is shown without its password."""

import math
import re
from datetime import timedelta
from typing import Self

from perdure.storage.exports import public

# SQLAlchemy's URLs name a driver too, and people paste those.
_SCHEME = re.compile(r"\s*postgres(?:ql)?(?:\+\w+)?://", re.IGNORECASE)
_SECRET_PARAMETER = re.compile(r"([?&]\w*(?:password|secret|key)=)[^&]*", re.IGNORECASE)
_PASSWORD = re.compile(r"(postgres[\w+]*:/+[^:]*:).*@", re.IGNORECASE | re.DOTALL)
LONGEST_SCHEMA = 63  # bytes; the server would cut a longer name without a word
SHORTEST_LEASE = 0.5


def is_url(location: object) -> bool:
    return isinstance(location, str) and _SCHEME.match(location) is not None


def hide_passwords(text: str) -> str:
    """Whatever could be a URL's password is left out, even one that should have been escaped."""
    return _PASSWORD.sub(r"\1***@", _SECRET_PARAMETER.sub(r"\1***", text))


@public
class PostgresStore:
    """A store in the schema `schema` of the PostgreSQL database at `url`. It opens nothing.

    It is accepted wherever a directory is, and a bare URL stands for one with the defaults.
    `lease` is how long a system may be out of touch with the database before the others go on
    without it, in seconds or as a `timedelta`. It needs the extra `postgres`.
    """

    def __init__(self, url: str, schema: str = "perdure", lease: float | timedelta = 5) -> None:
        if not isinstance(url, str) or not isinstance(schema, str):
            raise TypeError("url and schema must be strings")
        if not is_url(url) or "\0" in url:
            raise ValueError("url must look like postgresql://user@host/database")
        if not 0 < len(schema.encode()) <= LONGEST_SCHEMA or "\0" in schema:
            raise ValueError(f"schema must be a name of 1 to {LONGEST_SCHEMA} bytes, with no NUL")
        seconds = lease.total_seconds() if isinstance(lease, timedelta) else lease
        if isinstance(seconds, bool) or not isinstance(seconds, int | float):
            raise TypeError(f"lease must be seconds or a timedelta, not a {type(lease).__name__}")
        if not SHORTEST_LEASE <= seconds < math.inf:
            raise ValueError(f"lease must be finite, and at least {SHORTEST_LEASE} s")
        self._url = _SCHEME.sub("postgresql://", url, count=1).rstrip()
        self._schema, self._lease = schema, float(seconds)

    def __repr__(self) -> str:
        return f"PostgresStore({self._shown_url!r}, schema={self._schema!r}, lease={self._lease:g})"

    def __str__(self) -> str:
        return f"schema {self._schema!r} of {self._shown_url}"

    @property
    def _shown_url(self) -> str:
        return hide_passwords(self._url)

    @property
    def _quoted_schema(self) -> str:
        return '"' + self._schema.replace('"', '""') + '"'

    def _as_destination(self) -> str:
        """The form in which the engine is told to copy a store here. No path has a NUL."""
        return f"{self._url}\0{self._schema}"

    @classmethod
    def _from_destination(cls, destination: str) -> Self | None:
        url, is_database, schema = destination.partition("\0")
        return cls(url, schema) if is_database else None
