"""What watching costs a Django site, in CPU. Each side has a process of its own."""

import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from benchmarks.harness import timing
from benchmarks.harness.bench import Bench
from benchmarks.harness.figures import Figure, Within
from benchmarks.harness.remote import Remote
from tests.postgres import PostgresServer

# With the most that each may cost, as a multiple of the same work without tiered.
WORK = {
    "a list of 249 untracked rows": 1.05,
    "a get of one untracked row": 1.05,
    "a tracked save()": 1.3,
    "a tracked filter(fk=...).update()": 1.3,
}


def cost(bench: Bench) -> Iterator[Figure]:
    postgres = bench.resources.enter_context(PostgresServer())
    sites = {
        url: bench.resources.enter_context(Remote(_Site, database_of(postgres), url))
        for url in (bench.server.url, None)
    }
    for work, most in WORK.items():
        calls = {
            url: partial(site.call, "time", work, bench.round_seconds)
            for url, site in sites.items()
        }
        watched, plain = timing.medians(bench.rounds, calls).values()
        note = f"{watched * 1e6:.0f} µs of CPU against {plain * 1e6:.0f} µs, on PostgreSQL."
        yield Figure(
            f"Django: {work}", "x", {"tiered": watched / plain}, [Within(high=most)], [note]
        )


def database_of(postgres: PostgresServer) -> dict[str, Any]:
    login = {"USER": postgres.user, "PASSWORD": postgres.password}
    where = {"HOST": postgres.host, "PORT": postgres.port, "NAME": postgres.create_database()}
    return {"ENGINE": "django.db.backends.postgresql", **login, **where}


class _Site:
    def __init__(self, database: dict[str, Any], url: str | None) -> None:
        import django
        from django.conf import settings

        from benchmarks import orm_site

        app = orm_site.Shop(orm_site.__name__, sys.modules[orm_site.__name__])
        settings.configure(DATABASES={"default": database}, INSTALLED_APPS=[app])
        django.setup()
        product, country = orm_site.make_products(), orm_site.make_countries()
        if url:
            orm_site.Invalidator(orm_site.Cache(url)).track(product)
        saved = product.objects.get(pk=1)
        works: list[Callable[[int], object]] = [
            lambda n: list(country.objects.all()),
            lambda n: country.objects.get(pk=n % 249 + 1),
            lambda n: (setattr(saved, "price", n), saved.save()),
            lambda n: product.objects.filter(shelf_id=n % 50 + 1).update(price=n),
        ]
        self._works = dict(zip(WORK, works, strict=True))

    def time(self, work: str, seconds: float) -> float:
        """The CPU of all threads, so that of hearing its own invalidations too."""
        function, calls, start = self._works[work], 0, time.process_time()
        while (took := time.process_time() - start) < seconds:
            function(calls := calls + 1)
        return took / calls
