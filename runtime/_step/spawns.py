"""The runs that one execution spawns. Many are packed here, so that the engine need not do that."""

from perdure._base.errors import StepMisuse
from perdure._base.ops import Op
from perdure.actors.protocol.tasks import FindClash, Spawn, SpawnSlices, StoreSlices
from perdure.storage.schema.spawns import StoredSpawn, pack
from perdure.storage.schema.values import Value

MAX_SPAWNS = 1_000_000
SLICE = 25  # so many are built in one turn of the engine
MOST_HELD = 2**18  # bytes of slices; then they are stored ahead, to keep the outcome small


class Spawns:
    """The first slice is built in the commit of the outcome, and the others after it."""

    def __init__(self) -> None:
        self.all: list[Spawn] = []
        self._stored: dict[int, Value] = {}  # slices, by the position of their first spawn
        self._held: dict[int, bytes] = {}  # the same, until they are sent ahead
        self._held_size = 0
        self._by_graph: dict[tuple[str, bytes | None], Spawn] = {}
        self._cleared = 0  # so many have had their ids looked up
        self._clash: Spawn | None = None

    def add(self, child: Spawn) -> Op[None]:
        """Ids are looked up a slice at a time, which the commit could not do for them all."""
        if len(self.all) == MAX_SPAWNS:
            raise StepMisuse(
                f"one execution can spawn {MAX_SPAWNS:,} runs; go on in another, as with Continue"
            )
        self.all.append(child)
        if len(self.all) <= self._cleared + SLICE:
            return
        first, self._cleared = self._cleared, self._cleared + SLICE
        if first:
            self._held[first] = packed = self._pack(first)
            self._held_size += len(packed)
        if self._held_size > MOST_HELD:
            held, self._held, self._held_size = self._held, {}, 0
            blobs = yield StoreSlices(list(held.values()))
            self._stored.update(zip(held, blobs or (), strict=False))  # a test's context has none
        named = [each for each in self.all[first : first + SLICE] if each.has_given_id]
        if named and self._clash is None:
            found = yield FindClash([(each.id, each.workflow_name) for each in named])
            self._clash = None if found is None else named[found]

    def split(self) -> tuple[list[Spawn], SpawnSlices | None]:
        """Those that are built at once, and the others."""
        if len(self.all) <= SLICE:
            return self.all, None
        firsts = range(SLICE, len(self.all), SLICE)
        packed = self._stored | self._held
        slices = [packed.get(first) or self._pack(first) for first in firsts]
        unchecked = [*self.all[self._cleared :], *filter(None, [self._clash])]
        samples = [*self._by_graph.values(), *unchecked]
        return self.all[:SLICE], SpawnSlices(slices, samples)

    def _pack(self, first: int) -> bytes:
        spawns = self.all[first : first + SLICE]
        stored = [_stored(each) for each in spawns]
        for each, spawn in zip(stored, spawns, strict=True):
            self._by_graph[each.workflow, each.graph] = spawn
        return pack(stored)


def _stored(spawn: Spawn) -> StoredSpawn:
    graph = None if isinstance(spawn.workflow, str) else spawn.workflow.digest
    options = spawn.priority, spawn.serial_key, spawn.delay, spawn.tags
    return StoredSpawn(spawn.id, spawn.workflow_name, graph, spawn.input, *options)
