"""`cache_queries` and `TIERED`: queries are cached with no decorator."""

import asyncio
import contextlib
import random
from datetime import UTC, datetime

import alchemy_shop
import pytest
from alchemy_shop import Product, Review, async_twin
from django.apps import apps
from django.core.exceptions import ImproperlyConfigured
from django.db import connections, transaction
from django.db.models import CharField, Count, F, Max, Q, Sum
from django.db.models.functions import Now, Random
from django.test.utils import CaptureQueriesContext, override_settings
from sql_fleet import elsewhere
from sqlalchemy import func, select
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session, selectinload
from stores import on

from tiered.contrib import django, sqlalchemy


def hits(cache):
    return sum(each.local_hits for each in cache.stats().namespaces.values())


@pytest.fixture
def asked(fleet, shop, alias):
    """Whether a read goes to the database after a write, once it has been cached."""

    def asked(read, write=bool):
        expected = read()
        write()
        with CaptureQueriesContext(connections[alias]) as queries:
            got = read()
        assert write is not bool or got == expected
        return bool(queries)

    with django.Invalidator(fleet.here, using=alias) as invalidator:
        invalidator.cache_queries("django_shop", exclude=shop.Stock)
        yield asked


def test_which_of_djangos_queries_are_cached(shop, alias, asked, monkeypatch):
    products = shop.Product.objects
    products.get(id=1).labels.add(1)
    for read in (
        lambda: vars(products.get(slug="kettle")).keys(),
        lambda: list(products.values_list("slug", "specs")),
        lambda: (products.count(), products.exists(), products.filter(id=9).first()),
        lambda: products.distinct()[:5].aggregate(Sum("price")),
        lambda: list(products.values("category").annotate(n=Count("labels"))),
        lambda: [list(each.labels.all()) for each in products.prefetch_related("labels")],
        lambda: (products.get(id=1).category, products.select_related("label").get(id=1).label),
        lambda: list(products.filter(id__in=[])),
    ):
        assert not asked(read)
    for read in (
        lambda: len(products.annotate(now=Now())),
        lambda: len(products.order_by(Random())),
        lambda: products.filter(id__in=shop.Stock.objects.values("item")).count(),
        lambda: list(products.iterator()),
    ):
        assert asked(read)
    with transaction.atomic(alias):
        assert not asked(lambda: products.get(id=1))
        assert alias == "default" or asked(lambda: products.select_for_update().get(id=1))
    monkeypatch.setattr("tiered.contrib.django._results.MOST_ROWS", 1)
    assert asked(lambda: list(products.order_by("-id")))


@pytest.mark.parametrize("alias", ["postgres"], indirect=True)
def test_a_write_drops_only_what_it_can_change(shop, asked):
    products = shop.Product.objects
    kettle, teapot = products.order_by("id")

    def first_shelf():
        return [each.slug for each in products.filter(category=1).order_by("id")]

    def price():
        return products.values_list("price").get(id=1)

    assert not asked(first_shelf, teapot.save)
    assert not asked(first_shelf, lambda: products.create(category_id=2))
    assert not asked(price, lambda: products.update(slug="pot"))
    assert asked(first_shelf, kettle.save)
    assert asked(first_shelf, lambda: products.filter(id=2).update(category=1))
    assert asked(price, lambda: products.update(price=1))


def a_read(chance, shop):
    """One of many that are much alike, so that a queryset may be taken for another."""
    pick = chance.choice
    rows = pick([shop.Product, shop.Bargain, shop.Book]).objects.all()
    for _ in range(chance.randrange(3)):
        n, slug = pick([1, 2, 2**70]), pick(["kettle", "Kettle", "1"])
        one, other = chance.choices(
            [
                *(Q(id=n), Q(id__gte=n), Q(category=n), Q(labels=n), Q(category__id__lt=n)),
                *(Q(slug=slug), Q(slug__iexact=slug), Q(id__in={n, 3}), Q(id__in=[])),
                *(Q(label__isnull=n == 1), Q(price__range=(n, 10)), Q(price__gt=F("id"))),
            ],
            k=2,
        )
        rows = pick([rows.filter, rows.exclude])(pick([one, one | other, one & ~other]))
    rows = rows.order_by(*pick([["id"], ["-id"], ["labels", "id"], [F("id").desc()]]))
    rows = pick([rows, rows.reverse(), rows.distinct(), rows.defer("slug")])
    return pick(
        [
            lambda: [(type(each), each.id, each.get_deferred_fields()) for each in rows.all()],
            lambda: [(each.id, each.category) for each in rows.select_related("category")[:1]],
            lambda: list(rows.values_list("slug", "id")[1:]),
            lambda: list(rows.values("id", "slug")),
            lambda: list(rows.values("id").annotate(n=Count("labels"))),
            lambda: (rows.count(), rows.exists()),
            lambda: (rows.aggregate(n=Max("id")), rows.aggregate(n=Sum("id", filter=Q(id=2)))),
        ]
    )


