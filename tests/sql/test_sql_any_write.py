"""Writes that no tracked model built, and those that the database adds: exact, or else wide."""

import contextlib

import pytest
from django.db import DatabaseError, connections
from sql_fleet import just_before
from sqlalchemy import create_engine, update
from sqlalchemy.exc import DBAPIError
from stores import Item, Shelf, each_database, each_orm, on

from tiered.contrib.sqlalchemy import Invalidator

KETTLE = {"products:1", "slugs:kettle", "tag:north"}
TEAPOT = {"products:2", "slugs:teapot", "tag:south"}
CLEARED = {"products:*", "slugs:*", "tag:north", "tag:south"}
NAMESPACES = {"products:*", "slugs:*"}
POT = {"products:7", "slugs:pot", "tag:west"}
COLUMNS = "item (id, sku, tenant) VALUES"


@pytest.fixture(autouse=True)
def rules(store, fleet):
    rules = store.watch(fleet.here)
    rules.track(store.Item, fleet.products, key="id")
    rules.track(store.Item, fleet.slugs, key="sku", tags=lambda tenant: tenant)
    return rules


# The statement, its parameters, what it invalidates, and the databases that take it if not all.
RAW = [
    ("UPDATE item SET price = 1 WHERE id = :id", {"id": 1}, KETTLE),
    ("update item set price = 1 where id in (1, 2) and price > 0 -- both", None, KETTLE | TEAPOT),
    ("UPDATE item SET price = :p WHERE sku LIKE :s;", {"p": 1, "s": "t%"}, TEAPOT),
    ("UPDATE item AS i SET sku = 'pot' WHERE i.tenant = 'north'", None, KETTLE | {"slugs:pot"}),
    ("UPDATE item SET price = 1 WHERE id = :id", [{"id": 1}, {"id": 2}], KETTLE | TEAPOT),
    ("UPDATE item SET price = 1 WHERE sku = :s", [{"s": "kettle"}, {"s": "x"}], CLEARED),
    ("UPDATE item SET price = 1 WHERE id = 1 OR id = 2", None, KETTLE | TEAPOT),
    ("UPDATE item SET id = 7 WHERE id = 1", None, KETTLE | {"products:7"}),
    ("UPDATE item SET price = 1 WHERE id = 9", None, set()),
    ("/* x */ DELETE FROM item WHERE price = 10 AND tenant = 'south'", None, TEAPOT),
    ("DELETE FROM item WHERE shelf_id IN (SELECT id FROM shelf WHERE sale = 1)", None, KETTLE),
    ("DELETE FROM item", None, KETTLE | TEAPOT),
    (f"INSERT INTO {COLUMNS} (:id, 'pot', 'west')", {"id": 7}, POT),
    (
        "INSERT INTO item (sku, tenant) VALUES ('pot', 'west')",
        None,
        POT ^ {"products:7", "products:*"},
        "postgres",
    ),
    ("INSERT INTO item SELECT 7, 'pot', 'west', 1, NULL", None, CLEARED | {"tag:west"}),
    ("UPDATE shelf SET sale = (SELECT max(price) FROM item)", None, set()),
    ("SELECT 'DELETE FROM item; --'", None, set()),
    ("DELETE FROM shelf WHERE id = 1", None, KETTLE),
    ("UPDATE shelf SET id = 9 WHERE id = 1", None, CLEARED),
    ("UPDATE item SET tenant = :t WHERE price > 0", [{"t": "a"}, {"t": "b"}], CLEARED | {"tag:b"}),
    ("CREATE INDEX by_price ON item (price)", None, set()),
    ("ALTER TABLE item ADD COLUMN note INTEGER", None, CLEARED),
    ("ALTER TABLE item DROP COLUMN note", None, CLEARED),
    ("WITH one AS (SELECT 1 AS n) UPDATE item SET price = 1 WHERE id = 1", None, KETTLE),
    ("UPDATE item SET price = 1 WHERE id = 2 RETURNING sku", None, TEAPOT, "postgres"),
    ("WITH x AS (DELETE FROM item WHERE id = 1 RETURNING id) TABLE x", None, KETTLE, "postgres"),
    ("WITH x AS (DELETE FROM item RETURNING id) SELECT 1 FROM x", None, CLEARED, "postgres"),
    ("UPDATE public.item SET price = 1 WHERE id = ANY(:ids)", {"ids": [1]}, KETTLE, "postgres"),
    ("UPDATE item SET price = sale FROM shelf WHERE shelf.id = 1", None, CLEARED, "postgres"),
    ("SELECT 1; DELETE FROM item WHERE id = 1", None, NAMESPACES, "postgres"),
    ("DO $$ BEGIN UPDATE item SET price = 1; END $$", None, CLEARED, "postgres"),
    ("MERGE INTO item USING shelf ON sale = 1 WHEN MATCHED THEN DELETE", None, CLEARED, "postgres"),
    ("TRUNCATE shelf CASCADE", None, CLEARED, "postgres"),
    ("TRUNCATE item", None, CLEARED, "postgres", "mysql"),
    ("UPDATE shelf s JOIN item i ON i.shelf_id = s.id SET i.price = 1", None, CLEARED, "mysql"),
    ("UPDATE shelf s, item i SET s.sale = i.price WHERE i.id = s.id", None, set(), "mysql"),
    ("DELETE i FROM shelf s JOIN item i ON i.shelf_id = s.id", None, CLEARED, "mysql"),
    ("UPDATE LOW_PRIORITY IGNORE item SET price = 1", None, KETTLE | TEAPOT, "mysql"),
    ("UPDATE item SET price = 1 ORDER BY id LIMIT 1", None, CLEARED, "mysql"),
    (
        f"REPLACE INTO {COLUMNS} (7, 'kettle', 'west')",
        None,
        KETTLE | POT - {"slugs:pot"},
        "mysql",
        "sqlite",
    ),
    (
        f"INSERT INTO {COLUMNS} (1, 'a', 'b') ON CONFLICT (id) DO UPDATE SET tenant = 'west'",
        None,
        KETTLE | {"tag:west"},
        "postgres",
        "sqlite",
    ),
    (
        f"INSERT INTO {COLUMNS} (9, 'kettle', 'b') ON DUPLICATE KEY UPDATE price = 1",
        None,
        KETTLE,
        "mysql",
    ),
]


