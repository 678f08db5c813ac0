"""No entry crosses databases, schemas, roles or settings, and none outlasts a replica's lag."""

import asyncio
import contextlib
import contextvars
import subprocess
import sys
from pathlib import Path

import pytest
from django.db import DatabaseError, connections
from sqlalchemy import Column, Integer, MetaData, Table, create_engine, event, make_url, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session, sessionmaker
from sqlalchemy.pool import NullPool
from stores import AlchemyStore, on
from support import eventually

from tiered.contrib import django
from tiered.contrib.sqlalchemy import Invalidator

NOTE = Table("note", MetaData(), Column("id", Integer, primary_key=True), Column("n", Integer))
READ = text("SELECT n FROM note")
IN_ACME = {"options": "-c search_path=acme"}
TENANT = contextvars.ContextVar("tenant")


@pytest.fixture
def shards(postgres):
    """Two databases, whose one note holds 0 and 1."""
    names = [postgres.create_database() for _ in range(2)]
    for n, name in enumerate(names):
        with postgres.connect(name) as connection:
            connection.execute(f"CREATE TABLE note AS SELECT 1 AS id, {n} AS n")
    return names


@pytest.fixture
def engine_by():
    made = []

    def engine_by(creator):
        made.append(create_engine("postgresql+psycopg://", creator=creator))
        return made[-1]

    yield engine_by
    for engine in made:
        engine.dispose()


def counting(namespace, load, **options):
    """The cached function, and the list that it adds to with each load."""
    loads = []
    return namespace.cached(key=lambda *_: 1, **options)(
        lambda *given: loads.append(1) or load(*given)
    ), loads


def test_engines_that_differ_only_in_their_creator(fleet, postgres, shards, engine_by):
    engines = [engine_by(lambda name=name: postgres.connect(name)) for name in shards]
    read, loads = counting(fleet.products, lambda session: session.scalar(READ))
    with Invalidator(fleet.here, *engines) as invalidator:
        invalidator.track(NOTE)
        for n in (0, 1, 0, 1):
            with Session(engines[n]) as session:
                assert read(session) == n
    assert len(loads) == 2


@pytest.mark.parametrize("vary_by", [None, TENANT.get])
def test_an_engine_that_the_loader_picks(fleet, postgres, shards, engine_by, vary_by, caplog):
    engines = [engine_by(lambda name=name: postgres.connect(name)) for name in shards]

    def load():
        with engines[TENANT.get()].connect() as connection:
            return connection.scalar(READ)

    read, loads = counting(fleet.here.namespace("notes", vary_by=vary_by), load)
    with Invalidator(fleet.here, *engines) as invalidator:
        invalidator.track(NOTE)
        assert [TENANT.set(n) and read() for n in (0, 1, 0, 1)] == [0, 1, 0, 1]
    assert len(loads) == (2 if vary_by else 4)
    assert caplog.text.count("has chosen no database") == (vary_by is None)


def test_a_table_that_only_the_second_database_has(fleet, postgres, shards, engine_by):
    engines = [engine_by(postgres.connect), engine_by(lambda: postgres.connect(shards[1]))]

    def load():
        with engines[1].connect() as connection:
            return connection.scalar(READ)

    read, loads = counting(fleet.products, load)
    with Invalidator(fleet.here, *engines) as invalidator:
        invalidator.track(NOTE)
        assert (read(), read(), len(loads)) == (1, 1, 1)


@pytest.fixture
def tenants(store):
    """Row-level security by a setting, a second schema, and a role that sees only the north."""
    store.outside(
        "CREATE SCHEMA acme",
        "CREATE TABLE acme.shelf AS SELECT 1 AS id, 7 AS sale",
        "CREATE ROLE app",
        "GRANT ALL ON item, shelf TO app",
        "ALTER TABLE item ENABLE ROW LEVEL SECURITY",
        "CREATE POLICY own ON item USING (tenant = current_setting('app.tenant'))",
        "CREATE FUNCTION act_for(t text) RETURNS text LANGUAGE sql "
        "RETURN set_config('app.tenant', t, true)",
        "CREATE FUNCTION move_to(s text) RETURNS text LANGUAGE sql "
        "RETURN set_config('search_path', s, true)",
    )
    store.later(
        "DROP SCHEMA acme CASCADE",
        "DROP OWNED BY app",
        "DROP ROLE app",
        "DROP ROUTINE act_for, move_to",
    )


