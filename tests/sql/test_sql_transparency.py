"""A watched statement does what an unwatched one does, and the odd ones leave nothing stale."""

import contextlib
import io
import sqlite3
import weakref

import alchemy_shop
import pytest
from django.db import DatabaseError, connections
from sql_fleet import elsewhere
from sqlalchemy import create_engine
from sqlalchemy.exc import DBAPIError
from stores import Item, each_database, each_orm, on
from support import eventually

from tiered.contrib.sqlalchemy import Invalidator

ERRORS = (DatabaseError, DBAPIError)
TOTAL = "SELECT count(*), sum(price) FROM item"
POSTED = "SELECT count(*) FROM tiered_outbox"


@pytest.fixture
def invalidator(store, fleet):
    invalidator = store.watch(fleet.here, outbox=True, relay_every="1h")
    invalidator.track(store.everything)
    invalidator.track(store.Item, fleet.slugs, key="sku")
    return invalidator


@pytest.fixture
def is_fresh(store, fleet, invalidator):
    """Whether a cached query equals a fresh one. It is cached anew for the next time."""

    def is_fresh(sql=TOTAL):
        values = [fleet.products.get_or_load(sql, store.sql) for _ in range(3)]
        assert fleet.products.lookup(sql, store.sql).source == "local"
        return values[0] == store.outside(sql)

    assert is_fresh()
    return is_fresh


@on("postgres")
def test_a_role_that_may_only_delete(store, is_fresh):
    store.outside("CREATE ROLE clerk", "GRANT SELECT, DELETE ON item TO clerk")
    store.later("DROP OWNED BY clerk", "DROP ROLE clerk")
    with store.transaction():
        store.sql("SET LOCAL ROLE clerk")
        store.sql("DELETE FROM item WHERE tenant = 'north'")
    assert is_fresh()
    assert store.outside(POSTED) == [(1,)]


@on("postgres")
def test_a_condition_with_an_effect_runs_once(store, is_fresh):
    store.outside("CREATE SEQUENCE turn")
    store.later("DROP SEQUENCE turn")
    store.sql("DELETE FROM item WHERE id = (SELECT nextval('turn'))")
    assert (store.outside("SELECT id FROM item"), is_fresh()) == ([(2,)], True)


@on("postgres")
def test_a_search_path_without_the_outbox(store, is_fresh):
    with store.transaction():
        store.sql("SET LOCAL search_path = pg_catalog")
        store.sql("UPDATE public.item SET price = 1")
    assert (store.outside(POSTED), is_fresh()) == ([(1,)], True)


@on("sqlalchemy-postgres", "django-postgres", "sqlalchemy-mysql", "django-mariadb")
def test_a_read_only_transaction_calls_code_that_is_not_understood(store, is_fresh):
    body = "BEGIN IF true THEN RETURN (SELECT count(*) FROM item); END IF; END"
    language = (
        f"LANGUAGE plpgsql AS $$ {body} $$"
        if store.vendor == "postgres"
        else f"READS SQL DATA {body}"
    )
    store.outside(f"CREATE FUNCTION items() RETURNS int {language}")
    store.later("DROP FUNCTION items")
    with store.transaction():
        store.sql("SET TRANSACTION READ ONLY")
        assert store.sql("SELECT items()") == [(2,)]
    assert store.outside(POSTED) == [(0,)]


@on("django-mysql", "sqlalchemy-mariadb")
def test_lock_tables(store, is_fresh):
    with store.session() if hasattr(store, "session") else contextlib.nullcontext() as store._open:
        store.sql("LOCK TABLES item WRITE")
        store.sql("UPDATE item SET price = 1 WHERE tenant = 'north'")
        with pytest.raises(ERRORS, match="was not locked"):
            store.sql("SELECT * FROM tiered_outbox")
        store.sql("UNLOCK TABLES")
    store._open = None
    assert (store.outside(POSTED), is_fresh()) == ([(1,)], True)


@on("django-mysql", "sqlalchemy-mariadb")
def test_found_rows(store, fleet, invalidator):
    def page(_):
        with store.transaction():
            store.sql("SELECT SQL_CALC_FOUND_ROWS id FROM shelf LIMIT 1")
            return store.sql("SELECT FOUND_ROWS()")

    assert page(1) == fleet.products.get_or_load(1, page) == [(2,)]


