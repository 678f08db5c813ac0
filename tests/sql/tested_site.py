"""Reads one cached value before, in and after a test run: REDIS DATABASE."""

import sys

import django
from django.conf import settings
from django.core.management import call_command
from django.test.utils import setup_databases, teardown_databases

from tiered import Cache
from tiered.contrib.django import Invalidator

database = {"ENGINE": "django.db.backends.sqlite3", "NAME": sys.argv[2]}
settings.configure(
    DATABASES={"default": database | {"TEST": {"NAME": f"{sys.argv[2]}.copy"}}},
    INSTALLED_APPS=["django.contrib.contenttypes", "django.contrib.auth"],
)
django.setup()
call_command("migrate", verbosity=0)
groups = django.apps.apps.get_model("auth.Group").objects
groups.create(name="real")
cache = Cache(sys.argv[1], redis_timeout=60)
Invalidator(cache).track("auth")


@cache.cached
def names():
    return list(groups.values_list("name", flat=True))


before = names()
made = setup_databases(0, False)
during = names()
groups.create(name="test")
names()
teardown_databases(made, 0)
print(before, during, names())
