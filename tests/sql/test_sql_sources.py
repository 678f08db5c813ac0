"""No entry crosses databases, schemas, roles or settings, and none outlasts a replica's lag."""

import contextlib
import contextvars
import subprocess
import sys
from pathlib import Path

import pytest
from sqlalchemy import Column, Integer, MetaData, Table, create_engine, event, text
from sqlalchemy.orm import Session
from sqlalchemy.pool import NullPool
from stores import on
from support import eventually

from tiered.contrib.sqlalchemy import Invalidator

NOTE = Table("note", MetaData(), Column("id", Integer, primary_key=True), Column("n", Integer))
READ = text("SELECT n FROM note")
TENANT = contextvars.ContextVar("tenant")


@pytest.fixture
def shards(postgres):
    """Two databases, whose one note holds 0 and 1."""
    names = [postgres.create_database() for _ in range(2)]
    for n, name in enumerate(names):
        with postgres.connect(name) as connection:
            connection.execute(f"CREATE TABLE note AS SELECT 1 AS id, {n} AS n")
    return names


def engine_by(creator):
    return create_engine("postgresql+psycopg://", creator=creator, poolclass=NullPool)


def counting(namespace, load, **options):
    """The cached function, and the list that it adds to with each load."""
    loads = []
    return namespace.cached(key=lambda *_: 1, **options)(
        lambda *given: loads.append(1) or load(*given)
    ), loads


def test_engines_that_differ_only_in_their_creator(fleet, postgres, shards):
    engines = [engine_by(lambda name=name: postgres.connect(name)) for name in shards]
    read, loads = counting(fleet.products, lambda session: session.scalar(READ))
    with Invalidator(fleet.here, *engines) as invalidator:
        invalidator.track(NOTE)
        for n in (0, 1, 0, 1):
            with Session(engines[n]) as session:
                assert read(session) == n
    assert len(loads) == 2


@pytest.mark.parametrize("vary_by", [None, TENANT.get])
def test_an_engine_that_the_loader_picks(fleet, postgres, shards, vary_by, caplog):
    engines = [engine_by(lambda name=name: postgres.connect(name)) for name in shards]

    def load():
        with engines[TENANT.get()].connect() as connection:
            return connection.scalar(READ)

    read, loads = counting(fleet.here.namespace("notes", vary_by=vary_by), load)
    with Invalidator(fleet.here, *engines) as invalidator:
        invalidator.track(NOTE)
        assert [TENANT.set(n) and read() for n in (0, 1, 0, 1)] == [0, 1, 0, 1]
    assert len(loads) == (2 if vary_by else 4)
    assert caplog.text.count("chosen inside the loader") == (vary_by is None)


def test_a_table_that_only_the_second_database_has(fleet, postgres, shards):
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
    store.watch(fleet.here).track(store.everything)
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


def test_djangos_test_database(server, tmp_path):
    command = [
        sys.executable,
        Path(__file__).with_name("tested_site.py"),
        server.url,
        tmp_path / "db",
    ]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.stdout == "['real'] [] ['real']\n", run.stderr


def test_a_replica_that_lags(fleet, postgres, shards):
    with postgres.standby() as standby, standby.connect(autocommit=True) as control:
        primary, replica = (
            create_engine(each.url(shards[0], "postgresql+psycopg"), poolclass=NullPool)
            for each in (postgres, standby)
        )

        def load():
            with replica.connect() as connection:
                return connection.scalar(READ)

        read, _ = counting(fleet.products, load)
        with Invalidator(fleet.here, primary) as invalidator:
            invalidator.watch(replica, outbox=False)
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
