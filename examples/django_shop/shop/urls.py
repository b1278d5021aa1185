from django.db import transaction
from django.forms import modelform_factory
from django.http import HttpRequest, JsonResponse
from django.shortcuts import get_object_or_404
from django.urls import path
from django.views.decorators.http import require_GET, require_POST

from perdure import RunEnded, RunNotFound
from shop.models import Order
from shop.tasks import acknowledge, fulfil

OrderForm = modelform_factory(Order, fields=["email", "total"])


@require_POST
@transaction.atomic
def place_order(request: HttpRequest) -> JsonResponse:
    form = OrderForm(request.POST)
    if not form.is_valid():
        return JsonResponse(form.errors, status=400)
    order = form.save()
    # The order and its tasks commit together, or not at all.
    acknowledge.enqueue(order.pk)
    order.task_id = fulfil.enqueue(order.pk, order.total).id
    order.save()
    return JsonResponse({"order": order.pk}, status=202)


@require_GET
def show_order(request: HttpRequest, pk: int) -> JsonResponse:
    result = fulfil.get_result(get_object_or_404(Order, pk=pk).task_id)
    invoice = result.return_value if result.status == "SUCCESSFUL" else None
    return JsonResponse({"status": result.status, "invoice": invoice})


@require_POST
def approve_order(request: HttpRequest, pk: int) -> JsonResponse:
    order = get_object_or_404(Order, pk=pk)
    try:
        fulfil.get_backend().client.run(order.task_id).send("approval", id="approval")
    except (RunEnded, RunNotFound):
        return JsonResponse({"error": "the order is not under way"}, status=409)
    return JsonResponse({"order": pk}, status=202)


urlpatterns = [
    path("orders", place_order),
    path("orders/<int:pk>", show_order),
    path("orders/<int:pk>/approval", approve_order),
]
