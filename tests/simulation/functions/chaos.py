"""One seed: a few generated programs, in a storm of faults, evictions and deploys."""

import contextlib
import random

from perdure import AccountLocked
from tests.simulation import chaos, leases, probe
from tests.simulation.callers import Callers
from tests.simulation.calm import finish
from tests.simulation.functions.audit import ProgramAudit
from tests.simulation.functions.jobs import ProgramWorkers
from tests.simulation.functions.programs import INPUT_NAMES, random_program
from tests.simulation.functions.releases import release
from tests.simulation.world import World

MOST_PROGRAMS = 2

CALLS = {
    "start": 1, "send": 6, "pause": 0.5, "resume": 1.5, "cancel": 0.15, "look": 0.3,
    "take_gate": 0.3, "release_gate": 1, "upgrade": 0.7, "deploy_bad_code": 1.5, "deploy_again": 1,
}  # fmt: skip
FAULTS = {
    "kill_host": 1.5, "close_host": 0.5, "crash_actor": 1, "bug": 4, "mishap": 3, "lose_worker": 4,
    "freeze_worker": 1, "lose_parked": 1, "jump_clock": 0.3, "stall": 1, "crash_loop": 0.2,
}  # fmt: skip


class ProgramWorld(World):
    new_audit, new_workers = ProgramAudit, ProgramWorkers

    def __init__(self, seed, **options):
        self.versions = {}  # of each workflow's code
        super().__init__(seed, (), has_hooks=False, **options)
        self.take(release(1))

    def take(self, code):
        """Every later host opens with this release."""
        self.release, self.deployment = code, code.deployment
        for call in code.deployment.registrations.values():
            self.versions[call.code.live] = code.version


def simulate(seed, trace=None):
    """Raises `Violation`, or gives the tally of what happened."""
    chance = random.Random(f"programs {seed}")
    room = chance.choice([1, 2, 4])
    world = ProgramWorld(seed, room=room, leased=leases.is_leased(seed), trace=trace)
    sizes = probe.small_sizes() if chance.random() < 0.5 else contextlib.nullcontext()
    caches = probe.caches(park_from=chance.choice([1, 1, 3, 8]), room=chance.choice([1, 256]))
    with probe.backlog_sizes(random.Random(f"backlog {seed}")), sizes, caches, world.running():
        callers = Callers(world)
        storm = Storm(world, callers, chance)
        storm.blow()
        storm.roll_back()
        finish(world, callers)
    return world.tally


class Storm(chaos.Storm):
    calls, faults, ticks = CALLS, FAULTS, (30, 150)

    def __init__(self, world, callers, author):
        super().__init__(world, callers, ())
        self._author, self._started = author, 0
        self._is_deploying = self._is_outdated = False

    def roll_back(self):
        """Leave the last good release in place. A deploy that is under way goes on to that."""
        if self._world.release.is_bad and (caller := self.deploy_again()) is not None:
            self._world.transport.begin(caller)

    async def start(self):
        if self._started == MOST_PROGRAMS:
            return
        self._started += 1
        program, name = random_program(self._author), f"r{self._started}"
        self._world.note(f"{program.kind} program", name, program)
        input = probe.input_of(program.kind != "step", program, (name,), 0)
        with contextlib.suppress(AccountLocked):
            await self._world.system.start(program.kind, input, id=name, account=chaos.ACCOUNTS[0])

    def send(self):
        if (trail := self._any(self._world.audit.unclosed())) is None:
            return None
        awaited = [e for node in trail.live_nodes() for e in node.awaited() if e.site is not None]
        names = [name for entry in awaited for name in entry.site.inputs]
        return self._callers.send(trail, self._any(names or INPUT_NAMES))

    def cancel(self):
        """Only a run that no other has called, since the programs do not expect that of a child."""
        trail = self._any(t for t in self._world.audit.unclosed() if t.record.caller is None)
        return trail and self._callers.cancel(trail, self._any([False, True]))

    def upgrade(self):
        return self._deploy(release(2))

    def deploy_again(self):
        return self._deploy(release(self._world.release.version))

    def deploy_bad_code(self):
        """It makes mistakes at a few calls whose answers have been seen."""
        record = self._world.audit.record
        for place in self._world.chance.sample(list(record.seen_by), min(len(record.seen_by), 4)):
            # Among branches, a call that is just like a missing one could stand in for it.
            has_own_argument = place in record.began and place[-1] and record.began[place][2]
            workflow = record.seen_by[place].record.workflow
            is_told_apart = has_own_argument or place in record.runs or workflow == "plain"
            if place in record.called and is_told_apart and workflow != "step":
                mistakes = "raise", "call", "block", *["argument"] * bool(has_own_argument)
                record.mistakes[place] = self._any(mistakes)
        return self._deploy(release(self._world.release.version, True))

    def _deploy(self, code):
        self._world.take(code)
        self._is_outdated = True
        return None if self._is_deploying else self._register()

    async def _register(self):
        """As a host does, it registers first what the workflows use."""
        self._is_deploying = True
        while self._is_outdated:
            self._is_outdated, calls = False, self._world.deployment.registrations
            for name in sorted(calls, key=lambda name: not name.startswith("remote")):
                if not self._is_outdated:
                    await self._world.transport.perform_async(calls[name])
        self._is_deploying = False

    def kill_host(self):
        self._world.clock.elapsed += self._any([0, 0.1, 70])
        self._world.restart()

    def lose_parked(self):
        parked = self._world.workers.parked
        if parked:
            parked.pop(self._any(parked)).die()
