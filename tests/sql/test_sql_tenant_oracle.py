"""Loaders that choose their own tenant, in random calls on two nodes: each must get its own rows.

Each *way* is a program. It is given the `Site`, and returns a loader. A way that names the tenant
for every caller must always be right. One that does so only for acme must be right from acme's
first load on, since until then nothing tells it from a program with no tenants.
"""

import contextlib
import random
from types import SimpleNamespace

import django_shop
import psycopg
import pytest
from django.db import connections, router
from sqlalchemy import create_engine, event, select, text
from sqlalchemy.orm import Session, sessionmaker
from sqlalchemy.pool import NullPool
from stores import Shelf
from support import eventually

from tiered.contrib import django, sqlalchemy

# A global, like a request's context variable: no call shows it to tiered.
NOW = SimpleNamespace(tenant="public", site=None, node=None)
SALE = select(Shelf.sale)
TABLE = "CREATE TABLE {}shelf AS SELECT 1 AS id, {} AS sale"
IN_NEPAL = "SET LOCAL TIME ZONE 'Asia/Kathmandu'"
NEW_YEAR = "SELECT CAST(timestamptz '2020-01-01 00:00Z' AS text) FROM shelf"


def is_acme():
    return NOW.tenant == "acme"


def check(fleet, load, *, always, seed):
    chance, nodes = random.Random(seed), [fleet.here, fleet.there]
    calls = [(node, "public", key) for node in nodes for key in (1, 1, 2)]
    calls += [(chance.choice(nodes), "acme", 1 if always else 3)]  # Only 3 is sure to be a miss.
    calls += [
        (chance.choice(nodes), each, chance.choice([1, 2, 3])) for each in ["acme", "public"] * 4
    ]
    answers = {}
    for NOW.node, NOW.tenant, key in calls:
        answers[NOW.tenant] = load(key)
        assert NOW.node.namespace("sales").get_or_load(key, load) == answers[NOW.tenant], calls
        eventually(lambda: not NOW.node.health().pending)
        assert all(each.catch_up() for each in nodes)
    assert answers["public"] != answers["acme"]


class Site(contextlib.ExitStack):
    """SQLAlchemy's engines for two databases, whose one shelf has a sale of 1 and of 7."""

    def __init__(self, fleet, urls):
        super().__init__()
        self.fleet, self.urls = fleet, urls
        self.engines = {tenant: self.engine(url) for tenant, url in urls.items()}
        self.main = self.engines["public"]

    def engine(self, url, **options):
        engine = create_engine(url, **options)
        self.callback(engine.dispose)
        return engine

    def connect(self):
        return psycopg.connect(self.urls[NOW.tenant].replace("+psycopg", ""))

    def watch(self, *engines):
        for cache in (self.fleet.here, self.fleet.there):
            self.enter_context(sqlalchemy.Invalidator(cache, *engines)).track(Shelf)

    def run(self, sql):
        with self.main.begin() as connection:
            connection.execute(text(sql))

    def add_a_schema(self):
        self.run("CREATE SCHEMA acme;" + TABLE.format("acme.", 7))
        self.callback(self.run, "DROP SCHEMA acme CASCADE")


def scalar(bind, query=SALE):
    with bind.connect() as connection:
        return connection.scalar(query)


def a_sessionmakers_bind(site):
    site.watch(*site.engines.values())
    sessions = sessionmaker(site.main)

    def load(_):
        with sessions(bind=NOW.site.engines[NOW.tenant]) as session:
            return session.scalar(SALE)

    return load


def an_engine_beside_the_default(site):
    site.watch(*site.engines.values())
    main = site.main
    return lambda _: scalar(NOW.site.engines["acme"] if is_acme() else main)


def a_bind_for_one_query(site):
    site.watch(*site.engines.values())
    session = Session(site.main)

    def load(_):
        with session:
            return session.scalar(SALE, bind_arguments={"bind": NOW.site.engines[NOW.tenant]})

    return load


def an_engine_beside_a_session(site):
    site.watch(*site.engines.values())
    session = Session(site.main)
    return lambda _: session and scalar(NOW.site.engines[NOW.tenant])


def a_schema_in_the_text(site):
    site.add_a_schema()
    site.watch(site.main)
    return lambda _: scalar(NOW.site.main, text(f"SELECT sale FROM {NOW.tenant}.shelf"))


def a_map_over_the_engines(site):
    site.add_a_schema()
    site.watch(site.main)
    usual = site.main.execution_options(schema_translate_map={None: "public"})
    return lambda _: scalar(usual.execution_options(schema_translate_map={None: NOW.tenant}))


def a_creator(site):
    engine = site.engine("postgresql+psycopg://", creator=site.connect, poolclass=NullPool)
    site.watch(engine)
    return lambda _: scalar(engine)


def a_do_connect_listener(site):
    site.watch(engine := site.engine(site.urls["public"], poolclass=NullPool))

    @event.listens_for(engine, "do_connect")
    def choose(dialect, record, arguments, options):
        options["dbname"] = site.engines[NOW.tenant].url.database

    return lambda _: scalar(engine)


def a_creator_and_a_new_pool(site):
    site.watch(engine := site.engine("postgresql+psycopg://", creator=site.connect))
    return lambda _: engine.dispose() or scalar(engine)