@on("postgres")
@pytest.mark.parametrize(
    ("setting", "stored"),
    [
        ("SELECT set_config('app.tenant', :tenant, true)", True),
        ("SET LOCAL app.tenant = '{}'", True),
        ("SET app.tenant TO {}", True),
        ("SELECT set_config('app.tenant', lower(:tenant), true)", False),
        ("SELECT act_for(:tenant)", False),
    ],
)
@pytest.mark.parametrize("inside", [False, True])
def test_row_level_security(store, fleet, tenants, setting, stored, inside):
    store.watch(fleet.here).track(store.everything)

    def choose():
        store.sql("SET LOCAL ROLE app")
        store.sql(
            setting.format(TENANT.get()), {"tenant": TENANT.get()} if ":" in setting else None
        )

    def load():
        if inside:
            choose()
        return store.sql("SELECT sku FROM item")

    read, loads = counting(fleet.products, load)
    assert len(fleet.products.get_or_load(1, lambda _: store.sql("SELECT sku FROM item"))) == 2
    for tenant, sku in [("north", "kettle"), ("south", "teapot")] * 3:
        TENANT.set(tenant)
        with store.transaction():
            store.sql("SELECT 1") if inside else choose()
            assert read() == [(sku,)]
    assert (len(loads) < 6) == (stored and not inside)


@on("postgres")
@pytest.mark.parametrize(
    "setting", ["SET LOCAL search_path = acme", "SELECT public.move_to('acme')"]
)
def test_the_search_path(store, fleet, tenants, setting):
    store.watch(fleet.here, strict_tenants=False).track(store.everything)
    read, loads = counting(fleet.products, lambda: store.sale(1))
    assert read() == read() == read() == 1
    for _ in range(2):
        with store.transaction():
            with contextlib.suppress(KeyError), store.transaction():
                store.sql(setting)
                assert read() == read() == 7
                raise KeyError
            assert read() == 1
    assert read() == 1
    assert "move_to" in setting or len(loads) <= 3


@on("postgres")
def test_a_role_gets_no_value_that_it_may_not_read(store, fleet, tenants):
    store.outside("REVOKE ALL ON shelf FROM app")
    store.watch(fleet.here).track(store.everything)
    read, _ = counting(fleet.products, lambda: store.sale(1))
    assert read() == read() == 1
    with pytest.raises(Exception, match="permission denied"), store.transaction():
        store.sql("SET LOCAL ROLE app")
        read()


@on("sqlalchemy-mysql", "django-mariadb")
def test_a_user_variable(store, fleet):
    store.watch(fleet.here).track(store.everything)
    read, loads = counting(
        fleet.products, lambda: store.sql("SELECT sku FROM item WHERE tenant = binary @t")
    )
    for tenant, sku in [("north", "kettle"), ("south", "teapot")] * 3:
        with store.transaction():
            store.sql("SET @t = :tenant", {"tenant": tenant})
            assert read() == [(sku,)]
    assert len(loads) < 6


@on("sqlalchemy-postgres")
def test_a_setting_that_a_listener_makes_for_each_transaction(store, fleet, tenants):
    store.watch(fleet.here).track(store.everything)

    @event.listens_for(store.engine, "begin")
    def choose(connection):
        connection.exec_driver_sql(f"SET LOCAL search_path = {TENANT.get()}")

    read, _ = counting(fleet.products, lambda: store.sale(1))
    assert [TENANT.set(schema) and read() for schema in ("acme", "public") * 2] == [7, 1] * 2


@on("sqlalchemy-postgres")
@pytest.mark.parametrize("given", [True, False])
def test_a_listener_that_makes_a_setting_for_some_sessions(store, fleet, given, caplog):
    store.watch(fleet.here).track(store.everything)
    sessions = sessionmaker(store.engine)

    @event.listens_for(sessions, "after_begin")
    def choose(session, transaction, connection):
        if TENANT.get() != "public":
            connection.exec_driver_sql("SET LOCAL TIME ZONE 'Asia/Kathmandu'")

    def read(tenant, *, begun=False, sessions=sessions):
        TENANT.set(tenant)
        with sessions() as session:
            if begun:
                session.connection()
            unseen = [[session]]
            return cached(session if given else unseen)

    in_nepal = "extract(timezone_minute FROM timestamptz '2020-01-01') = 45"
    sale = text(f"SELECT CASE WHEN {in_nepal} THEN 7 ELSE sale END FROM shelf WHERE id = 1")
    cached, loads = counting(fleet.products, lambda s: (s if given else s[0][0]).scalar(sale))
    if given:
        assert read("public", sessions=sessionmaker(store.engine)) == 1
    assert [read(tenant) for tenant in ("public", "acme") * 2] == [1, 7] * 2
    assert "a listener that may choose a tenant" in caplog.text
    loads.clear()
    assert [read(tenant, begun=True) for tenant in ("public", "acme") * 2] == [1, 7] * 2
    assert (len(loads), read("acme")) == (2, 7)


@on("sqlalchemy-postgres")
def test_an_unwatched_engine_with_the_same_url(store, fleet, tenants):
    store.watch(fleet.here).track(store.everything)
    other = create_engine(store.url, connect_args=IN_ACME, poolclass=NullPool)
    read, _ = counting(fleet.products, lambda session: session.get(store.Shelf, 1).sale)
    for engine, sale in [(store.engine, 1), (other, 7)] * 2:
        with Session(engine) as session:
            assert read(session) == sale


