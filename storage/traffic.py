"""The summary of a block that says how many of its runs started and ended in each interval."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import msgspec

from perdure.storage import blocks
from perdure.storage.schema.events import DECIDED, RunStatus
from perdure.storage.schema.records import BlockTraffic, RunRecord
from perdure.storage.table import encode

RESOLUTIONS = 1_800, 15  # seconds; the last divides the others

Series: TypeAlias = tuple[str, RunStatus | None]  # a workflow, and an outcome or None for starts
# For each series, by the number of an interval since 1970, a count of runs.
Histogram: TypeAlias = list[tuple[Series, dict[int, int]]]

_decode = msgspec.msgpack.Decoder(Histogram).decode


def fold(old: BlockTraffic | None, runs: Sequence[RunRecord]) -> BlockTraffic:
    """A `blocks.Fold`. A run starts once and closes once, so the counts are only added to."""
    times, closed = defaultdict[Series, list[float]](list), []
    if old is None:
        old = BlockTraffic(0.0, b"", {}, dict.fromkeys(RESOLUTIONS, encode([])))
        for run in runs:
            times[run.workflow, None].append(run.created_at)
    was_closed, closing = int.from_bytes(old.closed), dict(old.closing)
    for run in runs:
        if run.closed_at is None:
            if run.status in DECIDED:
                closing[run.number] = run.workflow, run.status
        elif not (was_closed and was_closed >> run.number % blocks.SIZE & 1):
            closing.pop(run.number, None)
            closed.append(run.number)
            times[run.workflow, run.status].append(run.closed_at)
    return BlockTraffic(
        max([old.latest, *map(max, times.values())]),
        blocks.pack(was_closed | blocks.bits_of(closed)),
        closing,
        {seconds: _added(kept, times, seconds) for seconds, kept in old.histograms.items()},
    )


def counts(
    summary: BlockTraffic, since: float, until: float, interval: float
) -> Iterator[tuple[Series, float, int]]:
    """Each with its time. `since` and `interval` must be multiples of one of `RESOLUTIONS`.

    A run that is decided but still cleaning up counts as ending at `until`.
    """
    for ending in summary.closing.values():
        yield ending, until, 1
    if summary.latest >= since:
        seconds = next(each for each in RESOLUTIONS if interval % each == since % each == 0)
        for series, by_interval in _decode(summary.histograms[seconds]):
            for number, count in by_interval.items():
                if since <= number * seconds <= until:
                    yield series, number * seconds, count


def _added(encoded: bytes, times: dict[Series, list[float]], seconds: int) -> bytes:
    histogram = dict(_decode(encoded))
    for series, moments in times.items():
        by_interval = Counter(histogram.get(series))
        by_interval.update([int(at) // seconds for at in moments])
        histogram[series] = dict(by_interval)
    return encode(list(histogram.items()))