def test_raw_sql(store, fleet, subtests):
    for sql, parameters, expected, *only in RAW:
        if not only or store.vendor in only:
            with subtests.test(sql):
                if "DROP COLUMN" not in sql:
                    store.restock()
                store.sql(sql, parameters)
                assert fleet.sent() == expected


def test_another_model_of_the_table(store, fleet):
    store.reprice_by_another_model(2, 11)
    assert fleet.sent() == TEAPOT


@each_database
def test_a_statement_too_long_to_parse(store, fleet, monkeypatch):
    monkeypatch.setattr("tiered.contrib._sql.text.parsing.LONGEST", 1000)
    ids = ", ".join(map(str, range(10, 9000)))
    store.sql(f"DELETE FROM item WHERE id IN (1, {ids})")
    assert fleet.sent() >= NAMESPACES


def test_upserts_keep_to_their_rows(store, fleet):
    kettle, pot = {"id": 1, "sku": "kettle"}, {"id": 7, "sku": "pot", "tenant": "west"}
    store.upsert([{**kettle, "tenant": "unused"}, pot], "id", ["price"])
    assert fleet.sent() == KETTLE | POT
    store.upsert([{"sku": "teapot", "tenant": "east"}], "sku", ["tenant"])
    assert fleet.sent() == TEAPOT | {"tag:east"}
    rows = [{**kettle, "tenant": "west"}, {"id": 8, "sku": "cup", "tenant": "west"}]
    store.upsert(rows, "id", ["tenant"])
    assert fleet.sent() == KETTLE | {"products:8", "slugs:cup", "tag:west"}


@on("postgres", "mysql")
def test_an_upsert_that_replaces_a_row_inserted_meanwhile(store, fleet, monkeypatch):
    just_before(
        monkeypatch, "INSERT", lambda: store.outside(f"INSERT INTO {COLUMNS} (7, 'pot', 'east')")
    )
    store.upsert([{"id": 7, "sku": "pot", "tenant": "west"}], "id", ["tenant"])
    assert fleet.sent() == POT | {"tag:north", "tag:south"}


@on("postgres")
def test_a_condition_whose_other_table_changes_meanwhile(store, fleet, monkeypatch):
    just_before(monkeypatch, "UPDATE", lambda: store.outside("UPDATE shelf SET sale = 1 - sale"))
    store.reprice_sales(5)
    assert (store.prices(), fleet.sent()) == ([10, 5], KETTLE | CLEARED)
    just_before(monkeypatch, "DELETE", lambda: store.outside("UPDATE shelf SET sale = 1 - sale"))
    store.sql("DELETE FROM item WHERE shelf_id IN (SELECT id FROM shelf WHERE sale = 1)")
    assert (store.prices(), fleet.sent()) == ([5], TEAPOT | NAMESPACES)


@each_database
def test_a_move_of_unknown_rows_spares_other_tags(store, fleet):
    pages = fleet.here.namespace("pages")
    for tag in ("north", "south", "west", "layout"):
        pages.set(tag, 1, tags=tag)
    with store.transaction():
        store.sql("UPDATE item SET tenant = 'west' WHERE shelf_id IN (SELECT min(id) FROM shelf)")
        store.sql("DELETE FROM item WHERE sku = :sku", [{"sku": "teapot"}, {"sku": "cup"}])
    assert pages.get_many(["north", "south", "west", "layout"]) == {"layout": 1}


