"""Lists and counts the runs that match a filter, looking at a bounded number for each query.

A selective filter reads the runs that its index lists. Any other goes by the summaries of blocks.
"""

import collections
from collections.abc import Iterable, Iterator
from itertools import islice, takewhile
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from perdure.actors.accounts import unlocked_space
from perdure.actors.protocol.errors import NotMigrated
from perdure.actors.protocol.queries import ListRuns, RunCount, RunPage, Tally
from perdure.actors.protocol.views import microseconds, moment
from perdure.storage import attribute_index, run_index, run_sets, time_index
from perdure.storage.attribute_index import FIRST_RUN, NO_RUN
from perdure.storage.errors import CorruptStore
from perdure.storage.schema.events import RunStatus
from perdure.storage.schema.records import RunRecord, ScheduleRecord
from perdure.storage.store import Counter, Store
from perdure.storage.table import last_number, u64

RUNS_PER_PAGE = 256
RUNS_PER_COUNT = 256

Owned = TypeVar("Owned", RunRecord, ScheduleRecord)


class _Search(NamedTuple):
    """The newest runs that may match a filter, as its best index lists them."""

    space: int
    start: int  # of the part of the store that is searched
    numbers: range  # of that part's runs that lie within the filter's times
    is_indexed: bool
    candidates: list[int]
    has_more: bool  # among `numbers`

    @property
    def before(self) -> int:
        """Where the search goes on after the candidates."""
        return self.candidates[-1] if self.has_more else self.start


def list_runs(store: Store, query: ListRuns, limit: int = RUNS_PER_PAGE) -> RunPage:
    """Reads up to twice `limit` runs and a page of blocks, so a page may be empty but not last."""
    if (search := _search(store, query, limit)) is None:
        return RunPage([], None)
    matches, before = _read(store, query, search), search.before
    is_poor = search.has_more and len(matches) <= limit // 4
    if is_poor and (page := _summarised(store, query, search, search.before)) is not None:
        found, before = page
        newest_first = (
            number
            for start, by_status in found.items()
            for number in run_sets.numbers_in(start, sum(by_status.values()))
        )
        numbers = list(islice(newest_first, room := limit - len(matches)))
        matches += store.runs.require_many([u64(number) for number in numbers])
        before = numbers[-1] if len(numbers) == room else before
    return RunPage(matches, _if_more(query, before))


def count_runs(store: Store, query: ListRuns) -> RunCount:
    tally = tally_runs(store, query)
    return RunCount(sum(tally.counts.values()), tally.before)


def tally_runs(store: Store, query: ListRuns) -> Tally:
    """By account, or by workflow, there are running totals. Other filters go page by page."""
    if (totals := _totals(store, replace(query, status=None))) is None:
        return _tally_page(store, query)
    return Tally({s: count for s, count in totals.items() if query.status in (None, s)}, None)


def visible(store: Store, records: Iterable[Owned]) -> list[Owned]:
    """Leaves out those whose account is locked or has been purged since."""
    found = list(records)
    names = list({record.account for record in found if record.account is not None})
    accounts = store.accounts.require_many([name.encode() for name in names])
    spaces = {n: a.space for n, a in zip(names, accounts, strict=True) if not a.holders}
    return [r for r in found if r.account is None or spaces.get(r.account) == r.space]


def _totals(store: Store, query: ListRuns) -> dict[RunStatus, int] | None:
    if query.account is not None and query == ListRuns(None, None, query.account, None):
        space = unlocked_space(store, query.account)
        return {} if space is None else run_index.count_by_status(store, space)
    if query != ListRuns(None, query.workflow, None, None):
        return None
    locked = list(store.gated.stored_keys())
    if query.workflow is None:
        counts = collections.Counter(run_index.count_by_status(store))
        for account in store.accounts.require_many(locked):
            counts.subtract(run_index.count_by_status(store, account.space))
        return dict(counts)
    hides_runs = locked or any(store.erased.stored_keys(limit=1))
    if hides_runs or attribute_index.indexed_from(store) > FIRST_RUN:
        return None
    totals = store.workflow_counts.get(query.workflow.encode()) or {}
    return {RunStatus(status): count for status, count in totals.items()}


def _tally_page(store: Store, query: ListRuns) -> Tally:
    if (search := _search(store, query, RUNS_PER_COUNT)) is None:
        return Tally({}, None)
    page = _summarised(store, query, search, search.candidates[0] + 1) if search.has_more else None
    if page is None:
        counts = collections.Counter(record.status for record in _read(store, query, search))
        return Tally(dict(counts), _if_more(query, search.before))
    counts = collections.Counter()
    for by_status in page[0].values():
        counts.update({status: bits.bit_count() for status, bits in by_status.items() if bits})
    return Tally(dict(counts), _if_more(query, page[1]))


