"""The runs that one execution spawns. Many are packed here, so that the engine need not do that."""

from perdure._base.errors import StepMisuse
from perdure._base.ops import Op
from perdure.actors.protocol.tasks import FindClash, Spawn, SpawnSlices
from perdure.storage.schema.spawns import StoredSpawn, pack

MAX_SPAWNS = 1_000_000
SLICE = 50  # so many are built in one turn of the engine


class Spawns:
    """The first slice is built in the commit of the outcome, and the others after it."""

    def __init__(self) -> None:
        self.all: list[Spawn] = []
        self._cleared = 0  # so many have had their ids looked up
        self._clash: Spawn | None = None

    def add(self, child: Spawn) -> Op[None]:
        """Ids are looked up a slice at a time, which the commit could not do for them all."""
        if len(self.all) == MAX_SPAWNS:
            raise StepMisuse(
                f"one execution can spawn {MAX_SPAWNS:,} runs; go on in another, as with Continue"
            )
        self.all.append(child)
        if len(self.all) > self._cleared + SLICE:
            unchecked, self._cleared = self.all[self._cleared : -1], len(self.all) - 1
            named = [each for each in unchecked if each.has_given_id]
            if named and self._clash is None:
                found = yield FindClash([(each.id, each.workflow_name) for each in named])
                self._clash = None if found is None else named[found]

    def split(self) -> tuple[list[Spawn], SpawnSlices | None]:
        """Those that are built at once, and the others."""
        if len(self.all) <= SLICE:
            return self.all, None
        later = [_stored(each) for each in self.all[SLICE:]]
        by_graph = {(s.workflow, s.graph): e for s, e in zip(later, self.all[SLICE:], strict=True)}
        samples = [*by_graph.values(), *self.all[self._cleared :], *filter(None, [self._clash])]
        slices = [pack(later[first : first + SLICE]) for first in range(0, len(later), SLICE)]
        return self.all[:SLICE], SpawnSlices(slices, samples)


def _stored(spawn: Spawn) -> StoredSpawn:
    graph = None if isinstance(spawn.workflow, str) else spawn.workflow.digest
    options = spawn.priority, spawn.serial_key, spawn.delay, spawn.tags
    return StoredSpawn(spawn.id, spawn.workflow_name, graph, spawn.input, *options)
