"""A host, its disk, its workers and its callers, moved one tick at a time by one seed."""

import contextlib
import math
import random
from collections import Counter

from perdure import ActorCrashed, StorageError, SystemClosed
from perdure.storage.errors import LeaseLost
from tests.simulation import leases, probe
from tests.simulation.audit import Audit
from tests.simulation.machine import Clock, Disk, HostDied
from tests.simulation.transport import PatientLink
from tests.simulation.violation import Violation, require
from tests.simulation.workers import Pool, Workers

SHORTEST_SKIP = 1e-6


class World:
    """It has no faults until `next_mishap`, `hook_fails`, `next_bug` or `crashes_due` is set.

    If it is `leased`, a mishap that would kill the host takes its lease instead, and each new host
    is a replica that takes over, beside others that have survived.
    """

    purge_timeout = 30.0
    new_audit, new_workers = Audit, Workers

    def __init__(
        self, seed, workflows, *, room=2, retention=None, has_hooks=True, leased=False, trace=None
    ):
        self.chance = random.Random(seed)
        self.leased, self.lease, self._survivors = leased, None, ()
        self.retention, self.has_hooks = retention, has_hooks
        self.next_mishap = self.hook_fails = lambda: None
        self.next_bug, self.crashes_due = None, Counter()
        self.tally, self._trace = Counter(), trace
        self.clock = Clock()
        self.disk = Disk(lambda: self._ask_mishap(), lambda batch: self._landed(batch))
        self.audit = self.new_audit(self)
        self.workers = self.new_workers(self)
        self._pools = Pool(self.workers, room), Pool(self.workers, 2)
        hook = self._hook if has_hooks else None
        self.deployment = probe.Deployment(workflows, hook, hook)
        self.transport = PatientLink(self)
        self.system = self.deployment.client(self.transport)
        self.host, self.missing = None, ()
        self._due, self.opened, self._recovered = 0.0, False, False

    @contextlib.contextmanager
    def running(self):
        errors = probe.logged_errors(self._actor_crashed, self._work_dropped)
        with errors, probe.crashing_handlers(self.crashes_due):
            self.open()
            try:
                yield self
            finally:
                self.workers.discard_all()
                self.transport.close()
                self.host.die()

    def note(self, kind, *details):
        self.tally[kind] += 1
        if self._trace is not None:
            self._trace(" ".join([f"{self.clock.elapsed:10.6f} {kind}", *map(repr, details)]))

    def open(self, *, missing=(), passive=False):
        """Open the store, without the code of the `missing` workflows."""
        self.note("open", missing, passive)
        chance, self.missing, self.disk.reserve_spent = self.chance, missing, False
        if self.leased:
            self.lease = leases.LeasedDisk(self.disk, self.note)
            self.disk.ending = self.lease.lose
        self.host = probe.Host(
            self.lease or self.disk,
            self.clock,
            *self._pools,
            lambda: chance.randbytes(12),
            flush_threshold=chance.choice([2, 256]),
            retention=self.retention,
            purge_timeout=self.purge_timeout,
            passive=passive,
            survivors=self._survivors,
        )
        code = [call for name, call in self.deployment.registrations.items() if name not in missing]
        self._due, self.opened, self._recovered = 0.0, False, False
        self.host.open([] if passive else code, self)

    def set_result(self, result):
        """The world is the reply that an opening answers."""
        self.opened = self._recovered = True

    def set_exception(self, error):
        self.note("opened while commits fail")
        self.opened = True

    def restart(self, *, orderly=False, **how):
        """The host is gone, and another opens the store. Steps that it left go on reporting."""
        if not orderly:
            if self.leased:
                self._survivors = tuple(r for r in leases.REPLICAS if self.chance.random() < 0.6)
                self.note(leases.TAKEOVER, self._survivors)
            self.audit.dispatches.host_died(self._survivors)
        self.host.die()
        self.workers.orphan_all()
        self.transport.host_died()
        self.open(**how)

    def wake(self):
        """As the dispatcher does every second, in case the wall clock has jumped."""
        self._due = 0.0

    def tick(self, eagerness=1.0, longest_skip=math.inf):
        """Move some of the jobs, turn the engine if it would wake, and let time pass."""
        chance, workers = self.chance, self.workers
        for job in list(workers.jobs.values()):
            while job.can_move and job.outcome is None and chance.random() < eagerness:
                workers.move(job)
        if self.host.has_work or self._due <= self.clock.elapsed:
            self._turn()
        if not (self.disk.failing or self.disk.reserve_spent):
            self.transport.send_again()
        if self.host.has_work or any(job.can_move for job in workers.jobs.values()):
            self.clock.elapsed += chance.random() * 0.002
            return
        due = min(self._due, workers.next_alarm())
        if (rest := min(due - self.clock.elapsed, longest_skip)) < math.inf:
            self.clock.elapsed += max(rest, SHORTEST_SKIP)

    @property
    def is_still(self):
        """Nothing at all will happen unless somebody calls."""
        return self._due == math.inf and not (self.host.has_work or self.workers.jobs)

    def _turn(self):
        host, bug, self.next_bug = self.host, self.next_bug, None
        try:
            with contextlib.nullcontext() if bug is None else probe.bug_at_call(bug):
                rest = host.turn()
            is_deposed = self.leased and self.lease.is_lost
            require(not is_deposed, "G4", "the owner went on after it had lost its lease")
            self._due = self.clock.elapsed + rest
            is_held_up = host.has_staged or host.passive or self.disk.reserve_spent
            if host.may_close:
                host.close()
                self.restart(orderly=not (self.workers.jobs or self.disk.failing))
            elif rest and self._recovered and not is_held_up:
                self.audit.check_at_rest()
        except HostDied:
            self.restart()
        except LeaseLost:
            self._step_down()
        except StorageError:
            require(host.closing, "G8", "a failed commit stopped the host")
            self.restart()
        except Exception as error:
            raise Violation("G8", f"the host stopped on {error!r}") from error

    def _step_down(self):
        """As the dispatcher does. The calls that this refuses go to the next owner."""
        if not self.lease.is_closed:
            with contextlib.suppress(LeaseLost):
                self.host.close(SystemClosed("this system is no longer the owner"))
        require(self.lease.is_closed, "G8", "an owner that lost its lease left its store open")
        self.restart()

    def _ask_mishap(self):
        if (mishap := self.next_mishap()) is not None:
            self.note(mishap.value)
        return mishap

    def _landed(self, batch):
        self.note("commit")
        self.audit.landed(batch)

    def _hook(self, *arguments):
        if self.hook_fails():
            raise ValueError("the hook failed")

    def _actor_crashed(self, actor, error):
        if actor == probe.HOUSEKEEPING and isinstance(error, StorageError):
            self.note("compaction failed with no caller left")
            return
        self.note("actor crashed", actor, error)
        if not isinstance(error, probe.InjectedBug | ActorCrashed):
            raise Violation("G8", f"{actor!r} crashed of itself: {error!r}") from error
        self.audit.dispatches.actor_crashed(actor)

    def _work_dropped(self):
        self.note("uncommitted work dropped")
        self.audit.dispatches.actor_crashed("fences")