@pytest.mark.parametrize("alias", ["default"], indirect=True)
def test_no_queryset_is_taken_for_another(fleet, shop, alias):
    shop.Book.objects.create(slug="Kettle").labels.add(1, 2)
    chance = random.Random(1)
    reads = [a_read(chance, shop) for _ in range(150)]

    def results():
        for read in reads:
            with contextlib.suppress(OverflowError):
                yield read()

    expected = list(results())
    with django.Invalidator(fleet.here, using=alias) as invalidator:
        invalidator.cache_queries("django_shop")
        assert list(results()) == list(results()) == expected
    assert hits(fleet.here) > 100


@pytest.mark.parametrize("alias", ["default"], indirect=True)
def test_a_field_that_looks_at_the_caller(shop, asked, monkeypatch):
    class OfTheTenant(CharField):
        def get_db_prep_value(self, value, connection, prepared=False):
            return value.format(tenant)

    monkeypatch.setattr(shop.Product._meta.get_field("slug"), "__class__", OfTheTenant)
    for tenant, id in [("kettle", 1), ("teapot", 2)] * 2:  # noqa: B007
        assert shop.Product.objects.get(slug="{}").id == id


@on("sqlalchemy-postgres")
def test_parameters_that_look_alike(store, fleet):
    class Masked(str):
        def __repr__(self):
            return "***"

    store.watch(fleet.here).cache_queries(store.everything)
    sql = "SELECT id FROM item WHERE sku = :sku"
    assert [store.sql(sql, {"sku": Masked(s)}) for s in ("kettle", "teapot")] == [[(1,)], [(2,)]]
    sql = "SELECT CAST(:at AS timestamptz) FROM item WHERE id = 1"
    for at in ("now", "tomorrow 10:00", datetime(2001, 1, 1, tzinfo=UTC)) * 2:
        store.sql(sql, {"at": at})
    assert hits(fleet.here) == 1


@on("sqlalchemy-postgres", "django-postgres", "django-mysql")
@pytest.mark.parametrize(
    "lock", ["SELECT 1 FROM shelf WHERE id = 1 FOR UPDATE", "UPDATE shelf SET sale = 1"]
)
def test_after_a_lock_a_transaction_sees_what_its_last_holder_wrote(store, fleet, lock):
    store.watch(fleet.here).cache_queries(store.everything)
    assert store.prices(id=1) == [10]
    store.outside("UPDATE item SET price = 11")  # Its invalidation is still on its way.
    with store.transaction():
        store.sql(lock)
        assert store.prices(id=1) == [11]
    assert (store.prices(id=1), hits(fleet.here)) == ([10], 1)


@on("sqlalchemy-postgres", "sqlalchemy-mysql")
def test_an_older_transaction_stores_unless_it_has_a_snapshot(store, fleet):
    store.watch(fleet.here).cache_queries(store.everything)
    with store.transaction():
        assert store.prices(id=2) == [10]
        store.outside("UPDATE item SET price = 11")
        elsewhere(fleet.here.invalidate_tags, "sql:item", "sql:item:*", "sql:item:*/*")
        assert store.prices(id=1) == [11 if store.vendor == "postgres" else 10]
    assert (store.prices(id=1), hits(fleet.here)) == ([11], store.vendor == "postgres")


@on("sqlalchemy-postgres")
def test_of_two_indexed_columns_the_one_with_its_own_index_narrows(store, fleet):
    store.outside("CREATE INDEX wide ON item (price, id)", "CREATE INDEX own ON item (tenant)")
    store.later("DROP INDEX wide", "DROP INDEX own")
    store.watch(fleet.here).cache_queries(store.everything)
    sql = "SELECT * FROM item WHERE price = 10 AND tenant = 'north' OFFSET 0"
    rows = store.sql(sql)
    store.save(7, sku="pot", price=10, tenant="south")
    before = hits(fleet.here)
    assert (store.sql(sql), hits(fleet.here)) == (rows, before + 1)
    store.update({"id": 1}, sku="urn")
    assert store.sql(sql) != rows


@on("django-postgres")
def test_the_holder_of_an_advisory_lock_sees_the_last_write(store, fleet):
    store.watch(fleet.here).cache_queries(store.everything)
    assert store.prices(id=1) == [10]
    store.outside("UPDATE item SET price = 11")
    store.sql("SELECT pg_advisory_lock(1)")
    try:
        assert store.prices(id=1) == [11]
    finally:
        store.sql("SELECT pg_advisory_unlock(1)")
        connections["postgres"].close()


@on("django-postgres")
def test_get_or_create_finds_the_row_that_beat_it(store, fleet):
    store.watch(fleet.here).cache_queries(store.everything)
    with contextlib.suppress(store.Item.DoesNotExist):
        store.Item.objects.get(sku="pot")
    store.outside("INSERT INTO item (id, sku) VALUES (7, 'pot')")
    item, created = store.Item.objects.get_or_create(sku="pot", defaults={"id": 8})
    assert (item.id, created) == (7, False)


