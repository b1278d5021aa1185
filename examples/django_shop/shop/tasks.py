from perdure import activity, current
from shop.models import Invoice, Order

try:
    from django.tasks import task
except ImportError:  # before Django 6
    from django_tasks import task

NEEDS_APPROVAL_FROM = 1000


@task(queue_name="mail")
async def acknowledge(order_id: int) -> None:
    """An ordinary task. A real shop would send an email here."""
    await Order.objects.filter(pk=order_id).aupdate(acknowledged=True)


@task(priority=10)
def fulfil(order_id: int, total: int) -> int:
    """A durable task: after a crash or a wait it runs again, but its finished activities do not."""
    number = invoice(order_id)
    if total >= NEEDS_APPROVAL_FROM:
        current().wait("approval")  # holds no worker, for as long as it takes
    confirm(order_id)
    return number


@activity
def invoice(order_id: int) -> int:
    # A crash just after this write would repeat it. The key makes that safe.
    return Invoice.objects.get_or_create(key=current().idempotency_key, order_id=order_id)[0].pk


@activity
def confirm(order_id: int) -> None:
    Order.objects.filter(pk=order_id).update(confirmed=True)