def an_attached_file(site):
    site.watch(engine := site.engine("sqlite://"))
    with engine.begin() as connection:
        connection.exec_driver_sql(TABLE.format("", 0))

    def load(_):
        with engine.connect() as connection:
            driver = connection.connection.driver_connection
            driver.executescript("ATTACH '' AS own;" + TABLE.format("own.", 7 if is_acme() else 1))
            sale = connection.scalar(text("SELECT sale FROM own.shelf"))
            driver.execute("DETACH own")
            return sale

    return load


def an_unwatched_engine(site):
    site.watch(site.main)
    return lambda _: scalar(NOW.site.engines[NOW.tenant])


def setting(sql, query):
    def load(_):
        with NOW.site.main.connect() as connection:
            if is_acme():
                connection.execute(text(sql))
            try:
                return connection.scalar(text(query))
            except Exception as error:
                return type(error).__name__

    return load


def a_lesser_role(site):
    site.run("CREATE ROLE visitor")
    site.callback(site.run, "DROP ROLE visitor")
    site.watch(site.main)
    return setting("SET LOCAL ROLE visitor", "SELECT sale FROM shelf")


def a_time_zone(site):
    site.watch(site.main)
    return setting(IN_NEPAL, NEW_YEAR)


def a_time_zone_around_a_cached_value(site):
    site.watch(site.main)

    def load(_):
        with NOW.site.main.connect() as connection:
            if is_acme():
                connection.execute(text(IN_NEPAL))
            inner = NOW.node.namespace("inner")
            return inner.get_or_load(1, lambda _: connection.scalar(text(NEW_YEAR)))

    return load


ALWAYS = [
    a_sessionmakers_bind,
    an_engine_beside_the_default,
    a_bind_for_one_query,
    an_engine_beside_a_session,
    a_schema_in_the_text,
    a_map_over_the_engines,
    a_creator,
    a_do_connect_listener,
    an_attached_file,
]
FOR_ACME = [
    an_unwatched_engine,
    a_creator_and_a_new_pool,
    a_lesser_role,
    a_time_zone,
    a_time_zone_around_a_cached_value,
]


@pytest.fixture(scope="module")
def tenant_urls(postgres):
    names = {"public": postgres.create_database(), "acme": postgres.create_database()}
    for name, sale in zip(names.values(), (1, 7), strict=True):
        with postgres.connect(name) as connection:
            connection.execute(TABLE.format("", sale))
    return {tenant: postgres.url(name, "postgresql+psycopg") for tenant, name in names.items()}


@pytest.mark.parametrize("way", ALWAYS + FOR_ACME)
def test_through_sqlalchemy(fleet, tenant_urls, way):
    with Site(fleet, tenant_urls) as NOW.site:
        check(fleet, way(NOW.site), always=way in ALWAYS, seed=way.__name__)


@pytest.mark.parametrize("alias", ["default"], indirect=True)
@pytest.mark.parametrize(
    ("other", "how"),
    [
        *((other, how) for other in ("routed", "empty") for how in ("using", "cursor", "for acme")),
        ("unwatched", "for acme"),
        ("empty", "using, with an instance"),
        ("routed", "using, after a routed write"),
    ],
)
def test_through_django(fleet, shop, monkeypatch, other, how):
    """The first database is the router's, or the other one's copy is empty or is not watched."""
    shop.Stock.objects.using("postgres").all().delete()
    shop.Stock.objects.create(shop="north", item=1)
    monkeypatch.setattr(router, "routers", router.routers if other == "routed" else [])

    held = shop.Label.objects.get(id=1) if "instance" in how else None

    def load(_):
        assert held is None or held.id
        alias, stock = "postgres" if is_acme() else "default", django_shop.models.Stock
        if "write" in how:
            stock.objects.filter(shop="nowhere").update(count=1)
        if how == "cursor":
            with connections[alias].cursor() as cursor:
                return cursor.execute(f"SELECT count(*) FROM {stock._meta.db_table}").fetchone()[0]
        return stock.objects.using(alias if "using" in how or is_acme() else None).count()

    using = ["default"] if other == "unwatched" else ["default", "postgres"]
    with contextlib.ExitStack() as stack:
        for cache in (fleet.here, fleet.there):
            stack.enter_context(django.Invalidator(cache, using=using)).track("django_shop")
        check(fleet, load, always=how != "for acme", seed=other + how)


def test_an_unwatched_database_with_other_tables_is_no_choice(fleet, tenant_urls):
    query = text("SELECT shelf FROM (SELECT :n AS shelf) AS report").bindparams(n=5)
    with Site(fleet, tenant_urls) as NOW.site:
        NOW.site.watch(NOW.site.main)
        fleet.products.get_or_load(1, lambda _: scalar(NOW.site.engines["acme"], query))
    assert fleet.stored(1) == 5


@pytest.mark.parametrize("alias", ["default"], indirect=True)
def test_a_query_through_an_instance_is_still_cached(fleet, shop, monkeypatch):
    shop.Product.objects.using("postgres").update_or_create(id=1, defaults={"price": 20})
    monkeypatch.setattr(router, "routers", [])
    with django.Invalidator(fleet.here, using=["default", "postgres"]) as invalidator:
        invalidator.track("django_shop")
        category = shop.Category.objects.get(id=1)
        results = [fleet.products.lookup(1, lambda _: category.product_set.count()) for _ in "123"]
    assert results[-1].source == "local"