@each_orm
@pytest.mark.parametrize(
    "write", ["UPDATE item SET tenant = 'west'", "DELETE FROM shelf", "ALTER TABLE item ADD n INT"]
)
def test_a_wide_write_to_a_large_table_drops_only_its_readers(store, fleet, monkeypatch, write):
    monkeypatch.setattr("tiered.contrib._sql.rows.row_reader.MAX_ROWS", 1)
    pages, loaded = fleet.here.namespace("pages"), []
    loaders = {"north": lambda: store.prices(tenant="north"), "layout": list}

    def read():
        for tag, load in loaders.items():
            pages.get_or_load(tag, lambda tag, load=load: loaded.append(tag) or load(), tags=tag)

    read(), read(), loaded.clear()
    pages.set("stored", 1, tags="north"), pages.set("untagged", 1)
    store.sql(write)
    read()
    assert loaded == ["north"]
    assert pages.get_many(["stored", "untagged"]) == {"untagged": 1}


@each_orm
def test_a_rule_that_raises_on_a_null(store, rules, fleet, caplog):
    lists = fleet.here.namespace("lists")
    rules.track(store.Item, lists, key=lambda sku, shelf_id: [sku, shelf_id + 1])
    store.save(7, sku="pot", tenant="west")
    assert fleet.sent() == POT | {"lists:*"}
    assert "raised TypeError on a NULL" in caplog.text


def add_trigger(store, when, table, body):
    if store.vendor == "postgres":
        store.outside(
            f"CREATE FUNCTION act() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {body}; "
            "RETURN NEW; END $$",
            f"CREATE TRIGGER act {when} ON {table} FOR EACH ROW EXECUTE FUNCTION act()",
        )
        store.later("DROP FUNCTION act CASCADE")
    else:
        store.outside(f"CREATE TRIGGER act {when} ON {table} FOR EACH ROW BEGIN {body}; END")


@each_database
def test_what_a_trigger_writes(store, rules, fleet, caplog):
    add_trigger(store, "AFTER UPDATE", "shelf", "UPDATE item SET price = 5 WHERE shelf_id = NEW.id")
    store.sql("INSERT INTO shelf VALUES (3, 0)")
    assert fleet.sent() == set()
    store.sql("UPDATE shelf SET sale = 1")
    assert fleet.sent() == CLEARED
    assert "the code of shelf writes to it" in caplog.text
    rules.describe("shelf", writes=[])
    store.sql("UPDATE shelf SET sale = 0")
    assert fleet.sent() == set()


@on("django-postgres", "sqlalchemy-mysql")
def test_a_trigger_that_changes_a_rules_column(store, fleet):
    assignment = "NEW.tenant := 'west'" if store.vendor == "postgres" else "SET NEW.tenant = 'west'"
    add_trigger(store, "BEFORE UPDATE", "item", assignment)
    store.update({"id": 1}, price=1)
    assert fleet.sent() == KETTLE | {"tag:west"}


@on("sqlalchemy-sqlite")
def test_a_constraint_that_replaces(store, fleet):
    store.outside(
        "DROP TABLE item",
        "CREATE TABLE item (id INTEGER PRIMARY KEY, sku TEXT UNIQUE ON CONFLICT REPLACE, "
        "tenant TEXT, price INTEGER, shelf_id INTEGER)",
    )
    store.restock()
    store.save(1, price=11)
    assert fleet.sent() == KETTLE
    store.save(7, sku="kettle")
    assert fleet.sent() == CLEARED | {"products:7", "slugs:kettle"}


@on("postgres")
def test_functions_and_procedures(store, rules, fleet):
    store.outside(
        "CREATE FUNCTION give_away() RETURNS void LANGUAGE sql AS 'UPDATE item SET price = 0'",
        "CREATE FUNCTION cheapest() RETURNS int LANGUAGE sql AS 'SELECT min(price) FROM item'",
        "CREATE PROCEDURE close_down() LANGUAGE sql AS 'SELECT give_away()'",
        "CREATE FUNCTION run(sql text) RETURNS void LANGUAGE plpgsql AS 'BEGIN EXECUTE sql; END'",
    )
    store.later("DROP ROUTINE give_away, cheapest, close_down, run")
    with contextlib.suppress(KeyError), store.transaction():
        store.sql("SELECT cheapest(), now(), pg_advisory_xact_lock(1)")
        assert fleet.products.get_or_load(1, store.price) == fleet.stored(1) == 10
        store.sql("SELECT give_away()")
        assert (fleet.products.get_or_load(2, store.price), fleet.stored(2)) == (0, None)
        raise KeyError
    assert fleet.sent() == set()
    blocks = ["DO $$ BEGIN PERFORM give_away(); END $$", "SELECT run('UPDATE item SET price = 1')"]
    for sql in ("SELECT give_away()", "CALL close_down()", *blocks):
        store.sql(sql)
        assert fleet.sent() >= NAMESPACES
    store.sql("SELECT run('SELECT 1')")
    assert fleet.sent() == set()
    rules.describe("run", writes=store.Shelf)
    rules.describe("public.give_away")
    store.sql("SELECT give_away()")
    assert fleet.sent() == set()
    store.sql("SELECT run('SELECT 1')")
    assert fleet.sent() == CLEARED  # Through the foreign key.


