"""One seed: random workflows, then a storm of calls and faults, then calm until all has finished.

Each seed draws its own mix, and leaves some kinds of call and fault out altogether. Rare
combinations come up far more often that way than with one mix for all.
"""

import contextlib
import random

from perdure.actors.protocol import tasks
from tests.simulation import leases, probe
from tests.simulation.callers import Callers
from tests.simulation.calm import finish
from tests.simulation.machine import Mishap
from tests.simulation.scripts import INPUT_NAMES, random_workflows
from tests.simulation.workers import CODE_MISSING
from tests.simulation.world import World

ACCOUNTS = "acme", "zenith"
MOST_RUNS = 6
BY_OUTCOME = {"completed": 0.001, "failed": 15}, {"cancelled": 3}

CALLS = {
    "start": 4, "send": 4, "pause": 1, "resume": 1, "cancel": 1, "retry": 1, "delete": 1,
    "result": 1, "look": 1, "follow": 0.5, "read_keys": 0.5, "purge": 0.8, "take_gate": 0.5,
    "release_gate": 1, "schedule": 0.4, "unschedule": 0.2, "compact": 0.3, "use_fences": 0.2,
    "start_many": 0.3, "restore": 0.5, "wait": 0.5, "step_result": 0.5, "list_runs": 0.3,
    "find": 1, "start_busy": 2,
    "retry_now": 0.4, "complete_step": 0.5,
    "pause_schedule": 0.3, "resume_schedule": 0.3, "trigger_schedule": 0.3,
}  # fmt: skip
FAULTS = {
    "kill_host": 1, "close_host": 0.5, "crash_actor": 1, "bug": 6, "mishap": 4, "lose_worker": 2,
    "freeze_worker": 2, "lose_code": 0.4, "jump_clock": 1, "stall": 1, "echo": 1, "register": 0.5,
    "crash_loop": 0.7, "fill_disk": 1,
}  # fmt: skip
LEASE_FAULTS = {"lose_lease": 2}


def simulate(seed, trace=None):
    """Raises `Violation`, or gives the tally of what happened."""
    chance = random.Random(f"workflows {seed}")
    workflows = random_workflows(chance)
    world = World(
        seed,
        workflows,
        room=chance.choice([1, 2, 4]),
        retention=chance.choice([None, None, None, 0.001, 15, *BY_OUTCOME]),
        has_hooks=chance.random() < 0.7,
        leased=leases.is_leased(seed),
        trace=trace,
    )
    sizes = probe.small_sizes() if chance.random() < 0.7 else contextlib.nullcontext()
    with sizes, probe.backlog_sizes(random.Random(f"backlog {seed}")), world.running():
        callers = Callers(world)
        Storm(world, callers, [workflow.name for workflow in workflows]).blow()
        finish(world, callers)
    return world.tally


