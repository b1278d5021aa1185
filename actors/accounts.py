"""Accounts: their gates, and the keyspace that each one's data lives in."""

from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from perdure.actors.errors import AccountLocked
from perdure.storage.records import SHARED_SPACE, Account
from perdure.storage.store import Counter, Store
from perdure.storage.table import u64

if TYPE_CHECKING:
    from perdure.actors.engine import Engine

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
    page, size, base = [], 0, u64(space)
    for key, value in store.kv.scan(base + prefix, after=None if after is None else base + after):
        page.append((key[len(base) :], value))
        size += len(value)
        if len(page) == PAGE_KEYS or size >= PAGE_BYTES:
            break
    return page


class Accounts:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._table = engine.store.accounts

    def ensure(self, name: str) -> Account:
        account = self._table.get(name.encode())
        if account is None:
            account = Account(self._engine.store.allocate(Counter.SPACE))
            self._table.put(name.encode(), account)
        return account

    def space_to_write(self, name: str | None) -> int:
        """The space in which a caller may start something."""
        unlocked_space(self._engine.store, name)
        return SHARED_SPACE if name is None else self.ensure(name).space

    def gate_time(self, name: str | None) -> tuple[float, bool]:
        """How long the gate has been closed in all, and whether it is now."""
        account = None if name is None else self._table.get(name.encode())
        if account is None:
            return 0.0, False
        return account.gated_for(self._engine.clock.now()), bool(account.holders)

    def renew_space(self, name: str) -> int:
        """Give the account an empty space, and return the one that it had."""
        account = self.ensure(name)
        space = self._engine.store.allocate(Counter.SPACE)
        self._table.put(name.encode(), replace(account, space=space))
        return account.space

    def take_gate(self, name: str, holder: str, note: str) -> None:
        account = self.ensure(name)
        since = account.gated_since if account.holders else self._engine.clock.now()
        holders = {**account.holders, holder: note}
        self._table.put(name.encode(), replace(account, holders=holders, gated_since=since))
        self._engine.store.gated.put(name.encode(), True)
        self._engine.commits.afterwards(partial(self.sync_gate, name))

    def release_gate(self, name: str, holder: str, call_id: bytes | None = None) -> bool:
        account = self._table.get(name.encode())
        if account is None or holder not in account.holders:
            return account is not None and call_id is not None and account.last_release == call_id
        holders = {other: note for other, note in account.holders.items() if other != holder}
        account = replace(account, holders=holders, last_release=call_id or account.last_release)
        if not holders:
            gated_for = account.gated_for(self._engine.clock.now())
            account = replace(account, gated_since=None, gated_before=gated_for)
            self._engine.store.gated.delete(name.encode())
        self._table.put(name.encode(), account)
        self._engine.commits.afterwards(partial(self.sync_gate, name))
        return True

    def sync_gates(self) -> None:
        held = {name.decode() for name in self._engine.committed.gated.stored_keys()}
        for name in sorted(held.union(self._engine.admission.closed_gates())):
            self.sync_gate(name)

    def sync_gate(self, name: str) -> None:
        """Make admission follow the committed gate. This runs before the caller is answered."""
        account = self._engine.committed.accounts.get(name.encode())
        if account is not None and account.holders:
            if self._engine.admission.close_gate(name):
                self._engine.broker.recall()
                self._engine.waiters.touch_all()  # those who wait on its runs are refused
        else:
            self._engine.admission.open_gate(name)
