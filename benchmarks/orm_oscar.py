"""django-oscar's product and list pages on PostgreSQL, with a share of writes between them.

Each contender has a process and a database of its own, and plays the same seeded requests. It is
set up by its settings alone, to cache all of the shop's tables.
"""

import hashlib
import random
import re
import time
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from benchmarks.harness.bench import Bench
from benchmarks.harness.figures import Table
from benchmarks.harness.remote import Remote
from benchmarks.orm_cost import database_of
from tests.postgres import PostgresServer

APPS = ["catalogue", "partner", "offer", "reviews", "address", "sites", "flatpages", "voucher"]
CONTENDERS = ["no cache", "tiered", "django-cacheops", "django-cachalot"]
PRODUCTS, CATEGORIES = 100, 10
WRITE_SHARES = (0.05, 0.2)
# A page's CSRF token, and the minute in which it was rendered.
_VARYING = re.compile(rb'value="\w{64}"|<meta name="created"[^>]*>')
urlpatterns: list[Any] = []


def oscar(bench: Bench) -> Iterator[Table]:
    postgres = bench.resources.enter_context(PostgresServer())
    # New statistics would change the order of unsorted queries, in each database at another time.
    with postgres.connect(autocommit=True) as connection:
        connection.execute("ALTER SYSTEM SET autovacuum = off")
        connection.execute("SELECT pg_reload_conf()")
    server = bench.server.url.rpartition("/")[0]
    shops = {
        name: bench.resources.enter_context(
            Remote(_Shop, name, database_of(postgres), f"{server}/{n}")
        )
        for n, name in enumerate(CONTENDERS)
    }
    for shop in shops.values():
        shop.call("warm")
    for share in WRITE_SHARES:
        runs: dict[str, list[Any]] = {name: [] for name in shops}
        for seed in range(bench.rounds):
            for name, shop in shops.items():
                runs[name] += shop.call("play", share, seed)
        rows = []
        for name, steps in runs.items():
            pages = [step for step in steps if step[0]]
            wrong = sum(a[0] != b[0] for a, b in zip(steps, runs["no cache"], strict=True))
            rows.append(
                {
                    "contender": name,
                    "queries a page": f"{sum(step[1] for step in pages) / len(pages):.2f}",
                    "CPU a request": f"{sum(step[2] for step in steps) / len(steps) * 1e3:.1f} ms",
                    "pages that differ": f"{wrong} of {len(pages)}",
                }
            )
        yield Table(f"django-oscar with {share:.0%} writes", rows)


def _settings(name: str, url: str) -> dict[str, Any]:
    import oscar
    from oscar import defaults

    app = {
        "tiered": "tiered.contrib.django",
        "django-cacheops": "cacheops",
        "django-cachalot": "cachalot",
    }
    backend = "django.core.cache.backends.redis.RedisCache"
    processors = [
        "django.template.context_processors.request",
        "oscar.core.context_processors.metadata",
    ]
    processors += [
        "django.contrib.auth.context_processors.auth",
        "oscar.apps.search.context_processors.search_form",
    ]
    middleware = (
        "sessions.middleware.Session auth.middleware.Authentication messages.middleware.Message"
    )
    return {
        **{key: value for key, value in vars(defaults).items() if key.isupper()},
        "INSTALLED_APPS": [*oscar.INSTALLED_APPS, "sorl.thumbnail", *filter(None, [app.get(name)])],
        "CACHES": {
            "default": {
                "BACKEND": f"{app[name]}.CacheBackend" if name == "tiered" else backend,
                "LOCATION": url,
            }
        },
        "TIERED": {"queries": APPS, "ttl": "1h"},
        "CACHEOPS": {f"{label}.*": {"ops": "all", "timeout": 3600} for label in APPS},
        "CACHEOPS_REDIS": url,
        "MIDDLEWARE": [
            *(f"django.contrib.{each}Middleware" for each in middleware.split()),
            "oscar.apps.basket.middleware.BasketMiddleware",
        ],
        "TEMPLATES": [
            {
                "BACKEND": "django.template.backends.django.DjangoTemplates",
                "APP_DIRS": True,
                "OPTIONS": {"context_processors": processors},
            }
        ],
        "HAYSTACK_CONNECTIONS": {
            "default": {"ENGINE": "haystack.backends.simple_backend.SimpleEngine"}
        },
        "MEDIA_ROOT": Path(oscar.__file__).parent / "static/oscar/img",
        "THUMBNAIL_DUMMY": True,
        "ROOT_URLCONF": __name__,
        "ALLOWED_HOSTS": ["testserver"],
        "STATIC_URL": "/static/",
        "SECRET_KEY": "for the benchmark",
        "SITE_ID": 1,
    }


class _Shop:
    def __init__(self, name: str, database: dict[str, Any], url: str) -> None:
        import django
        from django.conf import settings

        settings.configure(
            DATABASES={"default": database | {"CONN_MAX_AGE": None}}, **_settings(name, url)
        )
        django.setup()
        from django.apps import apps
        from django.core.management import call_command
        from django.test import Client
        from django.urls import include, path
        from oscar.apps.catalogue.categories import create_from_breadcrumbs
        from oscar.test.factories import create_product

        urlpatterns.append(path("", include(apps.get_app_config("oscar").urls[0])))
        settings.MIGRATION_MODULES = dict.fromkeys(apps.app_configs)
        call_command("migrate", run_syncdb=True, verbosity=0)
        categories = [create_from_breadcrumbs(f"Shop > Shelf {n}") for n in range(CATEGORIES)]
        products = []
        for n in range(PRODUCTS):
            details = {
                "upc": str(n),
                "partner_sku": str(n),
                "price": Decimal(n + 1),
                "num_in_stock": 9,
            }
            products.append(create_product(title=f"Product {n}", **details))
            products[-1].categories.add(categories[n % CATEGORIES])
        self._products = [each.get_absolute_url() for each in products]
        self._lists = [each.get_absolute_url() for each in categories]
        self._client, self._stock = Client(), apps.get_model("partner.StockRecord").objects

    def warm(self) -> None:
        for url in self._products + self._lists:
            self._get(url)

    def play(self, share: float, seed: int) -> list[tuple[str, int, float]]:
        """For each request: a digest of its page, or "" for a write, its queries and its CPU."""
        import psycopg

        chance, steps, queries = random.Random(f"{share} {seed}"), [], []
        weights, execute = (
            [1 / rank for rank in range(1, PRODUCTS + 1)],
            psycopg.ClientCursor.execute,
        )
        psycopg.ClientCursor.execute = lambda *given, **more: (
            queries.append(1) or execute(*given, **more)
        )
        for _ in range(20):
            (n,), page = chance.choices(range(PRODUCTS), weights), ""
            start, before = time.process_time(), len(queries)
            if chance.random() < share:
                record = self._stock.get(partner_sku=str(n))
                record.price = Decimal(chance.randrange(1, 100))
                record.save()
            else:
                page = self._get(
                    self._products[n] if chance.random() < 0.8 else self._lists[n % CATEGORIES]
                )
            steps.append((page, len(queries) - before, time.process_time() - start))
        psycopg.ClientCursor.execute = execute
        return steps

    def _get(self, url: str) -> str:
        self._client.cookies.clear()  # Each is a new visitor.
        response = self._client.get(url)
        assert response.status_code == 200, (url, response.status_code)
        return hashlib.md5(_VARYING.sub(b"", response.content)).hexdigest()