class Storm:
    calls, faults, ticks = CALLS, FAULTS, (20, 80)

    def __init__(self, world, callers, workflows):
        self._world, self._callers, self._chance = world, callers, world.chance
        self._workflows = workflows
        self._mishaps = []

    def blow(self):
        world, chance = self._world, self._chance
        calls = self._mix(self.calls) | {"start": self.calls["start"]}
        faults = self._mix(self.faults | (LEASE_FAULTS if world.leased else {}))
        call_rate, fault_rate = chance.choice([0.1, 0.2, 0.4]), chance.choice([0.1, 0.25, 0.5])
        eagerness = chance.choice([0.4, 0.7, 0.95])
        world.tick()  # a start by name needs its workflow's graph on disk
        world.next_mishap = lambda: self._mishaps.pop() if self._mishaps else None
        world.hook_fails = lambda: chance.random() < 0.15
        world.transport.loss_rate = chance.choice([0, 0.15])
        world.transport.begin(self.start())
        for _ in range(chance.randint(*self.ticks)):
            while chance.random() < call_rate:
                if (caller := self._draw(calls)()) is not None:
                    world.transport.begin(caller)
            if faults and chance.random() < fault_rate:
                self._draw(faults)()
            for stray in [job for job in world.workers.strays if chance.random() < 0.3]:
                world.workers.move_stray(stray)
            world.tick(eagerness, longest_skip=chance.choice([0.01, 1, 1, 5, 40]))

    def _mix(self, weights):
        return {name: weight for name, weight in weights.items() if self._chance.random() < 0.65}

    def _draw(self, weights):
        [name] = self._chance.choices(list(weights), weights.values())
        self._world.note(name)
        return getattr(self, name)

    def _any(self, choices):
        choices = list(choices)
        return self._chance.choice(choices) if choices else None

    def _on_a_run(self, call, *arguments, closed=False):
        """Mostly one that the call suits, but sometimes any that there has been."""
        audit = self._world.audit
        suited = [t for t in audit.by_id.values() if (t.closed_at is not None) == closed]
        trail = self._any(suited if self._chance.random() < 0.8 else audit.trails.values())
        return trail and call(trail, *arguments)

    def _new_id(self):
        """Ids come round again, so that some are taken and some were freed."""
        return f"r{self._chance.randrange(12)}"

    def _is_crowded(self):
        return len(self._world.audit.trails) >= MOST_RUNS

    # Calls. Each gives a caller to begin, or None.

    def start(self):
        if self._is_crowded():
            return None
        return self._callers.start(
            self._any(self._workflows),
            self._new_id(),
            self._any([None, *ACCOUNTS]),
            priority=self._any([0, 0, 1]),
            serial_key=self._any([None, None, "line"]),
            delay=self._any([None] * 5 + [2]),
        )

    def start_busy(self):
        """Mostly in the line of a run that has no outcome yet."""
        if self._is_crowded():
            return None
        lines = [t.record for t in self._world.audit.unclosed() if t.record.serial_key == "line"]
        rival = self._any(lines)
        return self._callers.start(
            rival.workflow if rival else self._any(self._workflows),
            self._new_id(),
            rival.account if rival else self._any([None, *ACCOUNTS]),
            serial_key="line",
            busy=self._any(["join", "replace"]),
            delay=self._any([None, 2]),
        )

    def find(self):
        by = self._any(["tag", "kind", "parent", "retry_of", "since", "until"])
        return self._on_a_run(self._callers.find, by)

    def start_many(self):
        if self._is_crowded():
            return None
        ids = self._new_id(), self._new_id()
        return self._callers.start_many("leaf", ids, self._any([None, *ACCOUNTS]))

    def restore(self):
        if self._is_crowded():
            return None
        return self._on_a_run(self._callers.restore, self._new_id())

    def send(self):
        step = self._any([None] * 4 + ["s0"])
        return self._on_a_run(self._callers.send, self._any(INPUT_NAMES), step)

    def pause(self):
        return self._on_a_run(self._callers.pause)

    def resume(self):
        held = self._any(t for t in self._world.audit.unclosed() if t.paused or t.blocked)
        return self._callers.resume(held) if held else self._on_a_run(self._callers.resume)

    def cancel(self):
        return self._on_a_run(self._callers.cancel, self._any([False, True]))

    def retry(self):
        if self._is_crowded():
            return None
        from_step = self._any([None, None, "s0"])
        return self._on_a_run(self._callers.retry, self._new_id(), from_step, closed=True)

    def retry_now(self):
        return self._on_a_run(self._callers.retry_now)

    def complete_step(self):
        return self._on_a_run(self._callers.complete_step, "s0")

    def delete(self):
        return self._on_a_run(self._callers.delete, closed=True)

    def result(self):
        return self._on_a_run(self._callers.result)

    def wait(self):
        return self._on_a_run(self._callers.wait)

    def step_result(self):
        return self._on_a_run(self._callers.step_result, "s0")

    def list_runs(self):
        return self._callers.list_runs(self._any(ACCOUNTS))

    def look(self):
        return self._on_a_run(self._callers.look)

    def follow(self):
        return self._on_a_run(self._callers.follow)

    def read_keys(self):
        return self._callers.read_keys(self._any([None, *ACCOUNTS]))

    def purge(self):
        rarely = [False] * 4 + [True]
        options = {"expect_empty": self._any(rarely), "compact": self._any(rarely)}
        return self._callers.purge(self._any(ACCOUNTS), **options)

    def take_gate(self):
        return self._callers.take_gate(self._any(ACCOUNTS))

    def release_gate(self):
        return self._callers.release_gate(self._any(ACCOUNTS))

    def schedule(self):
        missed, overlap = self._any(["skip", "once", "all"]), self._any(["skip", "allow"])
        account = self._any([None, *ACCOUNTS])
        return self._callers.schedule("cron", "leaf", account, missed=missed, overlap=overlap)

    def unschedule(self):
        return self._world.system.unschedule("cron")

    def pause_schedule(self):
        return self._callers.pause_schedule("cron", True)

    def resume_schedule(self):
        return self._callers.pause_schedule("cron", False)

    def trigger_schedule(self):
        return None if self._is_crowded() else self._callers.trigger_schedule("cron")

    def compact(self):
        return self._world.system.compact()

    def use_fences(self):
        return self._callers.use_fences()

    # Faults.

    def kill_host(self):
        """The next host may lack some code, or be one that only answers calls."""
        missing = self._any([(), (), (), (self._any(self._world.deployment.registrations),)])
        self._world.clock.elapsed += self._any([0, 0.1, 70])
        self._world.restart(missing=missing, passive=self._chance.random() < 0.15)

    def lose_lease(self):
        """It runs out at one of the next calls of the backend, which is most often a read."""
        self._world.lease.calls_left = self._chance.randrange(self._any([3, 20]))

    def close_host(self):
        if not self._world.host.closing:
            self._world.host.begin_closing(self._any([0, 1]))
            self._world.wake()

    def crash_actor(self):
        runs = [f"run/{trail.record.id}" for trail in self._world.audit.by_id.values()]
        self._world.transport.begin(
            self._callers.crash_actor(self._any(["fences", "purges", *runs]))
        )

    def crash_loop(self):
        """Ten crashes in a row block a run, and more keep it from being rebuilt at all."""
        runs = [trail.number for trail in self._world.audit.unclosed()]
        self._world.crashes_due[self._any(["fences", "purges", *runs])] = self._any([2, 10, 11, 14])

    def bug(self):
        self._world.next_bug = self._chance.randint(1, self._any([5, 25, 100]))

    def mishap(self):
        self._mishaps += self._chance.choices(list(Mishap), [3, 2, 1, 1], k=self._any([1, 1, 3]))

    def fill_disk(self):
        """Commits fail for a while, and an operator looks for a way out."""
        self._mishaps += self._chance.choices([Mishap.FAIL_BEFORE, Mishap.FAIL_AFTER], [9, 1], k=5)
        self._world.disk.looks_until_room = self._any([0, 1, 5])
        self._world.tick()
        if (caller := self._any([self.cancel, self.delete, self.purge])()) is not None:
            self._world.transport.begin(caller)

    def lose_worker(self):
        if job := self._any(self._world.workers.jobs.values()):
            counted = job.began_at is not None and self._chance.random() < 0.7
            self._world.workers.end(job, tasks.Lost("its worker died", counted))

    def freeze_worker(self):
        if job := self._any(self._world.workers.jobs.values()):
            job.frozen = not job.frozen

    def lose_code(self):
        if job := self._any(job for job in self._world.workers.jobs.values() if job.trail):
            self._world.workers.end(job, CODE_MISSING)

    def register(self):
        if not self._world.host.passive:
            name = self._any(self._world.missing or self._workflows)
            self._world.transport.begin(self._callers.register(name))

    def jump_clock(self):
        self._world.clock.jump(self._any([-90, -3, 3, 130]))
        self._world.wake()

    def stall(self):
        self._world.clock.elapsed += self._any([1, 5, 35])

    def echo(self):
        if report := self._any(self._world.workers.echoes):
            self._world.host.report(report)
