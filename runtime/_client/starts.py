"""Starting runs: in commits of bounded size, and never twice under one id."""

from collections.abc import Iterator

from msgspec.structs import replace

from perdure._base.ops import Op
from perdure._base.values import are_equal
from perdure.actors.protocol import calls, commands
from perdure.actors.protocol.errors import RunConflict

RUNS_PER_COMMIT = 250
BYTES_PER_COMMIT = 8 * 2**20


def start_all(start: commands.Start) -> Op[list[calls.RunRef]]:
    """Start the runs in batches, and give a reference to each.

    If an id is taken and the stored input has other bytes, the two are compared here, since the
    engine never unpickles. If they are equal, the batch is sent again with the stored bytes.
    """
    refs: list[calls.RunRef] = []
    for batch in (start,) if len(start.ids) == 1 else _batches(start):
        started: commands.Started = yield batch
        while started.differing:
            for position, stored in started.differing.items():
                if not are_equal(stored, batch.inputs[position]):
                    raise RunConflict(
                        f"the id {batch.ids[position]!r} is taken by a run with another input; "
                        "use another id"
                    )
                batch.inputs[position] = stored
            started = yield batch
        ids = batch.ids if started.joined is None else [started.joined]
        refs += map(calls.RunRef, started.numbers, ids)
    return refs


def _batches(start: commands.Start) -> Iterator[commands.Start]:
    """Split a start into batches that are small enough for one commit each."""
    first = size = 0
    for end, encoded in enumerate(start.inputs, 1):
        size += len(encoded)
        if end - first == RUNS_PER_COMMIT or size >= BYTES_PER_COMMIT or end == len(start.ids):
            yield replace(start, ids=start.ids[first:end], inputs=start.inputs[first:end])
            first, size = end, 0
