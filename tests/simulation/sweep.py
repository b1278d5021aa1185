"""Plays scenes once without a fault, and then again with one at each of their commits in turn."""

import itertools

from tests.simulation import probe
from tests.simulation.callers import Callers
from tests.simulation.calm import MOST_TICKS, finish
from tests.simulation.machine import Mishap
from tests.simulation.violation import Violation, require
from tests.simulation.world import World

DEATHS = Mishap.DIE_BEFORE, Mishap.DIE_AFTER
DIED_AGAIN = "host died while it recovered"


def sweep(scenes, mishaps=tuple(Mishap), part=slice(None), *, leased=False):
    """Raises `Violation`, or gives the tally of all the plays. `part` picks among the commits."""
    clean = play(scenes, {}, leased=leased)
    tally = clean.world.tally.copy()
    for write, mishap in itertools.product(range(clean.writes)[part], mishaps):
        played = play(scenes, {write: mishap}, leased=leased)
        tally += played.world.tally
        if mishap is Mishap.DIE_AFTER:  # every state of the disk follows some commit
            recovery = [later for later in played.recovering if later > write]
            for second, death in itertools.product(recovery, DEATHS):
                tally += play(scenes, {write: mishap, second: death}, leased=leased).world.tally
                tally[DIED_AGAIN] += 1
    return tally


def play(scenes, plan, trace=None, *, leased=False):
    """`plan` gives the mishaps, by the number of the write that each befalls."""
    performance = Performance(scenes, plan, trace=trace, leased=leased)
    try:
        with probe.small_sizes(), performance.world.running():
            performance.run()
    except Violation as violation:
        names, option = ", ".join(s.__name__ for s in scenes), ", leased=True" * leased
        violation.add_note(f"It was play([{names}], {plan}{option}).")
        raise
    return performance


class Performance:
    def __init__(self, scenes, plan, **options):
        workflows = [workflow for scene in scenes for workflow in scene.workflows]
        retention = next((scene.retention for scene in scenes if scene.retention), None)
        self.world = World(0, workflows, room=2 * len(scenes), retention=retention, **options)
        self.world.next_mishap = self._next_mishap
        self.writes = 0
        self.recovering = []  # the writes made before an opening was answered
        self._scenes, self._plan = scenes, plan
        self._playing = set()

    def run(self):
        world, callers = self.world, Callers(self.world)
        world.note("play", self._plan)
        self._tick_until(lambda: world.opened and not world.disk.failing)
        for scene in self._scenes:
            world.transport.begin(self._play(scene(world, callers)))
        self._tick_until(lambda: world.is_still and not world.transport.busy)
        require(not self._playing, "G6", "{} never ended", self._playing)
        require(all(write < self.writes for write in self._plan), "sweep", "a mishap never came")
        finish(world, callers)

    async def _play(self, scene):
        self._playing.add(scene.name)
        await scene.play()
        self._playing.remove(scene.name)

    def _tick_until(self, done):
        for _ in range(MOST_TICKS):
            if done():
                return
            self.world.tick()
        raise Violation("G6", f"{self._playing} never ended")

    def _next_mishap(self):
        write, self.writes = self.writes, self.writes + 1
        if not self.world.opened:
            self.recovering.append(write)
        return self._plan.get(write)
