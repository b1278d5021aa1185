from django.db import transaction
from django.forms import modelform_factory
from django.http import HttpRequest, JsonResponse
from django.urls import path
from django.views.decorators.http import require_POST

from shop.models import Order
from shop.outbox import start_on_commit
from shop.workflows import fulfil

OrderForm = modelform_factory(Order, fields=["email", "total"])


@require_POST
@transaction.atomic
def place_order(request: HttpRequest) -> JsonResponse:
    form = OrderForm(request.POST)
    if not form.is_valid():
        return JsonResponse(form.errors, status=400)
    order = form.save()
    start_on_commit(fulfil, order.pk)
    return JsonResponse({"order": order.pk}, status=202)


urlpatterns = [path("orders", place_order)]
