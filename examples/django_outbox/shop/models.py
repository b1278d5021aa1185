import uuid

from django.db import models


class Order(models.Model):
    email = models.EmailField()
    total = models.PositiveIntegerField()
    confirmed = models.BooleanField(default=False)


class Invoice(models.Model):
    order = models.ForeignKey(Order, models.CASCADE)
    key = models.CharField(max_length=128, unique=True)


class Outbox(models.Model):
    """A run that must start. The row commits with the data that it is about."""

    run_id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    workflow = models.CharField(max_length=128)
    input = models.JSONField()