def _search(store: Store, query: ListRuns, limit: int) -> _Search | None:
    """None if the account has never had a run."""
    space = unlocked_space(store, query.account)
    if space is None:
        return None
    part, is_indexed = _newest_part(store, query)
    numbers = _within_times(store, query, part) if is_indexed else part
    # Any one index lists all the matches. The one that reaches furthest back has the fewest others.
    candidates = min(
        (
            list(takewhile(numbers.__contains__, listed))
            for listed in _indexes(store, query, space, numbers.stop, limit, is_indexed)
        ),
        key=lambda found: (found[-1], 0) if len(found) == limit else (0, len(found)),
    )
    return _Search(space, part.start, numbers, is_indexed, candidates, len(candidates) == limit)


def _read(store: Store, query: ListRuns, search: _Search) -> list[RunRecord]:
    records = store.runs.require_many([u64(number) for number in search.candidates])
    if not search.is_indexed:
        records = [attribute_index.complete(store, record) for record in records]
    return visible(store, (record for record in records if _matches(query, record)))


def _summarised(
    store: Store, query: ListRuns, search: _Search, before: int
) -> tuple[dict[int, dict[RunStatus, int]], int] | None:
    """A page of `run_sets.matching`. None if the runs must be read one by one instead."""
    if not attribute_index.is_complete(store):
        return None
    terms = attribute_index.prefixes(query.tags, query.parent, query.retry_of)
    terms += [] if query.workflow is None else [run_sets.term_of_workflow(query.workflow)]
    space = None if query.account is None else search.space
    hidden = [each.space for each in store.accounts.require_many(list(store.gated.stored_keys()))]
    hidden += map(last_number, store.erased.stored_keys())
    try:
        numbers = range(search.numbers.start, before)
        found, following = run_sets.matching(store, numbers, terms, space, hidden)
    except CorruptStore:  # a damaged run that does not match must not get in the way
        return None
    if (status := query.status) is not None:
        found = {start: {status: sets.get(status, 0)} for start, sets in found.items()}
    return found, following or search.start


def _if_more(query: ListRuns, before: int) -> int | None:
    return before if before > query.after + 1 else None


def _newest_part(store: Store, query: ListRuns) -> tuple[range, bool]:
    """The newest numbers left that can be searched in one way, and whether they are indexed."""
    start, stop = query.after + 1, NO_RUN if query.before is None else query.before
    by_time = query.since is not None or query.until is not None
    if not (by_time or query.tags or query.parent or query.retry_of):
        return range(start, stop), True  # as far as this query needs
    indexed_from = attribute_index.indexed_from(store)
    if query.retry_of is not None and indexed_from > FIRST_RUN:
        raise NotMigrated.for_("finding a run's retries")
    stop = min(stop, (store.counters.get(Counter.RUN.value) or 0) + 1)
    if stop <= indexed_from:
        return range(start, stop), False
    sorted_from = time_index.start_of_stretch(store, stop) if by_time else start
    return range(max(start, indexed_from, sorted_from), stop), True


def _within_times(store: Store, query: ListRuns, numbers: range) -> range:
    def first_from(time: int | None, default: int) -> int:
        if time is None:
            return default
        return time_index.first_that(store, numbers, lambda record: _created(record) >= time)

    return range(first_from(query.since, numbers.start), first_from(query.until, numbers.stop))


def _indexes(
    store: Store, query: ListRuns, space: int, before: int, limit: int, is_indexed: bool
) -> list[Iterator[int]]:
    """A scan of each index that bears on the query, newest first."""
    attributes = attribute_index.prefixes(query.tags, query.parent, query.retry_of)
    places = [(store.by_attribute, prefix) for prefix in attributes if is_indexed]
    if query.account is not None:
        places.append((store.by_space, u64(space)))
    if query.workflow is not None:
        places.append((store.by_workflow, run_index.workflow_prefix(query.workflow)))
    scans = [run_index.numbers_under(*place, before=before, limit=limit) for place in places]
    if query.status is not None or not scans:
        statuses = list(RunStatus) if query.status is None else [query.status]
        scans.append(run_index.numbers_with_status(store, statuses, before=before, limit=limit))
    return scans


def _matches(query: ListRuns, record: RunRecord) -> bool:
    return (
        query.status in (None, record.status)
        and query.workflow in (None, record.workflow)
        and query.account in (None, record.account)
        and query.parent in (None, record.parent)
        and query.retry_of in (None, record.retry_of)
        and (not query.tags or query.tags.items() <= (record.tags or {}).items())
        and (query.since is None or _created(record) >= query.since)
        and (query.until is None or _created(record) < query.until)
    )


def _created(record: RunRecord) -> int:
    """Rounded as `RunInfo.created_at` is, so that a run's own time is a bound that finds it."""
    return microseconds(moment(record.created_at))
