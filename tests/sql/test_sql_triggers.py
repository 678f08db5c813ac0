"""`install_triggers`: the writes of other programs."""

import asyncio

import alchemy_shop
import pytest
from django.apps import apps
from django.db import connections
from django.db.migrations.state import ProjectState
from sql_fleet import in_background
from sqlalchemy import text
from sqlalchemy.exc import DBAPIError
from stores import each_database, each_orm, on
from support import eventually

from tiered import ConfigError
from tiered._store.redis import scripts
from tiered.contrib.django.operations import InstallTriggers
from tiered.contrib.sqlalchemy import Invalidator

KETTLE = {"products:1", "slugs:kettle", "tag:north"}
TEAPOT = {"products:2", "slugs:teapot", "tag:south"}
POT = {"products:7", "slugs:pöt", "tag:north"}
NAMESPACES = {"products:*", "slugs:*"}
NOTES = "SELECT count(*) FROM tiered_outbox WHERE version = 2"


def watch(store, cache, relay_every="1h"):
    rules = store.watch(cache, outbox=True, relay_every=relay_every)
    rules.track(store.Item, cache.namespace("products"), key="id")
    rules.track(store.Item, cache.namespace("slugs"), key="sku", tags=lambda tenant: tenant)
    return rules


@pytest.fixture
def rules(store, fleet):
    return watch(store, fleet.here)


@pytest.fixture
def heard(store, rules, fleet):
    """Runs statements as another program, and returns what that invalidates."""
    rules.install_triggers()

    def heard(*statements):
        store.outside(*statements)
        rules.relay()
        return fleet.sent()

    return heard


def test_each_kind_of_write(store, rules, heard):
    rules.install_triggers()
    assert heard("UPDATE item SET price = 1 WHERE id = 1") == KETTLE
    assert store.outside(NOTES) == [(1,)]
    assert heard("UPDATE item SET price = 1 WHERE id = 9") == set()
    assert heard("INSERT INTO item (id, sku) VALUES (7, 'pöt')") == POT
    assert heard("UPDATE item SET tenant = 'west' WHERE id = 7") == POT | {"tag:west"}
    assert heard("DELETE FROM item WHERE id = 1") == KETTLE
    with pytest.raises(DBAPIError):
        heard("UPDATE item SET price = 2", "INSERT INTO item (id, sku) VALUES (2, 'twice')")
    assert heard("SELECT 1") == set()
    # MySQL fires no trigger for the rows of a cascade.
    cascade = NAMESPACES if store.vendor == "mysql" else TEAPOT
    assert heard("UPDATE shelf SET sale = 5") == set()
    assert heard("UPDATE shelf SET id = 5 WHERE id = 2") == cascade
    assert heard("DELETE FROM shelf WHERE id = 5") == cascade
    if store.vendor != "postgres":
        replaced = POT | {"tag:west", "products:8"}
        assert heard("REPLACE INTO item (id, sku) VALUES (8, 'pöt')") == replaced
    if store.vendor != "sqlite":
        assert heard("TRUNCATE item") == NAMESPACES
    assert heard("SELECT 1") == set()
    rules.remove_triggers()
    assert heard("INSERT INTO item (id, sku) VALUES (9, 'cup')") == set()


@each_database
def test_a_large_statement_leaves_one_row(store, heard):
    ten = " UNION ".join(f"SELECT {n} AS n" for n in range(10))
    number = "a.n * 1000 + b.n * 100 + c.n * 10 + d.n + 10"
    source = f"({ten}) a, ({ten}) b, ({ten}) c, ({ten}) d WHERE a.n < 3"
    fill = f"INSERT INTO item (id, sku) SELECT {number}, {number} FROM {source}"
    for notes, statement in enumerate([fill, "UPDATE item SET price = 1"], 1):
        assert heard(statement) == NAMESPACES
        assert store.outside(NOTES) == [(notes,)]
    assert heard("UPDATE item SET price = 2 WHERE id = 1") == KETTLE
    if store.vendor == "mysql":
        store.later("SET timestamp = DEFAULT")
        assert heard("SET timestamp = 1800000000", "UPDATE item SET price = 3") == NAMESPACES
        assert heard("UPDATE item SET price = 4 WHERE id = 1") == NAMESPACES


