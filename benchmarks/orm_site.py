"""One contender of `orm`, with its own Django and database."""

import sys
from collections.abc import Callable
from time import perf_counter
from typing import Any

import django
from django.apps import AppConfig
from django.conf import settings
from django.core.management import call_command
from django.db import connection, models

from benchmarks.harness.bench import Invalid
from tiered import Cache
from tiered.contrib.django import Invalidator

SHELVES, A_SHELF = 50, 20
KEYS = range(1, SHELVES + 1)


class Shop(AppConfig):
    path = "."
    label = "shop"


def _configure(name: str, url: str, prefix: str) -> None:
    app = {"django-cacheops": "cacheops", "django-cachalot": "cachalot"}.get(name)
    backend = "django.core.cache.backends.redis.RedisCache"
    settings.configure(
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}},
        INSTALLED_APPS=[Shop(__name__, sys.modules[__name__]), app or "tiered.contrib.django"],
        CACHES={"default": {"BACKEND": backend, "LOCATION": url, "KEY_PREFIX": prefix}},
        CACHEOPS_REDIS=url,
        CACHEOPS={"shop.*": {"ops": "all", "timeout": 3600}},
    )
    django.setup()


def make_products() -> Any:
    class Shelf(models.Model):
        room = models.IntegerField()

    class Product(models.Model):
        shelf = models.ForeignKey(Shelf, models.CASCADE)
        name = models.CharField(max_length=40)
        price = models.IntegerField()
        added = models.DateTimeField(auto_now_add=True)

    with connection.schema_editor() as editor:
        editor.create_model(Shelf)
        editor.create_model(Product)
    Shelf.objects.bulk_create(Shelf(id=id, room=id) for id in KEYS)
    Product.objects.bulk_create(
        Product(shelf_id=id, name=f"product {n}", price=n) for id in KEYS for n in range(A_SHELF)
    )
    return Product


def make_countries() -> Any:
    class Country(models.Model):
        code = models.CharField(max_length=2)
        name = models.CharField(max_length=80)
        ships = models.BooleanField(default=False)

    with connection.schema_editor() as editor:
        editor.create_model(Country)
    Country.objects.bulk_create(Country(code="xx", name=f"country {n}") for n in range(249))
    return Country


class Site:
    def __init__(self, name: str, url: str, prefix: str) -> None:
        _configure(name, url, prefix)
        call_command("migrate", verbosity=0)
        product = make_products()
        self._name = name
        self._reads: dict[str, Callable[[int], Any]] = {
            "row": lambda id: product.objects.get(pk=id),
            "shelf": lambda id: list(product.objects.filter(shelf_id=id)),
            "count": lambda id: product.objects.filter(shelf__room=id).count(),
        }
        if name == "tiered, cache_queries":
            Invalidator(Cache(url, prefix=prefix)).cache_queries("shop")
        elif name.startswith("tiered"):
            self._cache = cache = Cache(url, prefix=prefix)
            outbox = name.endswith(("outbox", "triggers"))
            invalidator = Invalidator(cache, outbox=outbox, relay_every="1h")
            invalidator.track("shop")
            if "rule" in name:
                invalidator.track(product, cache.namespace("names"), key="name")
            if "triggers" in name:
                invalidator.install_triggers()
            tiers = {"tiers": "redis"} if "Redis" in name else {}
            self._reads = {
                read: cache.namespace(read, **tiers).cached(function)
                for read, function in self._reads.items()
            }
        self._product = product.objects.get(pk=SHELVES + 1)

    def follows_a_save(self) -> bool:
        product = self._reads["row"](1)
        product.price = -1
        product.save()
        return self._reads["row"](1).price == self._reads["shelf"](1)[0].price == -1

    def read(self, read: str, seconds: float) -> float:
        function = self._reads[read]
        for key in (*KEYS, *KEYS):
            function(key)
        if self._name != "no cache" and self._traced(lambda: list(map(function, KEYS))):
            raise Invalid(f"{self._name} was to answer without the database")
        return _timed(function, seconds)

    def save(self, seconds: float) -> float:
        return _timed(self._save, seconds)

    def statements(self) -> str:
        self._save(0)
        # SQLite traces a statement again for each step of its triggers.
        statements = dict.fromkeys(self._traced(lambda: self._save(1)))
        return ", ".join(sql.split()[0] for sql in statements)

    def _save(self, price: int) -> None:
        self._product.price = price
        self._product.save()

    def _traced(self, action: Callable[[], object]) -> list[str]:
        statements: list[str] = []
        connection.connection.set_trace_callback(statements.append)
        action()
        connection.connection.set_trace_callback(None)
        return statements


def _timed(function: Callable[[int], object], seconds: float) -> float:
    calls, start = 0, perf_counter()
    while (took := perf_counter() - start) < seconds:
        for key in KEYS:
            function(key)
        calls += len(KEYS)
    return took / calls
