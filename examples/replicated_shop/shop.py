"""A shop's order service. Start it on as many machines as you like, with the same database.

DATABASE_URL=postgresql://app@localhost/shop uvicorn --app-dir examples/replicated_shop shop:app

curl -X PUT localhost:8000/orders/1 --json '{"total": 42}'
curl       'localhost:8000/orders/1?wait=5'

It has no authentication, and opens a connection for each use where a real service has a pool.
"""

import contextlib
import os
import time
from collections.abc import AsyncIterator
from typing import Annotated, Any

import psycopg
from fastapi import Body, FastAPI, HTTPException, Query, Request
from fastapi.responses import JSONResponse

from perdure import (
    ActorSystem,
    PostgresStore,
    Retry,
    RunNotFound,
    RunStatus,
    StorageError,
    activity,
    current,
    workflow,
)

URL = os.environ["DATABASE_URL"]
TABLES = """
    SELECT pg_advisory_xact_lock(hashtext('shop tables'));  -- replicas may start together
    CREATE TABLE IF NOT EXISTS orders (id text PRIMARY KEY, total bigint NOT NULL, parcel text);
    CREATE TABLE IF NOT EXISTS payments (key text PRIMARY KEY, order_id text, amount bigint);
"""


@activity(retry=Retry(attempts=10))
def charge(order_id: str, total: int) -> None:
    """The table stands for a bank. A charge that is cut short runs again, with the same key."""
    with psycopg.connect(URL) as bank:
        bank.execute(
            "INSERT INTO payments VALUES (%s, %s, %s) ON CONFLICT DO NOTHING",
            [current().idempotency_key, order_id, total],
        )
    time.sleep(0.05)  # the bank has the money, and its answer is on the way


@activity(retry=Retry(attempts=10))
def ship(order_id: str) -> str:
    parcel = f"parcel-{order_id}"
    with psycopg.connect(URL) as database:
        database.execute("UPDATE orders SET parcel = %s WHERE id = %s", [parcel, order_id])
    return parcel


@workflow
def fulfil(order_id: str, total: int) -> str:
    charge(order_id, total)
    return ship(order_id)


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    with psycopg.connect(URL) as database:
        database.execute(TABLES)
    app.state.system = ActorSystem(PostgresStore(URL, lease=3), [fulfil], workers=2)
    yield
    await app.state.system.aio.close()


app = FastAPI(lifespan=lifespan)


@app.exception_handler(StorageError)
@app.exception_handler(psycopg.OperationalError)
async def ask_to_repeat(request: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": "the database is out of reach; repeat the request"}, 503)


@app.put("/orders/{order_id}", status_code=202)
async def place(order_id: int, total: Annotated[int, Body(embed=True, gt=0, lt=10**9)]) -> None:
    """The order's row and its run commit together, and a repeated request places no second one."""
    id = f"order-{order_id}"
    async with await psycopg.AsyncConnection.connect(URL) as database:
        await database.execute(
            "INSERT INTO orders VALUES (%s, %s) ON CONFLICT DO NOTHING", [id, total]
        )
        placed = await database.execute("SELECT total FROM orders WHERE id = %s", [id])
        if await placed.fetchone() != (total,):
            raise HTTPException(409, "that order has another total")
        await app.state.system.aio.start(fulfil.bind(id, total), id=id, within=database)


@app.get("/orders/{order_id}")
async def show(order_id: int, wait: Annotated[float, Query(ge=0, le=60)] = 0) -> dict[str, Any]:
    """Any replica answers for any order."""
    try:
        run = await app.state.system.aio.run(f"order-{order_id}")
    except RunNotFound:
        raise HTTPException(404, "there is no such order") from None
    with contextlib.suppress(TimeoutError):
        await run.aio.wait(timeout=wait)
    status = await run.aio.status()
    parcel = await run.aio.result() if status is RunStatus.COMPLETED else None
    return {"status": status, "parcel": parcel}
