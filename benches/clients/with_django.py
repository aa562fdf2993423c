"""Django's bulk methods."""

import os
import sys
from typing import Any

import django
from django.conf import settings
from django.contrib.postgres.fields import ArrayField
from django.db import models

from orders import BATCH_SIZE, read, timed

settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", "NAME": os.environ["PGDATABASE"]}})
django.setup()


class StatusField(models.Field):
    def db_type(self, connection: Any) -> str:
        return "status"


class Order(models.Model):
    id: Any = models.BigAutoField(primary_key=True)
    account_id: Any = models.BigIntegerField()
    reference: Any = models.CharField(max_length=40, unique=True)
    email: Any = models.TextField()
    status: Any = StatusField()
    amount: Any = models.DecimalField(max_digits=12, decimal_places=2)
    tags: Any = ArrayField(models.TextField())
    payload: Any = models.JSONField()
    created_at: Any = models.DateTimeField()
    objects = models.Manager["Order"]()

    class Meta:
        app_label = "shop"
        db_table = "orders"


def create() -> None:
    orders = [Order(**row) for row in read()]
    with timed():
        Order.objects.bulk_create(orders, BATCH_SIZE)


def upsert() -> None:
    orders = [Order(**row) for row in read("overlapping")]
    with timed():
        Order.objects.bulk_create(
            orders, BATCH_SIZE, update_conflicts=True, unique_fields=["reference"], update_fields=["status", "amount"]
        )


def update() -> None:
    orders = [Order(id=number, **row) for number, row in enumerate(read(), 1)]
    with timed():
        Order.objects.bulk_update(orders, ["status", "amount"], BATCH_SIZE)


{"create": create, "upsert": upsert, "update": update}[sys.argv[1]]()
