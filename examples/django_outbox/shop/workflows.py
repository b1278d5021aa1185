"""Steps that use the ORM."""

import contextlib
from collections.abc import Iterator

from django.db import close_old_connections

from perdure import Context, Workflow
from shop.models import Invoice, Order

fulfil = Workflow("fulfil")


@fulfil.step
def invoice(ctx: Context) -> int:
    # The database and the workflow commit apart, so this may run twice. The key makes that safe.
    return Invoice.objects.get_or_create(key=ctx.idempotency_key, order_id=ctx.input)[0].pk


@fulfil.step(after=[invoice])
def confirm(ctx: Context) -> None:
    Order.objects.filter(pk=ctx.input).update(confirmed=True)


@contextlib.contextmanager
def fresh_connections(ctx: Context) -> Iterator[None]:
    """What Django does around each request, for each step."""
    close_old_connections()
    try:
        yield
    finally:
        close_old_connections()
