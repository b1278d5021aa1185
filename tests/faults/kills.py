"""SIGKILLs a host under load, and its workers, at random moments."""

import contextlib
import random
import shutil
import sys
import time
from collections import Counter

import psutil

import perdure
from tests.faults import bank
from tests.support import Hosts, eventually, is_alive

MOST_BYTES_BETWEEN_KILLS = 8_000  # of the trail, to which a transfer adds about 250


class Siege:
    def __init__(self, folder, seed):
        self._folder, self._chance = folder, random.Random(seed)
        self._hosts, self._host = Hosts(folder), None
        self._trail = bank.Trail(folder / "trail")
        self._tally = Counter()

    def run(self, kills):
        """Kill that often, finish what is left, audit it all, and tell what got done."""
        victims = [self._kill_host, self._kill_worker] * kills
        try:
            for kill in self._chance.sample(victims[: kills - 1], kills - 1):
                self._let_it_work()
                kill()
            self._let_it_work()
            self._kill_host()
        finally:
            self._hosts.end_all()
        workflow = bank.transfers(self._trail)
        with perdure.ActorSystem(self._folder / "state", [workflow], workers=3) as system:
            bank.finish_all(system, self._trail)
            self._tally["transfers"] = bank.audit(system, self._trail)
            self._tally["executions cut short"] = sum(
                event.kind == "step_lost" for run in system.runs() for event in run.history()
            )
        self._tally["step executions"] = bank.executions(self._trail).total()
        return self._tally

    def _let_it_work(self):
        if self._host is None:
            name = f"h{self._tally['host kills']}"
            self._host = self._hosts.launch(
                sys.executable, "-m", "tests.faults.host", self._folder, name
            )
            self._await_trail(1)
            if self._chance.random() < 0.2:  # strike while it opens and recovers
                time.sleep(self._chance.uniform(0, 0.1))
                return
        self._await_trail(self._chance.randrange(MOST_BYTES_BETWEEN_KILLS))

    def _await_trail(self, more):
        goal = self._trail.size() + more
        eventually(lambda: self._trail.size() >= goal or self._host.poll() is not None)
        assert self._host.poll() is None, "the host ended by itself"

    def _workers(self):
        return [each for each in psutil.Process(self._host.pid).children() if is_alive(each.pid)]

    def _kill_worker(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self._chance.choice(eventually(self._workers)).kill()
        self._tally["worker kills"] += 1

    def _kill_host(self):
        workers = self._workers()
        self._host.kill()
        self._host.wait()
        self._host = None
        self._tally["host kills"] += 1
        eventually(lambda: not any(is_alive(worker.pid) for worker in workers))
        self._audit_a_copy()

    def _audit_a_copy(self):
        """The store itself stays as the kill left it, for the next host to recover."""
        state, copy = self._folder / "state", self._folder / "copy"
        if (state / "data.mdb").exists():
            shutil.copytree(state, copy, ignore=lambda _, names: _all_but_files(state, names))
            with perdure.connect(copy) as client:
                self._tally["transfers before the last kill"] = bank.audit(client, self._trail)
            shutil.rmtree(copy)


def _all_but_files(folder, names):
    return [name for name in names if not (folder / name).is_file()]