@on("mariadb")
def test_what_only_mariadb_says(store, is_fresh):
    for sql in (
        "SET STATEMENT max_statement_time = 9 FOR UPDATE item SET price = 1 WHERE id = 1",
        "BEGIN NOT ATOMIC UPDATE item SET price = 2; END",
        "EXECUTE IMMEDIATE 'UPDATE item SET price = 3'",
        "ANALYZE UPDATE item SET price = 4",
        "DELETE FROM item WHERE id = 1 RETURNING id",
        "CREATE OR REPLACE TABLE item (id int, sku text, tenant text, price int, shelf_id int)",
    ):
        store.sql(sql)
        assert is_fresh(), sql


@on("sqlalchemy-postgres", "django-mysql")
@pytest.mark.parametrize("lock", ["FOR UPDATE", "FOR SHARE"])
def test_a_load_that_locks_rows_is_not_stored(store, fleet, invalidator, lock):
    for _ in range(3):
        with store.transaction():
            result = fleet.products.lookup(1, lambda _: store.sql(f"SELECT id FROM item {lock}"))
            assert result.source == "origin"


@on("postgres")
@pytest.mark.parametrize(
    "body", ["PERFORM FROM item FOR UPDATE", "PERFORM pg_advisory_xact_lock(1)"]
)
def test_nor_is_one_whose_routine_locks(store, fleet, invalidator, body):
    store.outside(
        f"CREATE FUNCTION grab() RETURNS int LANGUAGE plpgsql AS $$ BEGIN {body}; RETURN 1; END $$"
    )
    store.later("DROP FUNCTION grab")
    sources = [
        fleet.products.lookup(1, lambda _: store.sql("SELECT grab()")).source for _ in range(3)
    ]
    assert sources == ["origin"] * 3


@each_database
def test_nor_is_one_that_reads_a_temporary_table(store, fleet, invalidator):
    store.sql("CREATE TEMPORARY TABLE dear AS SELECT * FROM item")
    for count in (2, 2, 1):
        store.sql(f"DELETE FROM dear WHERE id > {count}")
        assert (
            fleet.products.get_or_load(1, lambda _: len(store.sql("SELECT id FROM dear"))) == count
        )


@each_database
def test_a_temporary_table_costs_no_other_entry(store, fleet, is_fresh):
    for sql in ("CREATE TEMPORARY TABLE t (n int)", "INSERT INTO t VALUES (1)", "DROP TABLE t"):
        store.sql(sql)
        assert fleet.products.lookup(TOTAL, store.sql).source == "local"


@on("postgres")
def test_partitions(store, is_fresh):
    store.outside(
        "DROP TABLE item",
        "CREATE TABLE item (id int, sku text, tenant text, price int, shelf_id int) "
        "PARTITION BY LIST (id)",
        *(f"CREATE TABLE part_{n} PARTITION OF item FOR VALUES IN ({n})" for n in (1, 2, 3)),
    )
    store.restock()
    store.later("DROP TABLE IF EXISTS part_2")
    store.sql("COMMENT ON TABLE shelf IS ''"), store.sql("CREATE INDEX ON shelf (sale)")
    for sql in (
        "INSERT INTO part_3 VALUES (3, 'pot', 'west', 1, 1)",
        "TRUNCATE part_3",
        "DROP TABLE part_1",
        "ALTER TABLE item DETACH PARTITION part_2",
    ):
        store.sql(sql)
        assert is_fresh(), sql


@on("postgres")
def test_a_trigger_that_keeps_to_its_row_leaves_the_rules_exact(store, fleet, invalidator):
    store.outside(
        "CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql "
        "AS 'BEGIN NEW.sale = 9; RETURN NEW; END'",
        "CREATE TRIGGER touch BEFORE UPDATE ON shelf FOR EACH ROW EXECUTE FUNCTION touch()",
    )
    store.later("DROP FUNCTION touch CASCADE")
    with store.transaction():
        store.update({"id": 1}, price=1)
        store.sql("UPDATE shelf SET sale = 1")
    assert fleet.sent() == {"slugs:kettle"}


@on("postgres")
@pytest.mark.parametrize("by_hand", [False, True])
def test_a_commit_that_rolls_back(store, fleet, invalidator, by_hand):
    with store.transaction():
        store.update({"id": 1}, price=1)
        fleet.products.set(1, 1)
        with pytest.raises(ERRORS):
            store.sql("SELECT 1 / 0")
        if by_hand:
            store.sql("COMMIT")
    assert (store.price(1), fleet.stored(1), fleet.sent()) == (10, None, set())