@on("django-sqlite")
def test_a_write_while_sqlites_wide_row_is_on_its_way(store, node, server, proxy):
    rules = watch(store, node(proxy.url))
    rules.install_triggers()
    store.outside("INSERT INTO tiered_outbox VALUES ('x', 2, 'tiered item', x'00', 0, '', -1)")
    # The node's report on itself names the namespace too.
    with proxy.hold_request(lambda sent: b"slugs" in sent and scripts.WRITE in sent) as hold:
        sending = in_background(lambda: (rules.relay(), connections.close_all()))
        hold.wait()
        store.outside("UPDATE item SET price = 1 WHERE id = 1")
        hold.release()
    sending.join()
    assert store.outside(NOTES) == [(2,)]


@each_database
def test_a_fleet_that_was_down_catches_up_by_itself(store, fleet, node, lasting_server):
    with node(lasting_server.url) as cache, store.watch(cache, outbox=True) as rules:
        rules.track(store.Item)
        rules.install_triggers()
        for id in (1, 1, 2, 2):
            cache.namespace("products").get_or_load(id, store.price)
    store.outside("UPDATE item SET price = 1 WHERE id = 1")
    # A process that does not track the table leaves its rows alone.
    assert store.watch(fleet.there, outbox=True).relay() == 0
    store.watch(fleet.here, outbox=True, relay_every="20ms").track(store.Item)
    loads = []

    def prices():
        return [
            fleet.products.get_or_load(id, lambda id: loads.append(id) or store.price(id))
            for id in (1, 2)
        ]

    eventually(lambda: prices() == [1, 10])
    assert store.vendor == "mysql" or 2 not in loads  # Under a router, a first load is made anyway.


@on("sqlalchemy-postgres", "django-mysql")
def test_a_new_rule_and_a_dropped_column_widen(store, rules, fleet, heard):
    rules.track(store.Item, fleet.here.namespace("prices"), key="price")
    assert heard("UPDATE item SET price = 1 WHERE id = 1") == KETTLE | {"prices:*"}
    rules.install_triggers()
    assert heard("UPDATE item SET price = 2 WHERE id = 1") == KETTLE | {"prices:1", "prices:2"}
    assert "prices:*" in heard("ALTER TABLE item DROP COLUMN price", "DELETE FROM item")


@on("sqlalchemy-postgres")
def test_a_partition_and_a_writer_with_no_right_to_the_outbox(store, rules, fleet):
    store.outside(
        "DROP TABLE item",
        "CREATE TABLE item (id int, sku text, tenant text) PARTITION BY LIST (tenant)",
        "CREATE TABLE rest PARTITION OF item DEFAULT",
        "CREATE ROLE clerk",
        "GRANT INSERT ON rest TO clerk",
    )
    store.later("DROP OWNED BY clerk", "DROP ROLE clerk")
    rules.install_triggers()
    store.outside("SET LOCAL ROLE clerk", "INSERT INTO rest VALUES (1, 'kettle', 'north')")
    assert (rules.relay(), fleet.sent()) == (1, KETTLE)


@each_database
def test_as_sql(store, rules, fleet):
    statements = rules.trigger_sql()
    store.outside("UPDATE item SET price = 1")
    assert rules.relay() == 0
    store.outside(*statements, "DELETE FROM item WHERE id = 1")
    assert (rules.relay(), fleet.sent()) == (1, KETTLE)


