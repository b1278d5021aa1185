"""A connection on which every statement is its own transaction, and has a deadline.

It drives libpq directly. A cursor has no deadline on the client's side, so a server that has
vanished would hold its caller past the lease. Statements are never prepared and nothing is `SET`,
so it works behind a pooler in transaction mode.
"""

import select
import struct
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from perdure.storage.backends.postgres.address import PostgresStore
from perdure.storage.descriptors import occupy_standard_streams
from perdure.storage.errors import StorageError

try:
    import psycopg
except ImportError as error:
    raise ModuleNotFoundError(
        "a PostgreSQL store needs psycopg; install Perdure with its extra 'postgres'",
        name="psycopg",
    ) from error

from psycopg import conninfo, pq
from psycopg.adapt import Transformer

Parameter: TypeAlias = bytes | str | bool | int | float | Sequence[bytes] | Sequence[int] | None
Rows: TypeAlias = list[tuple[Any, ...]]
TimeLeft: TypeAlias = Callable[[], float]  # asked again and again, since a lease may be renewed

LOOK_AT_TIME_EVERY = 0.1
DEFAULTS = {
    "target_session_attrs": "read-write",
    "fallback_application_name": "perdure",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
}
# Lost connections, serialisation failures and deadlocks, too many connections, a server that is
# stopping or starting, and one that has become a standby.
PASSING_STATES = ("08", "40", "53300", "57P", "25006")
BYTEA, INT8 = 17, 20

_int4, _int8, _float8 = struct.Struct("!i").pack, struct.Struct("!q").pack, struct.Struct("!d").pack


class DatabaseError(StorageError):
    """A statement has failed. With no `sqlstate` there was no answer, so it may have committed."""

    sqlstate = ""

    @property
    def may_pass(self) -> bool:
        """Whether the same statement may well succeed on a new connection."""
        return not self.sqlstate or self.sqlstate.startswith(PASSING_STATES)


def within(seconds: float) -> TimeLeft:
    deadline = time.monotonic() + seconds
    return lambda: deadline - time.monotonic()


class Connection:
    """It connects when it is first used, and again after it has failed. One thread uses it."""

    def __init__(self, store: PostgresStore) -> None:
        self._store = store
        self._options = _options(store)
        self._prefix = f"SELECT * FROM {store._quoted_schema}."
        self._loader = Transformer()
        self.link: pq.abc.PGconn | None = None

    def call(self, function: str, *arguments: Parameter, time_left: TimeLeft) -> Rows:
        """Call one of the functions in `schema.sql`."""
        places = ", ".join([f"${n}" for n in range(1, len(arguments) + 1)])
        return self.execute(f"{self._prefix}{function}({places})", arguments, time_left)

    def execute(self, sql: str, arguments: Sequence[Parameter] | None, time_left: TimeLeft) -> Rows:
        """With None for `arguments`, `sql` may be several statements, and gives no rows."""
        try:
            link = self.link or self._connect(time_left)
            if arguments is None:
                link.send_query(sql.encode())
            else:
                encoded = [_encode(argument) for argument in arguments]
                formats = [0 if each is _EMPTY_ARRAY else 1 for each in encoded]
                link.send_query_params(sql.encode(), encoded, None, formats, 1)
            result = _last_result(link, time_left)
        except (psycopg.Error, OSError) as error:
            self.close()
            raise DatabaseError(f"cannot reach {self._store}: {_one_line(error)}") from None
        except BaseException:
            self.close()
            raise
        if result.status == pq.ExecStatus.FATAL_ERROR:
            raise self._error_of(result)
        if arguments is None or not result.ntuples:
            return []
        self._loader.set_pgresult(result)
        return self._loader.load_rows(0, result.ntuples, tuple)

    def was_notified(self) -> bool:
        """Take in the notifications that have come. A broken connection counts as one."""
        if (link := self.link) is None:
            return False
        try:
            link.consume_input()
        except psycopg.Error:
            self.close()
            return True
        return bool(list(iter(link.notifies, None)))

    def close(self) -> None:
        if (link := self.link) is not None:
            self.link = None
            link.finish()

    def _connect(self, time_left: TimeLeft) -> pq.abc.PGconn:
        """Try the URL's addresses in turn. Each gets its share of the time."""
        occupy_standard_streams()
        attempts = conninfo.conninfo_attempts(self._options)
        while True:
            link = pq.PGconn.connect_start(conninfo.make_conninfo("", **attempts[0]).encode())
            try:
                _finish_connecting(link, within(time_left() / len(attempts)))
            except (psycopg.Error, OSError):
                link.finish()
                if not (attempts := attempts[1:]):
                    raise
            else:
                link.nonblocking, link.notice_handler = 1, lambda notice: None
                self.link = link
                return link

    def _error_of(self, result: pq.abc.PGresult) -> DatabaseError:
        message = result.error_field(pq.DiagnosticField.MESSAGE_PRIMARY) or result.error_message
        error = DatabaseError(
            f"{self._store} failed: {_one_line(message.decode(errors='replace'))}"
        )
        error.sqlstate = (result.error_field(pq.DiagnosticField.SQLSTATE) or b"").decode()
        if error.may_pass:
            self.close()
        return error