@pytest.fixture
def sale_on_a_node(node, lasting_server):
    """Gives a new node's cached function and loads, with an engine of these arguments."""

    def start(*url, **options):
        cache, engine = node(lasting_server.url), create_engine(*url, poolclass=NullPool, **options)
        invalidator = stack.enter_context(Invalidator(cache, engine, strict_tenants=False))
        invalidator.track(AlchemyStore.everything)

        def load():
            with engine.connect() as connection:
                return connection.scalar(text("SELECT sale FROM shelf WHERE id = 1"))

        inner, loads = counting(cache.namespace("inner"), load)
        return counting(cache.namespace("outer"), inner)[0], loads

    with contextlib.ExitStack() as stack:
        yield start


@on("sqlalchemy", "sqlalchemy-mariadb")
def test_nodes_with_one_prefix_and_different_databases(store, fleet, sale_on_a_node, request):
    url = make_url(store.url)
    if store.vendor == "sqlite":
        elsewhere = url.set(database=str(request.getfixturevalue("tmp_path") / "other.db"))
    else:
        elsewhere = url.set(database=request.getfixturevalue(store.server).create_database())
    with create_engine(elsewhere, poolclass=NullPool).begin() as connection:
        connection.exec_driver_sql("CREATE TABLE shelf AS SELECT 1 AS id, 7 AS sale")
    if store.vendor == "mysql":
        store.later(f"DROP DATABASE {elsewhere.database}")
    by_another_route = url.set(host=url.host and "localhost")
    (first, _), (same, loads), (other, _) = map(sale_on_a_node, (url, by_another_route, elsewhere))
    assert (first(), same(), loads, other(), first()) == (1, 1, [], 7, 1)
    assert sale_on_a_node(url)[0]() == 1


@on("sqlalchemy-postgres")
def test_nodes_with_one_prefix_and_different_search_paths(store, fleet, tenants, sale_on_a_node):
    nodes = [sale_on_a_node(store.url, connect_args=each) for each in ({}, IN_ACME, {})]
    assert [read() for read, _ in nodes] == [1, 7, 1]


def test_djangos_test_database(server, tmp_path):
    command = [
        sys.executable,
        Path(__file__).with_name("tested_site.py"),
        server.url,
        tmp_path / "db",
    ]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.stdout == "['real'] [] ['real']\n", run.stderr


@pytest.mark.parametrize("by_creator", [False, True])
def test_a_replica_that_lags(fleet, postgres, shards, engine_by, by_creator):
    with postgres.standby() as standby, standby.connect(autocommit=True) as control:
        primary, replica = (
            engine_by(lambda each=each: each.connect(shards[0]))
            if by_creator
            else create_engine(each.url(shards[0], "postgresql+psycopg"), poolclass=NullPool)
            for each in (postgres, standby)
        )

        def load():
            with replica.connect() as connection:
                return connection.scalar(READ)

        read, _ = counting(fleet.products, load)
        with Invalidator(fleet.here, primary) as invalidator:
            invalidator.watch(replica, outbox=False, replica_of=primary if by_creator else None)
            invalidator.track(NOTE)
            eventually(lambda: read() == 0 and fleet.stored(1) == 0)
            control.execute("SELECT pg_wal_replay_pause()")
            state = "SELECT pg_get_wal_replay_pause_state()"
            eventually(lambda: control.execute(state).fetchone() == ("paused",))
            with primary.begin() as connection:
                connection.execute(NOTE.update().values(n=5))
            assert (read(), read(), fleet.stored(1)) == (0, 0, None)
            control.execute("SELECT pg_wal_replay_resume()")
            eventually(lambda: read() == 5 and fleet.stored(1) == 5)
        replica.dispose()


def test_the_first_async_call_on_a_second_engine_warns_of_nothing(fleet, postgres, shards, caplog):
    urls = [postgres.url(name, "postgresql+psycopg") for name in shards]
    engines = [create_async_engine(url, poolclass=NullPool) for url in urls]

    @fleet.products.cached(ignore=["session"])
    async def read(session):
        return await session.scalar(READ)

    async def main():
        for n in (1, 0, 1, 0):
            async with AsyncSession(engines[n]) as session:
                assert await read(session) == n

    with Invalidator(fleet.here, *engines) as invalidator:
        invalidator.track(NOTE)
        asyncio.run(main())
    assert "is not cached" not in caplog.text


@pytest.mark.parametrize("alias", ["postgres"], indirect=True)
def test_a_pool_hands_on_a_connection_with_its_settings(fleet, shop):
    pooled = connections["pooled"]
    with django.Invalidator(fleet.here, using="pooled") as invalidator:
        invalidator.cache_queries("django_shop")
        products = shop.Product.objects.using("pooled")
        try:
            assert products.count() == 2
            with pooled.cursor() as cursor:
                cursor.execute("SET search_path = nowhere")
            pooled.close()
            with pytest.raises(DatabaseError, match="does not exist"):
                products.count()
        finally:
            pooled.close()
            pooled.close_pool()
