"""A real PostgreSQL and a real PgBouncer, for tests, benchmarks and fault runs.

Both are daemons, so that neither they nor the processes that they start for each connection are
descendants of a test. They run as an ordinary user, and ask every connection for a password.
"""

import contextlib
import itertools
import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import weakref
from pathlib import Path

import psycopg
from psycopg import sql
from psycopg.conninfo import conninfo_to_dict

from tests.support import eventually, is_alive

LOOPBACK = "127.0.0.1"
ROLE = "app"
TIME_TO_START = 60

# Waits for its starter to close a pipe, by choice or by dying. Then it ends what is left.
GUARD = """
exec 3<&0
(
    trap '' INT HUP TERM
    cat <&3
    [ -f "$1/pgbouncer.pid" ] && kill -KILL "$(cat "$1/pgbouncer.pid")"
    [ -f "$1/data/postmaster.pid" ] && kill -QUIT "$(head -1 "$1/data/postmaster.pid")" && sleep 2
    rm -rf "$1"
) &
"""


def find_program(name):
    """Debian keeps these off the PATH of an ordinary user."""
    versions = sorted(Path("/usr/lib/postgresql").glob("*/bin"), key=lambda p: float(p.parent.name))
    folders = [os.environ["PATH"], *map(str, reversed(versions)), "/usr/sbin"]
    if path := shutil.which(name, path=os.pathsep.join(folders)):
        return path
    raise RuntimeError(f"{name} is not installed; run .ci/install-postgres")


def free_port():
    with socket.create_server((LOOPBACK, 0)) as listener:
        return listener.getsockname()[1]


_by_port = weakref.WeakValueDictionary()


def server_of(url):
    return _by_port[int(conninfo_to_dict(url)["port"])]


def database_of(url):
    return conninfo_to_dict(url)["dbname"]


