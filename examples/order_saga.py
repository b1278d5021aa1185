"""An order as a saga: when it cannot be shipped, the charge is refunded and the stock put back.

    python examples/order_saga.py

Kill it at any point and run it again: nobody pays twice, and no refund is forgotten.
"""

import sqlite3
from contextlib import closing
from pathlib import Path
from typing import TypedDict

from perdure import ActorSystem, Context, NonRetryable, Retry, RunFailed, Workflow

STATE = Path("example-state")


class Order(TypedDict):
    item: str
    cents: int
    country: str


def bank(statement: str, *values: object) -> list[tuple[int]]:
    """Stands in for a payment service: it is outside Perdure, and acts once for each key."""
    with closing(sqlite3.connect(STATE / "bank.db", timeout=30)) as db, db:
        db.execute("CREATE TABLE IF NOT EXISTS payments (key TEXT PRIMARY KEY, reference, cents)")
        return db.execute(statement, values).fetchall()


def pay(reference: str, cents: int, key: str) -> None:
    bank("INSERT OR IGNORE INTO payments VALUES (?, ?, ?)", key, reference, cents)


def paid_for(reference: str) -> int:
    return sum(row[0] for row in bank("SELECT cents FROM payments WHERE reference = ?", reference))


def count_reserved(ctx: Context[Order], change: int) -> None:
    key = f"reserved/{ctx.input['item']}"
    ctx.effects.put(key, str(int(ctx.kv.get(key) or 0) + change))


def release(ctx: Context[Order]) -> None:
    if ctx.result(reserve, default=False):  # a step's effects commit only with its result
        count_reserved(ctx, -1)


def refund(ctx: Context[Order]) -> None:
    # A charge that timed out has no result but may have paid, so ask the bank.
    if cents := paid_for(ctx.run_id):
        pay(ctx.run_id, -cents, key=ctx.idempotency_key)


orders = Workflow[Order, str]("orders")


@orders.step(undo=release)
def reserve(ctx: Context[Order]) -> bool:
    count_reserved(ctx, +1)
    return True


@orders.step(after=[reserve], undo=refund, retry=Retry(attempts=5), timeout=30)
def charge(ctx: Context[Order]) -> None:
    pay(ctx.run_id, ctx.input["cents"], key=ctx.idempotency_key)


@orders.step(after=[charge])
def ship(ctx: Context[Order]) -> str:
    if ctx.input["country"] == "Atlantis":
        raise NonRetryable("no courier goes to Atlantis")
    return f"shipped to {ctx.input['country']}"


def main() -> None:
    with ActorSystem(STATE / "orders", [orders]) as system:
        for id, country in [("order-1", "Norway"), ("order-2", "Atlantis")]:
            run = system.start(orders, Order(item="lamp", cents=4200, country=country), id=id)
            try:
                outcome = run.result()
            except RunFailed as failed:  # raised only once the undoing is over
                outcome = failed.error.message
            print(f"{id}: {outcome}; paid {paid_for(id)} cents in all")
        print("lamps reserved:", int(system.kv.get("reserved/lamp") or 0))


if __name__ == "__main__":
    main()
