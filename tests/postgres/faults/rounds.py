"""One round: three replicas under load on a new database, each fault once, and the audit."""

import itertools
import os
import random
import time
from collections import Counter

import psycopg

import perdure
from tests.faults.bank import Trail
from tests.postgres.faults import bank
from tests.postgres.faults.machines import GATEWAY, Machine
from tests.postgres.proxy import Proxy
from tests.postgres.servers import database_of

REPLICAS = 3
DEADLINE = 90
COMMIT = b".commit_batch("
NEVER_SYNC = """
    CREATE OR REPLACE FUNCTION perdure.sync_this_commit() RETURNS void LANGUAGE sql AS ''
"""
FAULTS = [
    "kill_owner", "kill_two_owners", "close_owner", "freeze_owner", "cut_off_owner",
    "kill_follower", "freeze_follower", "cut_off_follower",
    "drop_answer", "withhold_answer", "delay_commit",
    "restart_database", "crash_database",
]  # fmt: skip
SLOW_FAULT = "outlast_calls"


class Round:
    """Each fault is checked to have had its effect, and the next waits until all replicas work."""

    def __init__(self, server, folder, seed, *, pooled, lease, unsynced=False):
        self._server, self._folder, self._lease = server, folder, lease
        self._chance, self._is_unsynced = random.Random(seed), unsynced
        self._url = server.create_database()
        self._port = server.pgbouncer.port if pooled else server.port
        self._trail = Trail(folder / "trail")
        self._numbers = itertools.count()
        self._machines = []
        self.tally, self.takeovers = Counter(), []
        os.environ[bank.TRAIL_VARIABLE] = str(self._trail.path)

    def run(self, faults):
        self._query("CREATE TABLE orders (id text PRIMARY KEY)")
        with Proxy((self._server.host, self._port), GATEWAY) as self._proxy:
            try:
                for _ in range(REPLICAS):  # they race to create the schema
                    self._add_machine()
                self._await_steady()
                if self._is_unsynced:
                    self._query(NEVER_SYNC)
                for fault in self._chance.sample(faults, len(faults)):
                    self._trail.note("fault", fault, time.strftime("%T"))
                    getattr(self, fault)()
                    self.tally["faults"] += 1
                    self._await_steady()
            finally:
                for machine in self._machines:
                    machine.kill()
        self._audit()
        self._server.drop_database(self._url)

    def _audit(self):
        """The replicas are dead, so this system finishes their transfers first."""
        self._trail.note("auditing")
        store = perdure.PostgresStore(self._url, lease=self._lease)
        with perdure.ActorSystem(store, bank.WORKFLOWS, workers=2) as system:
            ordered = {id for (id,) in self._query("TABLE orders")}
            self.tally += bank.audit(system, self._trail, ordered, DEADLINE)

    def _query(self, statement):
        with psycopg.connect(self._url, autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.description and cursor.fetchall()

    def _add_machine(self):
        url = self._server.url(database_of(self._url), port=self._proxy.port)
        url = url.replace(f"@{self._server.host}:", f"@{GATEWAY}:")
        self._machines.append(Machine(next(self._numbers), url, self._lease, self._folder))

    def _await(self, what, condition):
        deadline = time.monotonic() + DEADLINE
        while not (value := condition()):
            for machine in self._machines:
                machine.check_alive()
            assert time.monotonic() < deadline, f"waited {DEADLINE} s for {what}"
            time.sleep(0.02)
        return value

    def _await_work(self, machines):
        """Until each of these, from now on, has run a step and seen a transfer of its own done."""
        wanted = {(verb, machine.name) for machine in machines for verb in ("ran", "completed")}
        with open(self._trail.path) as lines:
            lines.seek(0, os.SEEK_END)

            def have_worked():
                for verb, *words in map(str.split, lines):
                    wanted.difference_update((verb, word) for word in words)
                return not wanted

            try:
                self._await("work", have_worked)
            except AssertionError as error:
                error.add_note(f"not seen: {sorted(wanted)}")
                raise

    def _await_steady(self):
        self._await_work(self._machines)
        self._trail.note("steady")
        time.sleep(self._chance.uniform(0, 0.3))  # so that a fault comes at any point of the load

    def _holder(self, connection):
        query = "SELECT holder FROM perdure.store WHERE expires_at > clock_timestamp()"
        row = connection.execute(query).fetchone()
        name = row and row[0] and row[0].partition(":")[0]
        return next((machine for machine in self._machines if machine.name == name), None)

    def _await_owner(self, *, but=None):
        with psycopg.connect(self._url, autocommit=True) as connection:
            return self._await(
                "an owner", lambda: (owner := self._holder(connection)) is not but and owner
            )

    def _any_follower(self):
        owner = self._await_owner()
        return self._chance.choice([each for each in self._machines if each is not owner])

    def _go_on_without(self, machine):
        """Until its lease is over, another is the owner, and the others have got work done."""
        over = time.monotonic() + self._lease
        self._await_owner(but=machine)
        time.sleep(max(over - time.monotonic(), 0))
        self._await_work([other for other in self._machines if other is not machine])

    def _kill(self, machine):
        self._machines.remove(machine)
        began = time.monotonic()
        machine.kill()
        self._await_owner()
        return time.monotonic() - began

    def _freeze(self, machine):
        self._trail.note("frozen", machine.name)
        machine.freeze(workers=self._chance.random() < 0.5)
        self._go_on_without(machine)
        machine.thaw()

    def _cut_off(self, machine):
        machine.cut_off()
        self._go_on_without(machine)
        machine.plug_in()

    def _lose(self, **how):
        loss = self._proxy.lose(COMMIT, **how)
        self._await("a commit", loss.done.is_set)
        self.tally["answers lost"] += bool(loss.answer)

    # The faults.

    def kill_owner(self):
        self.takeovers.append(self._kill(self._await_owner()))
        self._add_machine()

    def kill_two_owners(self):
        """The second dies as it takes over, or soon after."""
        self._kill(self._await_owner())
        time.sleep(self._chance.choice([0, 0.05, 0.3]))
        self._kill(self._await_owner())
        self._add_machine()
        self._add_machine()

    def close_owner(self):
        owner = self._await_owner()
        owner.close(DEADLINE)
        self._machines.remove(owner)
        self._add_machine()

    def freeze_owner(self):
        self._freeze(self._await_owner())

    def cut_off_owner(self):
        self._cut_off(self._await_owner())

    def kill_follower(self):
        self._kill(self._any_follower())
        self._add_machine()

    def freeze_follower(self):
        self._freeze(self._any_follower())

    def cut_off_follower(self):
        self._cut_off(self._any_follower())

    def drop_answer(self):
        """A commit lands, and its connection is closed before the answer."""
        self._lose()

    def withhold_answer(self):
        """A commit lands, and its connection stays open and silent for longer than the lease."""
        self._lose(silence=1.5 * self._lease)

    def delay_commit(self):
        """A commit's connection is closed, and it reaches the database after its repetition."""
        self._lose(late=self._chance.choice([0.01, 0.5]))

    def restart_database(self):
        self._restart("fast")

    def crash_database(self):
        self._restart("immediate")

    def outlast_calls(self):
        """The database is away until calls give up, so that their callers must repeat them."""
        before = len(self._trail.subjects("repeating"))
        self._server.stop("immediate")
        self._await("an error", lambda: len(self._trail.subjects("repeating")) > before)
        self._server.start()

    def _restart(self, mode):
        self._server.stop(mode)
        time.sleep(self._chance.choice([0, 1.5 * self._lease]))
        self._server.start()
