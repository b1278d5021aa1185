from django.db import models


class Order(models.Model):
    email = models.EmailField()
    total = models.PositiveIntegerField()
    task_id = models.CharField(max_length=64)
    confirmed = models.BooleanField(default=False)
    acknowledged = models.BooleanField(default=False)


class Invoice(models.Model):
    order = models.ForeignKey(Order, models.CASCADE)
    key = models.CharField(max_length=128, unique=True)
