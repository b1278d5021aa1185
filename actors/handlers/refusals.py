"""Calls that committed with a user's transaction and were refused later, when nobody waited."""

from perdure.actors.accounts import Accounts
from perdure.actors.core import logs
from perdure.actors.protocol.queries import RefusalPage
from perdure.storage import run_index
from perdure.storage.schema.records import SHARED_SPACE, Refusal
from perdure.storage.store import Store
from perdure.storage.table import u64

KEPT_PER_ACCOUNT = 1_000
REFUSALS_PER_PAGE = 500


def note(store: Store, accounts: Accounts, refusals: list[Refusal]) -> None:
    """Each is kept in its account's space, so that a purge erases it."""
    spaces = set()
    for refusal in refusals:
        account = refusal.account
        if refusal.call == "send" and (run := run_index.find_run(store, refusal.run_id)):
            account = run.account
        spaces.add(
            space := u64(SHARED_SPACE if account is None else accounts.ensure(account).space)
        )
        store.refusals.put(space + u64(refusal.row), refusal)
        logs.error(
            "a %s for run %r committed with a transaction, but is refused: %s",
            *(refusal.call, refusal.run_id, refusal.message),
        )
    for space in spaces:
        for key, _ in list(store.refusals.scan(space, reverse=True))[KEPT_PER_ACCOUNT:]:
            store.refusals.delete(key)


def page(store: Store, after: bytes | None) -> RefusalPage:
    found = list(store.refusals.scan(after=after, limit=REFUSALS_PER_PAGE))
    shown = [refusal for key, refusal in found if not store.erased.get(key[:8])]
    return RefusalPage(shown, found[-1][0] if len(found) == REFUSALS_PER_PAGE else None)
