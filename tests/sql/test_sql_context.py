"""Entries vary by the database or schema. A `set` follows its transaction. A pool never jams."""

import asyncio
import contextlib
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import django_shop
import pytest
from alchemy_shop import Base, Product, async_twin, connect, price_in, stock
from django.db import connections
from sql_fleet import elsewhere, in_background
from sqlalchemy import text
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session, scoped_session, sessionmaker
from stores import each_orm

from tiered.contrib import django, sqlalchemy

only_postgres = pytest.mark.parametrize("engine", ["postgres"], indirect=True)
only_sqlite = pytest.mark.parametrize("engine", ["sqlite"], indirect=True)
ACME = {"schema_translate_map": {None: "acme"}}


@pytest.fixture
def acme(engine):
    with engine.begin() as connection:
        connection.execute(text("CREATE SCHEMA acme"))
        connection.execute(text("CREATE TABLE acme.product AS SELECT * FROM product"))
        connection.execute(text("UPDATE acme.product SET price = 20"))
    yield engine.execution_options(**ACME)
    with engine.begin() as connection:
        connection.execute(text("DROP SCHEMA acme CASCADE"))


@only_postgres
def test_a_sessions_schema_map(fleet, engine, acme, request):
    invalidator = sqlalchemy.Invalidator(fleet.here, engine, strict_tenants=False)
    request.addfinalizer(invalidator.close)
    invalidator.track(Product, fleet.products, key="id")
    loads = []

    @fleet.products.cached(ignore=["holder"])
    def price(holder, id):
        loads.append(id)
        session = getattr(holder, "session", holder)
        return session.scalar(Product.__table__.select().with_only_columns(Product.price))

    with Session(engine) as usual, Session(acme) as theirs, Session(engine) as late:
        late.connection(execution_options=ACME)
        with acme.connect() as connection:
            holders = [usual, theirs, late, connection, SimpleNamespace(session=theirs), usual]
            assert [price(each, 1) for each in holders] == [10, 20, 20, 20, 20, 10]
        assert (loads, fleet.remote.get(1)) == ([1, 1], 10)
        theirs.execute(text("UPDATE acme.product SET price = 21"))
        theirs.commit()
        assert price(theirs, 1) == 21


@only_sqlite
def test_sessions_that_cannot_name_their_bind_fail_no_call(invalidator, fleet, engine):
    def outside_a_request():
        raise RuntimeError

    scoped = scoped_session(sessionmaker(engine), outside_a_request)
    service = SimpleNamespace(scoped=scoped, unbound=Session())
    assert fleet.products.get_or_load(1, lambda id: service and 10) == fleet.stored(1) == 10


@only_sqlite
def test_another_bind_and_an_async_twin(invalidator, fleet, engine, tmp_path):
    other = connect(f"sqlite:///{tmp_path / 'other.db'}")
    Base.metadata.create_all(other)
    stock(other)
    with other.begin() as connection:
        connection.execute(text("UPDATE product SET price = 20"))

    def price(session):
        with session:
            return fleet.products.get_or_load(1, lambda id: price_in(session, id))

    sessions = [Session(engine), Session(other), Session(engine, binds={Product: other})]
    assert list(map(price, sessions)) == [10, 20, 20]

    async def async_price(twin):
        async with AsyncSession(twin) as session:
            found = await fleet.products.aget_or_load(1, lambda id: session.run_sync(price_in, id))
        await twin.dispose()
        return found

    twins = [async_twin(each) for each in (engine, other)]
    invalidator.watch(twins[0])
    assert [asyncio.run(async_price(twin)) for twin in twins * 2] == [10, 20] * 2
    loads = fleet.products.stats().loads
    assert (asyncio.run(async_price(twins[0])), fleet.products.stats().loads) == (10, loads)
    other.dispose()


@pytest.mark.parametrize("alias", ["default"], indirect=True)
@pytest.mark.parametrize("by_rule", [True, False])
def test_a_router(fleet, node, shop, lasting_server, monkeypatch, by_rule):
    shop.Product.objects.using("postgres").update_or_create(id=1, defaults={"price": 20})
    loads = []

    @contextlib.contextmanager
    def process(cache):
        with django.Invalidator(cache) as rules:
            products = cache.namespace("products")
            rules.track(shop.Product, products, key="pk") if by_rule else rules.track(shop.Product)
            price = products.cached(
                lambda id: loads.append(id) or shop.Product.objects.get(id=id).price
            )
            label = cache.namespace("labels").cached(lambda id: f"{price(id)} EUR")

            def read(alias):
                monkeypatch.setattr(django_shop.Router, "alias", alias)
                return price(1), label(1)

            yield read

    ours, theirs = (10, "10 EUR"), (20, "20 EUR")
    with process(fleet.here) as read:
        assert [read(alias) for alias in ("default", "postgres") * 2] == [ours, theirs] * 2
        assert len(loads) == (2 if by_rule else 3)
    with process(node(lasting_server.url)) as read:
        assert [read("postgres"), read("default")] == [theirs, ours]
        assert len(loads) == (2 if by_rule else 4)
        shop.Product.objects.using("postgres").filter(id=1).update(price=21)
        assert read("postgres") == (21, "21 EUR")