@on("sqlalchemy", "django")
def test_a_transaction_reads_its_own_writes_and_keeps_them_to_itself(store, fleet):
    store.watch(fleet.here).cache_queries(store.everything)
    assert [store.prices(id=id) for id in (1, 2, 1, 2)] == [[10]] * 4
    with contextlib.suppress(KeyError), store.transaction():
        store.update({"id": 1}, price=11)
        assert store.prices(id=1) == [11]
        raise KeyError
    before = hits(fleet.here)
    assert (store.prices(id=1), hits(fleet.here)) == ([10], before + 1)


@on("sqlalchemy-postgres", "django-postgres", "sqlalchemy-mysql")
@pytest.mark.parametrize("level", ["REPEATABLE READ", "SERIALIZABLE"])
def test_a_snapshot_holds(store, fleet, level):
    invalidator = store.watch(fleet.here)
    invalidator.cache_queries(store.everything)
    assert store.prices(id=1) == [10]

    def reprice():
        store.outside("UPDATE item SET price = 11")
        fleet.here.invalidate_tags("sql:item", "sql:item:*", "sql:item:*/*")

    with store.transaction():
        store.sql(f"SET TRANSACTION ISOLATION LEVEL {level}")
        is_cached = (store.vendor, level) == ("mysql", "REPEATABLE READ")
        assert (store.prices(id=1), hits(fleet.here)) == ([10], is_cached)
        if (store.vendor, level) != ("mysql", "SERIALIZABLE"):  # There, its read holds a lock.
            elsewhere(reprice)
            assert store.prices(id=1) == store.prices(id=2) == [10]


@on("django-postgres", "sqlalchemy-postgres")
def test_an_error_is_the_callers_own(store, fleet):
    store.watch(fleet.here).cache_queries(store.everything)
    store.outside("CREATE ROLE nobody")
    store.later("DROP ROLE nobody")
    assert store.prices() == store.prices() == [10, 10]
    with pytest.raises(Exception, match="permission denied"), store.transaction():
        store.sql("SET LOCAL ROLE nobody")
        store.prices()


def test_cached_instances_belong_to_their_session(fleet, engine):
    query = select(Product).options(selectinload(Product.reviews)).order_by(Product.id)
    with sqlalchemy.Invalidator(fleet.here, engine) as invalidator:
        invalidator.cache_queries(alchemy_shop.Base, ttl="1h")
        for _ in range(2):
            with Session(engine) as session:
                kettle, _ = session.scalars(query)
                assert (kettle in session, kettle.reviews, kettle.labels) == (True, [], [])
                assert session.get(Product, 1) is kettle
        assert hits(fleet.here) == 3
        with Session(engine) as session, session.begin():
            kettle, _ = session.scalars(query)
            kettle.price, kettle.reviews = 11, [Review(id=7)]
        with Session(engine) as session:
            kettle, _ = session.scalars(query)
            assert (kettle.price, len(kettle.reviews)) == (11, 1)


@pytest.mark.parametrize("driver", ["twin", "asyncpg"])
def test_async_sessions(fleet, engine, driver):
    if driver == "asyncpg" and engine.name != "postgresql":
        driver = "twin"
    url = engine.url.set(drivername="postgresql+asyncpg")
    twin = async_twin(engine) if driver == "twin" else create_async_engine(url)

    async def read():
        async with AsyncSession(twin) as session:
            return (await session.get(Product, 1)).price, await session.scalar(
                select(func.sum(Product.price))
            )

    async def main():
        assert [await read(), *await asyncio.gather(read(), read())] == [(10, 20)] * 3
        assert hits(fleet.here) == 4
        async with AsyncSession(twin) as session, session.begin():
            (await session.get(Product, 1)).price = 11
        assert await asyncio.gather(read(), read()) == [(11, 21)] * 2
        await twin.dispose()

    with sqlalchemy.Invalidator(fleet.here, twin) as invalidator:
        invalidator.cache_queries(alchemy_shop.Base)
        asyncio.run(main())


@pytest.mark.parametrize("alias", ["default"], indirect=True)
def test_the_setting(shop, lasting_server, monkeypatch):
    app = apps.get_app_config("tiered")
    backend = {"BACKEND": "tiered.contrib.django.CacheBackend", "LOCATION": lasting_server.url}

    def set_up(options, backend=backend):
        monkeypatch.setattr(app, "invalidator", None)
        with override_settings(CACHES={"default": backend}, TIERED=options):
            app.ready()
        return app.invalidator

    for message, mistake in {
        "no key 'querys'. Did you mean 'queries'": lambda: set_up({"querys": []}),
        "cannot track 'shop'": lambda: set_up({"queries": ["shop"]}),
        "BACKEND of CACHES": lambda: set_up({"alias": "other"}),
    }.items():
        with pytest.raises(ImproperlyConfigured, match=message):
            mistake()
    with set_up(
        {"queries": ["django_shop"], "exclude": ["django_shop.Label"], "ttl": "1h"}
    ) as made:
        made.cache.namespace("warm").get_or_load(1, str)
        for model in (shop.Product, shop.Label) * 2:
            model.objects.count()
        assert hits(made.cache) == 1
    made.cache.close()
