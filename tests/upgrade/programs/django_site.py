"""A site with an outbox. The evaluator gives it `url` and `database`."""

import uuid

import django
from django.conf import settings
from django.core.management import call_command
from django.db import connection, models
from django.test.utils import isolate_apps

from tiered import Cache
from tiered.contrib.django import Invalidator

if not settings.configured:  # Once a process, which runs this program several times.
    settings.configure(
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3"}},
        INSTALLED_APPS=["tiered.contrib.django"],
        SECRET_KEY="the same in both releases",
    )
    django.setup()
connection.settings_dict["NAME"] = globals()["database"]
call_command("migrate", verbosity=0)
with connection.cursor() as cursor:
    cursor.execute("CREATE TABLE IF NOT EXISTS shop_product (id INTEGER PRIMARY KEY)")

with isolate_apps():

    class Product(models.Model):
        id = models.IntegerField(primary_key=True)

        class Meta:
            app_label = "shop"


cache = Cache(globals()["url"], redis_timeout=10)
invalidator = Invalidator(cache, outbox=True, relay_every="20ms")
invalidator.track(Product, cache.namespace("items"), key="id", tags=lambda id: [("page", id)])
invalidator.track(Product, cache.namespace("lists"))

backend = None
if globals().get("with_backend"):
    from tiered.contrib.django import CacheBackend  # Since 0.2.0.

    # All backends with equal options share a node, so each run names a client of its own.
    options = {"redis_timeout": 10, "client_name": uuid.uuid4().hex}
    backend = CacheBackend(globals()["url"], {"OPTIONS": options})


def insert(id):
    Product.objects.create(id=id)


def close():
    invalidator.close()
    cache.close()
    if backend:
        backend.tiered.close()
    connection.close()
