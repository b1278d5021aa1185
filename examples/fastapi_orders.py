"""An order service: large orders wait for approval, and an account can be deleted.

uvicorn --app-dir examples fastapi_orders:app --workers 4

curl -X PUT    localhost:8000/accounts/acme/orders/1 --json '{"total": 5000}'
curl -X POST   localhost:8000/accounts/acme/orders/1/approval --json '{"approved": true}'
curl           localhost:8000/accounts/acme/orders/1?wait=5
curl -X DELETE localhost:8000/accounts/acme

It has no authentication. A real service takes the account from the caller's credentials.
"""

import contextlib
import os
from collections.abc import AsyncIterator
from functools import partial
from typing import Annotated, Any

from fastapi import Body, Depends, FastAPI, Query, Request
from fastapi.responses import JSONResponse

import perdure
from perdure import ActorSystem, Cancel, Context, Run, RunStatus, Skip, Workflow

APPROVAL_ABOVE = 1_000
STATUS_OF_ERROR = {
    perdure.RunNotFound: 404,
    perdure.RunConflict: 409,
    perdure.RunEnded: 409,
    ValueError: 422,  # such as an id that is too long
    perdure.AccountLocked: 423,
    perdure.StorageError: 503,  # not known to have happened, and safe to repeat
}

orders = Workflow("orders")


@orders.step
def approve(ctx: Context) -> Skip | Cancel | None:
    if ctx.input["total"] <= APPROVAL_ABOVE:
        return Skip("a small order needs no approval")
    return None if ctx.wait("approval") else Cancel("the order was not approved")


@orders.step(after=[approve])
def invoice(ctx: Context) -> int:
    """Number the account's invoices with no gap and no repeat, whatever crashes."""
    number = int(ctx.kv.get("invoices") or 0) + 1
    ctx.effects.put("invoices", str(number))
    return number


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    # Every server process opens the directory. One runs the steps, and the others stand by.
    app.state.system = ActorSystem(os.environ.get("PERDURE_DIR", "state"), [orders])
    yield
    await app.state.system.aio.close()


app = FastAPI(lifespan=lifespan)


async def refuse(status: int, request: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, status)


for kind, status in STATUS_OF_ERROR.items():
    app.add_exception_handler(kind, partial(refuse, status))


async def find_order(account: str, order: str) -> Run[int]:
    return await app.state.system.aio.run(f"{account}/{order}", account=account)


Order = Annotated[Run[int], Depends(find_order)]


@app.put("/accounts/{account}/orders/{order}", status_code=202)
async def place(account: str, order: str, total: Annotated[int, Body(embed=True, gt=0)]) -> None:
    """The order is on disk when this answers, and a repeated request places no second one."""
    run_id = f"{account}/{order}"
    await app.state.system.aio.start(orders, {"total": total}, id=run_id, account=account)


@app.get("/accounts/{account}/orders/{order}")
async def show(run: Order, wait: Annotated[float, Query(ge=0, le=60)] = 0) -> dict[str, Any]:
    with contextlib.suppress(TimeoutError):
        await run.aio.wait(timeout=wait)
    status = await run.aio.status()
    number = await run.aio.result() if status is RunStatus.COMPLETED else None
    return {"status": status, "invoice": number}


@app.post("/accounts/{account}/orders/{order}/approval", status_code=204)
async def decide(run: Order, approved: Annotated[bool, Body(embed=True)]) -> None:
    await run.aio.send("approval", approved, id="approval")  # the first decision stands


@app.delete("/accounts/{account}")
async def delete_account(account: str) -> dict[str, int]:
    job = await app.state.system.aio.purge(account, reason="the customer asked")
    return {"orders_erased": (await job.aio.result()).runs_erased}
