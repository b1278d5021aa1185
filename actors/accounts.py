"""Accounts: their gates, and the keyspace that each one's data lives in."""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from perdure.actors.core.clock import Clock
from perdure.actors.core.unit_of_work import UnitOfWork
from perdure.actors.dispatch.admission import Admission
from perdure.actors.protocol.errors import AccountLocked
from perdure.actors.protocol.queries import Holdings
from perdure.storage import run_index
from perdure.storage.schema.records import SHARED_SPACE, Account
from perdure.storage.store import Counter, Store
from perdure.storage.table import u64

PAGE_KEYS, PAGE_BYTES = 1_000, 2**20


def unlocked_space(store: Store, name: str | None) -> int | None:
    """An account's space, or None if it has never had one. Raises if its gate is held."""
    if name is None:
        return SHARED_SPACE
    account = store.accounts.get(name.encode())
    if account is not None and account.holders:
        raise AccountLocked(
            f"account {name!r} is locked by {', '.join(map(repr, account.holders))}; "
            "try again once its gate is released"
        )
    return None if account is None else account.space


def kv_page(
    store: Store, space: int, prefix: bytes, after: bytes | None
) -> list[tuple[bytes, bytes]]:
    """The keys under `prefix` from beyond `after`, with their values: one page of them."""
    page, size, base = [], 0, u64(space)
    for key, value in store.kv.scan(base + prefix, after=None if after is None else base + after):
        page.append((key[len(base) :], value))
        size += len(value)
        if len(page) == PAGE_KEYS or size >= PAGE_BYTES:
            break
    return page


def holdings(store: Store, name: str) -> Holdings:
    if (account := store.accounts.get(name.encode())) is None:
        return Holdings()
    space = u64(account.space)
    schedules = sum(1 for _ in store.schedules_by_space.stored_keys(space))
    keys = sum(1 for _ in store.kv.stored_keys(space, limit=PAGE_KEYS + 1))
    runs = run_index.count_by_status(store, account.space)
    return Holdings(runs, schedules, min(keys, PAGE_KEYS), keys > PAGE_KEYS, account.holders)


class Accounts:
    """Changes accounts' records, and makes admission follow their gates.

    `locked` is called when a gate has closed, before the caller who closed it is answered.
    """

    def __init__(
        self,
        store: Store,
        committed: Store,
        clock: Clock,
        work: UnitOfWork,
        admission: Admission,
        locked: Callable[[], None],
    ) -> None:
        self._store, self._committed, self._clock, self._work = store, committed, clock, work
        self._admission, self._locked = admission, locked
        self._table = store.accounts

    def ensure(self, name: str) -> Account:
        account = self._table.get(name.encode())
        if account is None:
            account = Account(self._store.allocate(Counter.SPACE))
            self._table.put(name.encode(), account)
        return account

    def space_to_write(self, name: str | None) -> int:
        """The space in which a caller may start something."""
        unlocked_space(self._store, name)
        return SHARED_SPACE if name is None else self.ensure(name).space

    def gate_time(self, name: str | None) -> tuple[float, bool]:
        """How long the gate has been closed in all, and whether it is now."""
        account = None if name is None else self._table.get(name.encode())
        if account is None:
            return 0.0, False
        return account.gated_for(self._clock.now()), bool(account.holders)

    def renew_space(self, name: str) -> int:
        """Give the account an empty space, and return the one that it had."""
        account = self.ensure(name)
        space = self._store.allocate(Counter.SPACE)
        self._table.put(name.encode(), replace(account, space=space))
        return account.space

    def take_gate(self, name: str, holder: str, note: str) -> None:
        account = self.ensure(name)
        since = account.gated_since if account.holders else self._clock.now()
        holders = {**account.holders, holder: note}
        self._table.put(name.encode(), replace(account, holders=holders, gated_since=since))
        self._store.gated.put(name.encode(), True)
        self._work.after_prompt_commit(partial(self.sync_gate, name))

    def release_gate(self, name: str, holder: str, call_id: bytes | None = None) -> bool:
        account = self._table.get(name.encode())
        if account is None or holder not in account.holders:
            return account is not None and call_id is not None and account.last_release == call_id
        holders = {other: note for other, note in account.holders.items() if other != holder}
        account = replace(account, holders=holders, last_release=call_id or account.last_release)
        if not holders:
            gated_for = account.gated_for(self._clock.now())
            account = replace(account, gated_since=None, gated_before=gated_for)
            self._store.gated.delete(name.encode())
        self._table.put(name.encode(), account)
        self._work.after_prompt_commit(partial(self.sync_gate, name))
        return True

    def sync_gates(self) -> None:
        held = {name.decode() for name in self._committed.gated.stored_keys()}
        for name in sorted(held.union(self._admission.closed_gates())):
            self.sync_gate(name)

    def sync_gate(self, name: str) -> None:
        """Make admission follow the committed gate. This runs before the caller is answered."""
        account = self._committed.accounts.get(name.encode())
        if account is not None and account.holders:
            if self._admission.close_gate(name):
                self._locked()
        else:
            self._admission.open_gate(name)
