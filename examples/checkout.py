"""An order saga as a workflow function: what cannot be shipped is refunded, and put back in stock.

    python examples/checkout.py

Kill it at any point and run it again: nobody pays twice, and no refund is forgotten.
"""

import sqlite3
from contextlib import closing
from pathlib import Path

from perdure import ActorSystem, Retry, RunFailed, activity, current, workflow

STATE = Path("example-state")


class NoCourier(Exception):
    pass


def bank(statement: str, *values: object) -> list[tuple[int]]:
    """Stands in for a payment service: it is outside Perdure, and acts once for each key."""
    with closing(sqlite3.connect(STATE / "checkout-bank.db", timeout=30)) as db, db:
        db.execute("CREATE TABLE IF NOT EXISTS payments (key TEXT PRIMARY KEY, reference, cents)")
        return db.execute(statement, values).fetchall()


def pay(reference: str, cents: int, key: str) -> None:
    bank("INSERT OR IGNORE INTO payments VALUES (?, ?, ?)", key, reference, cents)


def paid_for(reference: str) -> int:
    return sum(row[0] for row in bank("SELECT cents FROM payments WHERE reference = ?", reference))


def count_reserved(item: str, change: int) -> None:
    ctx, key = current(), f"reserved/{item}"
    ctx.effects.put(key, str(int(ctx.kv.get(key) or 0) + change))


def release(reserved: bool | None, item: str) -> None:
    if reserved:  # an activity's effects commit only with its result
        count_reserved(item, -1)


@activity(undo=release)
def reserve(item: str) -> bool:
    count_reserved(item, +1)
    return True


def refund(receipt: str | None, order_id: str, cents: int) -> None:
    # A charge that timed out has no receipt but may have paid, so ask the bank.
    if receipt or paid_for(order_id):
        pay(order_id, -cents, key=current().idempotency_key)


@activity(undo=refund, retry=Retry(attempts=5), timeout=30)
def charge(order_id: str, cents: int) -> str:
    pay(order_id, cents, key=current().idempotency_key)
    return f"receipt for {order_id}"


@activity(retry=Retry(give_up_on=(NoCourier,)))
def ship(item: str, country: str) -> str:
    if country == "Atlantis":
        raise NoCourier("no courier goes to Atlantis")
    return f"{item} shipped to {country}"


@workflow
def checkout(item: str, cents: int, country: str) -> str:
    """If this raises, or the run is cancelled, the calls that began are undone, newest first."""
    reserve(item)
    charge(current().run_id, cents)
    return ship(item, country)


def main() -> None:
    with ActorSystem(STATE / "checkout", [checkout]) as system:
        for id, country in [("order-1", "Norway"), ("order-2", "Atlantis")]:
            run = system.start(checkout.bind("lamp", cents=4200, country=country), id=id)
            try:
                outcome = run.result()
            except RunFailed as failed:  # raised only once the undoing is over
                outcome = failed.error.message
            print(f"{id}: {outcome}; paid {paid_for(id)} cents in all")
        print("lamps reserved:", int(system.kv.get("reserved/lamp") or 0))


if __name__ == "__main__":
    main()