@on("django-postgres", "django-mysql")
def test_a_transaction_that_is_prepared_by_hand(store, fleet, is_fresh):
    begin, prepare, commit = {
        "postgres": ("BEGIN", ["PREPARE TRANSACTION 'x'"], "COMMIT PREPARED 'x'"),
        "mysql": ("XA START 'x'", ["XA END 'x'", "XA PREPARE 'x'"], "XA COMMIT 'x'"),
    }[store.vendor]
    for sql in (begin, "UPDATE item SET price = 1", *prepare):
        store.sql(sql)
    try:
        assert elsewhere(lambda: (is_fresh(), connections.close_all())[0])
    finally:
        store.sql(commit)
    assert is_fresh()


@on("sqlalchemy-postgres")
@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
@pytest.mark.parametrize("autocommit", [False, True])
def test_copy_on_the_drivers_own_cursor(store, fleet, driver, autocommit):
    options = {"isolation_level": "AUTOCOMMIT"} if autocommit else {}
    engine = create_engine(store.engine.url.set(drivername=f"postgresql+{driver}"), **options)

    def copy(*, out, sku=""):
        file = io.StringIO(sku)
        with contextlib.closing(engine.raw_connection()) as connection:
            cursor = connection.cursor()
            if driver == "psycopg":
                with cursor.copy(
                    f"COPY item (sku) {'TO STDOUT' if out else 'FROM STDIN'}"
                ) as stream:
                    file.write(b"".join(stream).decode()) if out else stream.write(sku)
            elif sku == "cup":
                cursor.copy_expert("COPY item (sku) FROM STDIN", file)
            else:
                (cursor.copy_to if out else cursor.copy_from)(file, "item", columns=["sku"])
            connection.commit()
        return len(file.getvalue().split())

    with Invalidator(fleet.here, engine, outbox=alchemy_shop.Base.metadata) as invalidator:
        invalidator.track(Item)
        for count, sku in enumerate(["pot", "cup", "jug"], 2):
            assert (
                fleet.products.get_or_load(1, lambda _: copy(out=True)) == fleet.stored(1) == count
            )
            copy(out=False, sku=sku)
    engine.dispose()


@on("sqlalchemy-sqlite")
def test_a_write_by_a_node_of_the_last_release(store, fleet, is_fresh):
    """It sends the table's tag and the row's, and none for a column."""
    store.outside("UPDATE item SET price = 1 WHERE id = 1")
    fleet.there.invalidate_tags("sql:item", "sql:item:id=1")
    eventually(is_fresh)


@each_orm
def test_one_warning_for_a_table_that_nothing_follows(store, fleet, caplog):
    store.watch(fleet.here).track(store.everything, exclude=[store.Shelf, "item"])
    store.outside("CREATE TABLE visit (id int)")
    store.later("DROP TABLE visit")
    for key in range(3):
        fleet.products.get_or_load(key, lambda _: store.sql("SELECT 1 FROM item, shelf, visit"))
    assert [record.message.count("the table visit") for record in caplog.records] == [1]
    store.save(1, price=1)
    assert fleet.stored(2) == []


@on("django-sqlite")
def test_two_writers_of_the_outbox_that_are_in_no_transaction(store, fleet):
    invalidator = store.watch(fleet.here, outbox=True)
    invalidator.track(store.everything)
    connection = connections[store.alias]
    connection.ensure_connection()
    ((rowid,),) = store.sql("SELECT last_insert_rowid()")
    rival = "INSERT INTO tiered_outbox (rowid, id, version, prefix, payload, created, epoch, sent) "

    def overtake(sql):
        if sql.startswith('INSERT INTO "tiered_outbox"'):
            with contextlib.suppress(sqlite3.OperationalError):  # It has to wait.
                other.execute(f"{rival} VALUES (?, 'rival', 1, '', '', 0, '', 0)", [rowid])

    path = connection.settings_dict["NAME"]
    with contextlib.closing(sqlite3.connect(path, timeout=0, isolation_level=None)) as other:
        connection.connection.set_trace_callback(overtake)
        invalidator.announce(store.Item, {"id": 1})
    assert store.outside("SELECT count(*) FROM tiered_outbox") == [(1,)]


@on("django-sqlite")
def test_a_closed_connection_raises_djangos_error(store, fleet):
    store.watch(fleet.here).track(store.everything)
    cursor = connections[store.alias].cursor()
    write = "UPDATE item SET price = %s", [[1], [2]]
    cursor.executemany(*write)
    cursor.connection.close()
    with pytest.raises(DatabaseError):
        cursor.executemany(*write)


@on("django-postgres")
def test_a_closed_connection_is_freed_without_the_collector(store, fleet):
    store.watch(fleet.here).track(store.everything)
    store.price(1)
    connection = connections[store.alias]
    interceptor = weakref.ref(connection.tiered_interceptor)
    connection.close()
    assert interceptor() is None
