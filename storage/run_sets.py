"""Finds the runs that match several filters at once, by intersecting bitmaps.

A block's summary has a set for each status, and for each workflow and attribute that is common in
it. The runs of a rare one come from its index, which has few entries there.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import groupby, takewhile
from typing import TypeVar

from perdure.storage import blocks, run_index
from perdure.storage.attribute_index import prefixes
from perdure.storage.schema.events import RunStatus
from perdure.storage.schema.records import RunRecord, RunSets
from perdure.storage.store import Store

FEWEST = 32  # runs of a block, for a workflow or an attribute to have a set
WORKFLOW = b"w"  # no attribute's prefix begins with it
_DIGITS = bytes.maketrans(b"\0\1", b"01")

K = TypeVar("K")


def term_of_workflow(name: str) -> bytes:
    """A term names a set. An attribute's is its prefix in the index."""
    return WORKFLOW + run_index.workflow_prefix(name)


def fold(old: RunSets | None, runs: Sequence[RunRecord]) -> RunSets:
    """A `blocks.Fold`."""
    by_status = defaultdict[RunStatus, list[int]](list)
    by_term = _by_term(runs, FEWEST if old is None else 1)
    for run in runs:
        by_status[run.status].append(run.number)
    if old is None:
        spaces = [0] * blocks.SIZE
        for run in runs:
            spaces[run.number % blocks.SIZE] = run.space
        old = RunSets({}, dict.fromkeys(by_term, b""), spaces if any(spaces) else [])
    others = ~blocks.bits_of(run.number for run in runs) if old.statuses else 0

    def merged(packed: bytes, numbers: Sequence[int]) -> bytes:
        return blocks.pack(int.from_bytes(packed) & others | blocks.bits_of(numbers))

    statuses = {s: merged(old.statuses.get(s, b""), by_status[s]) for s in RunStatus}
    terms = {term: merged(packed, by_term.get(term, ())) for term, packed in old.terms.items()}
    return RunSets({s: packed for s, packed in statuses.items() if packed}, terms, old.spaces)


def matching(
    store: Store, numbers: range, terms: Sequence[bytes], space: int | None, hidden: Collection[int]
) -> tuple[dict[int, dict[RunStatus, int]], int | None]:
    """One page of blocks, each with its matches by status, and where the next page begins.

    A match has all of `terms`. It is in `space` or, without one, in any that is not `hidden`.
    """
    summaries, before = blocks.read(store, store.run_sets, fold, numbers)
    matches = {start: _within(start, numbers) for start in summaries}
    for term in terms:
        for start, bits in _sets_of(store, term, summaries):
            matches[start] &= bits
    for start, summary in summaries.items():
        if space is not None:
            matches[start] &= _in_spaces(summary, {space})
        elif hidden:
            matches[start] &= ~_in_spaces(summary, set(hidden))
    return {
        start: {s: int.from_bytes(packed) & matches[start] for s, packed in sets.statuses.items()}
        for start, sets in summaries.items()
    }, before


def numbers_in(start: int, bits: int) -> Iterator[int]:
    """The runs in one of a block's sets, newest first."""
    while bits:
        highest = bits.bit_length() - 1
        yield start + highest
        bits ^= 1 << highest


def _by_term(runs: Sequence[RunRecord], fewest: int) -> dict[bytes, list[int]]:
    """The runs of each term that at least `fewest` have."""
    workflows, tags = (
        defaultdict[str, list[int]](list),
        defaultdict[tuple[str, str], list[int]](list),
    )
    parents, originals = defaultdict[str, list[int]](list), defaultdict[str, list[int]](list)
    for run in runs:
        workflows[run.workflow].append(number := run.number)
        for tag in run.tags.items() if run.tags else ():
            tags[tag].append(number)
        if run.parent is not None:
            parents[run.parent].append(number)
        if run.retry_of is not None:
            originals[run.retry_of].append(number)

    def common(found: Mapping[K, list[int]], term: Callable[[K], bytes]) -> dict[bytes, list[int]]:
        return {term(key): numbers for key, numbers in found.items() if len(numbers) >= fewest}

    return (
        common(workflows, term_of_workflow)
        | common(tags, lambda tag: prefixes(dict([tag]), None, None)[0])
        | common(parents, lambda parent: prefixes(None, parent, None)[0])
        | common(originals, lambda original: prefixes(None, None, original)[0])
    )


def _within(start: int, numbers: range) -> int:
    low, high = max(numbers.start - start, 0), min(numbers.stop - start, blocks.SIZE)
    return (1 << high) - (1 << low)


def _sets_of(
    store: Store, term: bytes, summaries: Mapping[int, RunSets]
) -> Iterator[tuple[int, int]]:
    """A term's set in each block. One scan serves each stretch of blocks in which it is rare."""
    is_workflow = term.startswith(WORKFLOW)
    index, prefix = (store.by_workflow, term[1:]) if is_workflow else (store.by_attribute, term)
    for is_common, group in groupby(summaries, lambda start: term in summaries[start].terms):
        starts = list(group)
        if is_common:
            yield from ((start, int.from_bytes(summaries[start].terms[term])) for start in starts)
            continue
        before, limit = starts[0] + blocks.SIZE, len(starts) * blocks.SIZE
        listed = run_index.numbers_under(index, prefix, before=before, limit=limit)
        by_block = groupby(takewhile(starts[-1].__le__, listed), blocks.start_of)
        found = {start: blocks.bits_of(numbers) for start, numbers in by_block}
        yield from ((start, found.get(start, 0)) for start in starts)


def _in_spaces(summary: RunSets, spaces: set[int]) -> int:
    if spaces.isdisjoint(summary.spaces):
        return 0
    return int(bytes(map(spaces.__contains__, reversed(summary.spaces))).translate(_DIGITS), 2)