class OrdinaryUser:
    """Runs programs as this user or, since both servers refuse root, as `nobody`."""

    def __init__(self, folder):
        self._folder, self._prefix, self._options = folder, [], {}
        if os.geteuid() != 0:
            return
        nobody = pwd.getpwnam("nobody")
        try:
            os.chown(folder, nobody.pw_uid, nobody.pw_gid)
        except OSError:  # root of a user namespace that has no other user
            self._prefix = ["unshare", f"--map-user={nobody.pw_uid}"]
        else:
            self._options = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    def write(self, name, text):
        path = self._folder / name
        path.write_text(text)  # only the user can enter the folder
        path.chmod(0o644)
        return path

    def run(self, program, *arguments):
        with tempfile.TemporaryFile("w+") as output:  # a daemon would hold a pipe open
            done = subprocess.run(
                [*self._prefix, find_program(program), *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=self._folder,
                env={"PATH": os.environ["PATH"], "LC_ALL": "C"},
                **self._options,
            )
            if done.returncode:
                output.seek(0)
                logs = [path.read_text()[-2000:] for path in self._folder.glob("*.log")]
                raise RuntimeError("\n".join([f"{program} failed:", output.read(), *logs]))


class Postgres:
    """A running server, with the unprivileged role `ROLE`. Close it, or use it in `with`.

    `settings` go into postgresql.conf. Unless they turn `fsync` on it is off, which only a crash
    of the machine could show. Its files are in a temporary folder, under `parent` if that is
    given. PgBouncer starts when `pooled` is first called.
    """

    def __init__(self, parent=None, **settings):
        self.host, self.port = LOOPBACK, free_port()
        _by_port[self.port] = self
        self.password, self._admin_password = secrets.token_hex(12), secrets.token_hex(12)
        self.folder = Path(tempfile.mkdtemp(prefix="postgres-", dir=parent))
        self.log = self.folder / "postgres.log"
        self._data = self.folder / "data"
        self._user = OrdinaryUser(self.folder)
        self._numbers = itertools.count(1)
        self._pgbouncer = None
        self._guard = subprocess.Popen(
            ["sh", "-c", GUARD, "guard", self.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._guard.wait()
        try:
            self._initialize(settings)
            self.start()
            self.admin(sql.SQL(f"CREATE ROLE {ROLE} LOGIN PASSWORD {{}}").format(self.password))
        except BaseException:
            self.close()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    def _initialize(self, settings):
        password = self._user.write("password", self._admin_password)
        self._user.run(
            *("initdb", "--pgdata", self._data, "--username", "postgres", "--pwfile", password),
            *("--auth", "scram-sha-256", "--encoding", "UTF8", "--no-locale", "--no-sync"),
        )
        settings = {
            "listen_addresses": self.host,
            "port": self.port,
            "unix_socket_directories": "",
            "dynamic_shared_memory_type": "mmap",  # in the folder, so a kill leaves nothing else
            "max_connections": 200,
            "fsync": "off",
        } | settings
        with open(self._data / "postgresql.conf", "a") as file:
            file.writelines(f"{name} = '{value}'\n" for name, value in settings.items())
        (self._data / "pg_hba.conf").write_text("host all all samenet scram-sha-256\n")

    @property
    def pid(self):
        """Of the postmaster, whose children are the rest of the server. None if it is stopped."""
        with contextlib.suppress(FileNotFoundError):
            return int((self._data / "postmaster.pid").read_text().split()[0])

    def start(self):
        """Start the server, on the same port as before, and wait until it takes connections."""
        self._pg_ctl("start", "--log", self.log)

    def stop(self, mode="fast"):
        """With `mode="immediate"` it writes nothing more, and must recover when it next starts."""
        self._pg_ctl("stop", "--mode", mode)

    def restart(self, mode="fast"):
        self.stop(mode)
        self.start()

    def _pg_ctl(self, *arguments):
        self._user.run("pg_ctl", "--pgdata", self._data, "--timeout", TIME_TO_START, *arguments)

    def url(self, database, *, port=None):
        return f"postgresql://{ROLE}:{self.password}@{self.host}:{port or self.port}/{database}"

    def admin_url(self, database="postgres"):
        return f"postgresql://postgres:{self._admin_password}@{self.host}:{self.port}/{database}"

    def admin(self, statement, parameters=None, *, database="postgres"):
        """Run one statement as the superuser, and give its rows, if it has any."""
        with psycopg.connect(self.admin_url(database), autocommit=True) as connection:
            cursor = connection.execute(statement, parameters)
            return cursor.fetchall() if cursor.description else None

    def create_database(self, *, schema=None):
        """Give the URL of a new database that `ROLE` owns, or in which it owns only `schema`."""
        name = f"db{next(self._numbers)}"
        self.admin(f"CREATE DATABASE {name} OWNER {'postgres' if schema else ROLE}")
        if schema:
            create = sql.SQL(f"CREATE SCHEMA {{}} AUTHORIZATION {ROLE}")
            self.admin(create.format(sql.Identifier(schema)), database=name)
        return self.url(name)

    def drop_database(self, url):
        self.admin(f"DROP DATABASE IF EXISTS {database_of(url)} WITH (FORCE)")

    @property
    def pgbouncer(self):
        if self._pgbouncer is None:
            self._pgbouncer = PgBouncer(self, self._user)
        return self._pgbouncer

    def pooled(self, url):
        """The same database's URL by way of PgBouncer."""
        return self.url(database_of(url), port=self.pgbouncer.port)

    def close(self):
        with self._guard.stdin:
            if self._pgbouncer is not None:
                self._pgbouncer.stop()
            if self.pid is not None:
                self.stop("immediate")
            shutil.rmtree(self.folder, ignore_errors=True)


class PgBouncer:
    """A running PgBouncer in transaction mode, before every database of one server."""

    def __init__(self, server, user):
        self.port, self._server, self._user = free_port(), server, user
        self.log = server.folder / "pgbouncer.log"
        self._pid_file = server.folder / "pgbouncer.pid"
        users = user.write("users.txt", f'"{ROLE}" "{server.password}"\n')
        settings = {
            "listen_addr": server.host,
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "scram-sha-256",
            "auth_file": users,
            "pool_mode": "transaction",
            "server_round_robin": 1,  # so that state left on a session is soon missed
            "server_login_retry": 1,  # the default stays away from a restarted server for 15 s
            "logfile": self.log,
            "pidfile": self._pid_file,
        }
        lines = ["[databases]", f"* = host={server.host} port={server.port}", "[pgbouncer]"]
        lines += [f"{name} = {value}" for name, value in settings.items()]
        self._settings = user.write("pgbouncer.ini", "\n".join(lines) + "\n")
        self.start()

    def start(self):
        self._user.run("pgbouncer", "--daemon", "--quiet", self._settings)
        eventually(self._is_up, TIME_TO_START)

    def _is_up(self):
        with socket.socket() as probe:
            listens = probe.connect_ex((self._server.host, self.port)) == 0
        return listens and self._pid_file.exists() and self._pid_file.read_text()

    def stop(self):
        """Kill it, which drops all its connections."""
        if self._pid_file.exists():
            pid = int(self._pid_file.read_text())
            self._pid_file.unlink()
            os.kill(pid, signal.SIGKILL)
            eventually(lambda: not is_alive(pid))

    def restart(self):
        self.stop()
        self.start()
