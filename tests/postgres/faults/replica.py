"""A replica that makes transfers until it is ended: `python -m tests.postgres.faults.replica`.

It reads the store's URL and the lease from its input. Any error that the public API does not
promise under a fault ends it, and so fails the run.
"""

import contextlib
import itertools
import logging
import os
import random
import signal
import socket
import sys
import threading
import time
import traceback

import psycopg

import perdure
from tests.faults.bank import Trail, memo
from tests.postgres.faults import bank

TELLERS = 3
COMPACTIONS_PER_TRANSFER = 0.005
PAUSE_AFTER_ERROR = 0.1
# So that a teller's own connection gives up when the replica is cut off.
IMPATIENT = {"connect_timeout": 5, "tcp_user_timeout": 3000, "keepalives_idle": 3}

closing = threading.Event()


class Teller:
    """Makes one transfer after another, and notes each acknowledgement."""

    def __init__(self, system, url, name):
        self._system, self._url, self._name = system, url, name
        self._trail = Trail(os.environ[bank.TRAIL_VARIABLE])

    def work(self):
        for number in itertools.count():
            run_id, workflow = f"{self._name}-{number}", random.choice(bank.WORKFLOWS)
            start = self._start_within if random.random() < 0.25 else self._start
            if (run := start(workflow, run_id)) is None:
                continue
            if workflow is bank.graph:
                self._trail.note("settled", run_id, "debit", self._insist(run.result, "debit"))
            for step, receipt in self._insist(bank.receipts, run, None).items():
                self._trail.note("settled", run_id, step, receipt)
            self._trail.note("completed", run_id, socket.gethostname())
            if random.random() < COMPACTIONS_PER_TRANSFER:
                with contextlib.suppress(perdure.StorageError):
                    self._system.compact()
                    self._trail.note("compacted", self._name)

    def _insist(self, call, *arguments, **options):
        while True:
            try:
                return call(*arguments, **options)
            except perdure.StorageError:
                self._trail.note("repeating", self._name)
                time.sleep(PAUSE_AFTER_ERROR)

    def _start(self, workflow, run_id):
        run = self._insist(self._system.start, workflow, memo(run_id), id=run_id)
        self._trail.note("started", run_id)
        self._insist(self._approve, run, [])
        self._trail.note("approved", run_id)
        return run

    def _approve(self, run, failures, **options):
        """It has no id, so one that the store applied twice would be left unread, or refused."""
        self._trail.note("approving", run.id)
        try:
            run.send("approval", **options)
        except perdure.StorageError as error:
            failures.append(error)
            raise
        except perdure.RunEnded:
            if not failures:  # else an earlier try has arrived after all
                raise

    def _start_within(self, workflow, run_id):
        """Gives None if the transaction is rolled back, or not known to have committed."""
        self._trail.note("ordering", run_id)
        try:
            with psycopg.connect(self._url, **IMPATIENT) as connection:
                connection.execute("SET LOCAL synchronous_commit = on")
                connection.execute("INSERT INTO orders VALUES (%s)", [run_id])
                run = self._system.start(workflow, memo(run_id), id=run_id, within=connection)
                self._approve(run, [], within=connection)
                if random.random() < 0.25:
                    return connection.rollback()
        except (psycopg.OperationalError, perdure.StorageError):
            return None
        except (psycopg.errors.ProtocolViolation, psycopg.InternalError):
            return None  # PgBouncer's server has gone, before the commit or during it
        self._trail.note("started", run_id)
        self._trail.note("approved", run_id)
        return run


def end_on_error(failure):
    if closing.is_set() and failure.exc_type is perdure.SystemClosed:
        return
    traceback.print_exception(failure.exc_value)
    os._exit(1)


def main():
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    threading.excepthook = end_on_error
    signal.signal(signal.SIGTERM, lambda *_: closing.set())
    url, lease = sys.stdin.readline().split()
    store = perdure.PostgresStore(url, lease=float(lease))
    with perdure.ActorSystem(store, bank.WORKFLOWS, workers=2) as system:
        for number in range(TELLERS):
            teller = Teller(system, url, f"{socket.gethostname()}-{number}")
            threading.Thread(target=teller.work, daemon=True).start()
        closing.wait()


if __name__ == "__main__":
    main()