@on("django")
def test_as_a_migration(store, rules, fleet):
    operation = InstallTriggers("item", prefix="tiered", columns=["sku", "tenant"])
    state = ProjectState.from_apps(apps)
    for run, expected in (
        (operation.database_forwards, KETTLE),
        (operation.database_backwards, set()),
    ):
        with connections[store.alias].schema_editor() as editor:
            run("django_shop", editor, state, state)
        store.outside("UPDATE item SET price = price + 1 WHERE id = 1")
        rules.relay()
        assert fleet.sent() == expected


@on("sqlalchemy-postgres", "sqlalchemy-mysql")
def test_with_an_async_engine_and_an_odd_prefix(store, node, lasting_server):
    cache = node(lasting_server.url, prefix="o'shop%s")
    twin = alchemy_shop.async_twin(store.engine)
    with Invalidator(cache, twin, outbox=alchemy_shop.Base.metadata, relay_every="1h") as rules:
        rules.track(store.Item, cache.namespace("products"), key="id")
        rules.install_triggers()
        cache.namespace("products").set(1, 10)
        store.outside("DELETE FROM item")
        assert rules.relay()
        assert cache.namespace("products").get(1) is None

        async def write():
            async with twin.begin() as connection:
                await connection.execute(text("INSERT INTO item (id, sku) VALUES (1, 'pot')"))
            await twin.dispose()

        asyncio.run(write())
        assert store.outside("SELECT count(*) FROM tiered_outbox WHERE version = 1") == [(1,)]


@each_orm
def test_mistakes_are_named(store, fleet):
    with pytest.raises(ConfigError, match="has no outbox"):
        store.watch(fleet.here).install_triggers()
    rules = store.watch(fleet.here, outbox=True)
    with pytest.raises(ConfigError, match="nothing is tracked"):
        rules.install_triggers()
    rules.track(store.Item)
    for table in ("item", "tiered_outbox"):
        store.outside(f"ALTER TABLE {table} RENAME TO away")
        with pytest.raises(ConfigError, match=f"has no table {table}"):
            rules.install_triggers()
        store.outside(f"ALTER TABLE away RENAME TO {table}")


@on("sqlalchemy")
def test_the_table_and_the_rows_of_the_first_release(store, rules, fleet):
    """Its relays take the rows of version 1 with their prefix, whoever wrote them."""
    blob = {"sqlite": "BLOB", "postgres": "BYTEA", "mysql": "MEDIUMBLOB"}[store.vendor]
    store.outside(
        "DROP TABLE tiered_outbox",
        "CREATE TABLE tiered_outbox (id VARCHAR(32) PRIMARY KEY, version INTEGER NOT NULL, "
        f"prefix VARCHAR(255) NOT NULL, payload {blob} NOT NULL, "
        "created DOUBLE PRECISION NOT NULL, epoch VARCHAR(16) NOT NULL, "
        "sent DOUBLE PRECISION NOT NULL)",
        "CREATE INDEX tiered_outbox_stamp ON tiered_outbox (prefix, epoch, sent)",
    )
    payload = b"\x92\x01\x91\x94\x00\xa8products\x91\xa19\xc4\x00"
    with store.engine.begin() as connection:
        insert = text("INSERT INTO tiered_outbox VALUES ('old', 1, 'tiered', :payload, 5, '', 0)")
        connection.execute(insert, {"payload": payload})
    rules.install_triggers()
    store.outside("DELETE FROM item WHERE id = 1")
    assert (rules.relay(), fleet.sent()) == (2, KETTLE | {"products:9"})
    with store.watch(fleet.there, outbox=True) as writer, store.session() as session:
        writer.track(alchemy_shop.Label, fleet.remote, key="id")
        writer.announce(session, alchemy_shop.Label, {"id": 9})
    theirs = "SELECT payload FROM tiered_outbox WHERE version = 1 AND prefix = 'tiered'"
    rows = [bytes(row) for (row,) in store.outside(theirs)]
    assert [row[:2] == payload[:2] and payload[4:-2] in row for row in rows] == [True, True]