@pytest.mark.parametrize("alias", ["default"], indirect=True)
def test_an_instance_from_another_database(tracker, fleet, shop):
    shop.Product.objects.using("postgres").update_or_create(id=1, defaults={"price": 20})
    price = fleet.products.cached(key=lambda product: product.pk)(lambda product: product.price)
    products = [shop.Product.objects.using(each).get(id=1) for each in ("default", "postgres")]
    assert list(map(price, products * 2)) == [10, 20] * 2
    assert fleet.products.stats().loads == 2


def test_django_tenants(postgres, server):
    script = Path(__file__).with_name("tenants_site.py")
    command = [sys.executable, script, server.url, postgres.url(postgres.create_database())]
    run = subprocess.run(command, capture_output=True, text=True)
    expected = (
        "north south north south north | 3 loads | inside north north south | async south north"
    )
    assert run.stdout.strip() == expected, run.stderr


@each_orm
def test_a_set_follows_its_transaction_and_savepoints(store, fleet):
    store.watch(fleet.here).track(store.Item, fleet.products, key="id")
    products = fleet.products
    products.set("undone", "old")
    with contextlib.suppress(KeyError), store.transaction():
        store.sql("SELECT 1")
        assert products.set("early", 1)
        assert fleet.stored("early") == 1
        store.update({"id": 1}, price=11)
        products.set("undone", "new")
        assert (products.get("undone"), fleet.stored("undone")) == ("new", "old")
        raise KeyError
    assert products.get("undone") == "old"
    with store.transaction():
        store.update({"id": 1}, price=11)
        products.set(1, 11)
        products.set(2, 10)
        products.set("twice", "first")
        with store.transaction():
            products.set("released", 1)
        with contextlib.suppress(KeyError), store.transaction():
            products.set("undone", "new")
            products.set("twice", "second")
            raise KeyError
        assert products.get("undone") != "new"
        store.update({"id": 2}, price=12)
        assert fleet.stored(1) is None
    assert fleet.there.catch_up()
    assert fleet.remote.get_many([1, 2, "released", "undone", "twice"]) == {1: 11, "released": 1}


@only_sqlite
def test_a_set_in_a_session_that_never_flushes(invalidator, fleet, engine):
    with Session(engine) as session, session.begin():
        session.add(product := Product())
        fleet.products.set(3, 10)
        session.expunge(product)
    assert fleet.stored(3) == 10


def jam(namespace, connected, load):
    """A caller holds the pool's one connection, and joins a load that waits for one."""
    leading = threading.Event()
    answers = []

    def lead():
        answers.append(namespace.get_or_load(1, lambda _: leading.set() or load(None)))

    with connected() as connection:
        leader = in_background(lead)
        assert leading.wait(30)
        answers.append(namespace.get_or_load(1, lambda _: load(connection)))
    leader.join(30)
    return answers


@only_sqlite
def test_a_caller_that_holds_the_last_connection(fleet, engine):
    small = connect(engine.url, pool_size=1, max_overflow=0, pool_timeout=20)

    def load(connection):
        with Session(connection or small) as session:
            return price_in(session, 1)

    with sqlalchemy.Invalidator(fleet.here, small):
        assert jam(fleet.products, small.begin, load) == [10, 10]
    small.dispose()


def test_a_thread_that_holds_djangos_last_connection(fleet, databases):

    def load(held):
        with connections["pooled"].cursor() as cursor:
            value = cursor.execute("SELECT 10").fetchone()[0]
        if not held:
            connections["pooled"].close()
        return value

    @contextlib.contextmanager
    def connected():
        yield load(True)
        connections["pooled"].close()

    connections["pooled"].close()
    with django.Invalidator(fleet.here):
        assert elsewhere(jam, fleet.products, connected, load) == [10, 10]
    connections["pooled"].close_pool()
