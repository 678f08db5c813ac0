"""Reads one key as two tenants of django-tenants: REDIS POSTGRES."""

import asyncio
import sys
from urllib.parse import urlsplit

import django
from asgiref.sync import sync_to_async
from django.conf import settings
from django.db import connection

from tiered import Cache
from tiered.contrib.django import Invalidator

redis, url = sys.argv[1], urlsplit(sys.argv[2])
login = {"HOST": url.hostname, "PORT": url.port, "USER": url.username, "PASSWORD": url.password}
backend = {"ENGINE": "django_tenants.postgresql_backend", "NAME": url.path[1:]}
settings.configure(
    DATABASES={"default": backend | login}, INSTALLED_APPS=["django.contrib.contenttypes"]
)
django.setup()
for name in ("north", "south"):
    with connection.cursor() as cursor:
        cursor.execute(f"CREATE SCHEMA {name}; CREATE TABLE {name}.sign AS SELECT '{name}' AS text")

cache = Cache(redis, redis_timeout=60)
Invalidator(cache)
loads = []


def load(_):
    with connection.cursor() as cursor:
        loads.append(cursor.execute("SELECT text FROM sign").fetchone()[0])
    return loads[-1]


def read(tenant):
    connection.set_schema(tenant)
    return cache.namespace("signs").get_or_load(1, load)


async def view(tenant):
    await sync_to_async(lambda: connection.set_schema(tenant))()
    return await cache.namespace("signs").aget_or_load(1, sync_to_async(load))


print(*map(read, ["north", "south", "north", "south", "north"]), f"| {len(loads)} loads", end=" ")


def chosen_inside(tenant):
    from django_tenants.utils import schema_context  # It needs the settings.

    def load_as(_):
        with schema_context(tenant):
            return load(_)

    connection.set_schema("north")
    return cache.namespace("signs").get_or_load(2, load_as)


print("| inside", *map(chosen_inside, ["north", "north", "south"]), end=" ")
print("| async", *(asyncio.run(view(tenant)) for tenant in ("south", "north")))