@on("django-postgres")
def test_views_and_partitions(store, fleet):
    store.outside("CREATE VIEW cheap AS SELECT * FROM item", "CREATE TABLE old () INHERITS (item)")
    store.later("DROP VIEW cheap", "DROP TABLE old")
    store.outside("INSERT INTO old SELECT * FROM item")
    for table in ("cheap", "old"):
        store.sql(f"UPDATE {table} SET price = 1")
        assert fleet.sent() == CLEARED


@on("django")
def test_a_transaction_begun_by_hand(store, fleet):
    for ending, expected in (("ROLLBACK", set()), ("COMMIT", KETTLE | TEAPOT)):
        store.sql("BEGIN")
        store.sql("UPDATE item SET price = 0 WHERE id = 1")
        store.update({"id": 2}, price=0)
        assert fleet.products.get_or_load(1, store.price) == 0
        assert (fleet.stored(1), fleet.sent()) == (None, set())
        store.sql(ending)
        assert fleet.sent() == expected
    assert fleet.products.get_or_load(1, store.price) == fleet.remote.get(1) == 0


@on("django")
def test_the_other_calls_of_a_cursor(store, fleet):
    with connections[store.alias].cursor() as cursor:
        if store.vendor == "sqlite":
            cursor.executescript("BEGIN; DELETE FROM item WHERE id = 2; COMMIT;")
        elif store.vendor == "postgres":
            with cursor.copy("COPY item (sku) FROM STDIN") as copy:
                copy.write_row(["pot"])
        else:
            store.outside("CREATE PROCEDURE give_away() UPDATE item SET price = 0")
            store.later("DROP PROCEDURE give_away")
            cursor.callproc("give_away")
    assert fleet.sent() >= NAMESPACES


@on("mysql")
@pytest.mark.parametrize("ddl", ["CREATE INDEX by_sale ON shelf (sale)", "DROP TABLE missing"])
def test_mysql_commits_ahead_of_ddl(store, fleet, ddl):
    with contextlib.suppress(KeyError, DBAPIError, DatabaseError), store.transaction():
        store.update({"id": 1}, price=1)
        store.sql(ddl)
        raise KeyError
    assert (store.price(1), fleet.sent()) == (1, KETTLE)


@on("sqlalchemy-mysql")
def test_mysqls_joins_and_its_drivers_autocommit(store, fleet):
    item, shelf = Item.__table__, Shelf.__table__
    engine = create_engine(store.url, connect_args={"autocommit": True})
    with Invalidator(fleet.here, engine) as rules, engine.connect() as connection:
        rules.track(Item, fleet.products, key="id")
        connection.execute(update(item).where(item.c.id == 1).values(price=1))
        assert fleet.sent() == {"products:1"}
        with pytest.raises(DBAPIError):
            connection.execute(item.insert().values(id=1, sku="twice"))
        assert fleet.sent() == set()
        connection.execute(update(item.join(shelf)).values({item.c.price: 2}))
        assert fleet.sent() == {"products:*"}
        both = {shelf.c.sale: 1, item.c.price: 3}
        connection.execute(update(shelf).where(item.c.shelf_id == shelf.c.id).values(both))
        assert fleet.sent() == {"products:*"}
    engine.dispose()


@on("sqlalchemy-sqlite", "django-postgres")
def test_a_migration_runs_without_the_outbox_and_a_rules_column(store, fleet):
    store.watch(fleet.there, outbox=True, relay_every="1h").track(store.Item, tags="items")
    store.outside("ALTER TABLE tiered_outbox RENAME TO away", "ALTER TABLE item DROP COLUMN tenant")
    store.later("ALTER TABLE away RENAME TO tiered_outbox")
    store.reprice_by_another_model(1, 11)
    assert fleet.sent() == {"products:1", "slugs:kettle", "tag:items"}
    store.sql("ALTER TABLE item ADD COLUMN tenant TEXT")
    assert fleet.sent() == NAMESPACES | {"tag:items"}