def _options(store: PostgresStore) -> dict[str, Any]:
    """libpq's complaints about a URL quote parts of it, so they are not passed on."""
    problem = f"cannot read the URL {store._shown_url}; check its parameters, and write any of "
    problem += "@ / : ? # % in a password as %40 %2F %3A %3F %23 %25"
    try:
        given = conninfo.conninfo_to_dict(store._url)
    except (psycopg.Error, UnicodeError):
        given = None
    # A password that was not escaped spills into these, which libpq's errors would show.
    if given is None or any("@" in str(given.get(part)) for part in ("host", "port", "dbname")):
        raise ValueError(problem)
    return DEFAULTS | given | {"client_encoding": "utf8"}


def _finish_connecting(link: pq.abc.PGconn, time_left: TimeLeft) -> None:
    status: int = pq.PollingStatus.WRITING
    while status != pq.PollingStatus.OK:
        if status == pq.PollingStatus.FAILED or link.status == pq.ConnStatus.BAD:
            raise ConnectionError(link.error_message.decode(errors="replace"))
        _wait(
            link, select.POLLIN if status == pq.PollingStatus.READING else select.POLLOUT, time_left
        )
        status = link.connect_poll()


def _last_result(link: pq.abc.PGconn, time_left: TimeLeft) -> pq.abc.PGresult:
    """Rows come before the commit's outcome, so a statement has succeeded only at the very end."""
    while link.flush():
        _wait(link, select.POLLIN | select.POLLOUT, time_left)
        link.consume_input()
    last = None
    while True:
        while link.is_busy():
            _wait(link, select.POLLIN, time_left)
            link.consume_input()
        if (result := link.get_result()) is None:
            assert last is not None
            return last
        last = result


def _wait(link: pq.abc.PGconn, events: int, time_left: TimeLeft) -> None:
    poller = select.poll()
    poller.register(link.socket, events)
    while not poller.poll(1000 * min(max(left := time_left(), 0.0), LOOK_AT_TIME_EVERY)):
        if left <= 0:
            raise TimeoutError("the server has not answered in time")


_EMPTY_ARRAY = b"{}"  # in text form, which does not say of what


def _encode(argument: Parameter) -> bytes | None:
    """The binary form of bytea, text, boolean, bigint, float8, bytea[] or bigint[]."""
    if argument is None or isinstance(argument, bytes):
        return argument
    if isinstance(argument, str):
        return argument.encode()
    if isinstance(argument, bool):
        return bytes([argument])
    if isinstance(argument, int):
        return _int8(argument)
    if isinstance(argument, float):
        return _float8(argument)
    if not argument:
        return _EMPTY_ARRAY
    kind = INT8 if isinstance(argument[0], int) else BYTEA
    parts = [struct.pack("!5i", 1, 0, kind, len(argument), 1)]
    for item in argument:
        encoded = _int8(item) if isinstance(item, int) else item
        parts += _int4(len(encoded)), encoded
    return b"".join(parts)


def _one_line(error: object) -> str:
    return " ".join(str(error).split())
