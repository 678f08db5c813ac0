"""Statements that look plainer than they are: no value outlives them."""

import pytest
from sql_fleet import elsewhere
from stores import on


@pytest.fixture
def around(store, fleet):
    """A query's cached rows before and after a write. They must be the database's."""
    store.watch(fleet.here).track(store.Item)
    cached = fleet.products.cached(lambda query: store.sql(query))

    def around(query, write, parameters=None):
        cached(query)  # Under a router, a namespace's first value is not cached.
        before = cached(query)
        store.sql(write, parameters)
        assert before != store.sql(query) == cached(query)

    return around


@on("sqlalchemy-postgres")
@pytest.mark.parametrize("schema", ["public.", ""])
def test_a_function_with_the_name_of_a_built_in_one(store, around, schema):
    store.outside(
        "CREATE FUNCTION upper(int) RETURNS int RETURN (SELECT price FROM item WHERE id = $1)",
        "CREATE VIEW top AS SELECT upper(1)",
        "CREATE FUNCTION reverse(int) RETURNS void LANGUAGE sql AS 'UPDATE item SET price = $1'",
    )
    store.later("DROP FUNCTION public.upper, public.reverse CASCADE")
    around(f"SELECT {schema}upper(1)", "UPDATE item SET price = 1")
    around("SELECT * FROM top", "UPDATE item SET price = 3")
    around("SELECT price FROM item WHERE id = 1", f"SELECT {schema}reverse(2)")


@on("sqlalchemy-postgres", "django-mysql")
def test_a_view_whose_function_writes(store, around):
    raises = "UPDATE item SET price = price + 1"
    body = {
        "postgres": f"LANGUAGE sql AS '{raises}; SELECT 1'",
        "mysql": f"DETERMINISTIC BEGIN {raises}; RETURN 1; END",
    }
    store.outside(
        f"CREATE FUNCTION bump() RETURNS int {body[store.vendor]}",
        "CREATE VIEW bumps AS SELECT bump() AS done",
        "CREATE VIEW report AS SELECT done FROM bumps",
    )
    store.later("DROP VIEW report", "DROP VIEW bumps", "DROP FUNCTION bump")
    around("SELECT price FROM item WHERE id = 1", "SELECT * FROM report")


@on("sqlalchemy-postgres")
@pytest.mark.parametrize("depth", [2, 20])
def test_a_nested_comment_hides_no_write(around, depth):
    comment = "/* " * depth + "*/ SELECT " * (depth - 1) + "*/"
    around("SELECT price FROM item WHERE id = 1", f"{comment} UPDATE item SET price = 1")


@on("sqlalchemy-postgres")
def test_a_rows_version_changes_with_any_column(around):
    around("SELECT xmin FROM item WHERE id = 1", "UPDATE item SET price = 1 WHERE id = 1")


@on("django-sqlite")
def test_rowid_is_the_primary_key(around):
    around("SELECT price FROM item WHERE id = 9", "UPDATE item SET rowid = 9 WHERE id = 1")


@on("sqlalchemy-sqlite")
def test_a_row_that_is_replaced_by_its_rowid(store, fleet):
    store.watch(fleet.here).track(store.Item, fleet.slugs, key="sku")
    fleet.slugs.set("kettle", 10)
    store.sql("REPLACE INTO item (rowid, sku) VALUES (1, 'pot')")
    assert fleet.slugs.get("kettle") is None


@on("django-postgres")
def test_a_table_that_is_made_of_deleted_rows(around):
    for id in (1, 2):
        gone = f"WITH gone AS (DELETE FROM item WHERE id = {id} RETURNING *) TABLE gone"
        around("SELECT id FROM item", f"CREATE TEMP TABLE moved ON COMMIT DROP AS {gone}")


@on("sqlalchemy-postgres")
def test_a_function_that_is_called_as_a_column(store, around):
    store.outside(
        "CREATE FUNCTION worth(shelf) RETURNS bigint STABLE "
        "RETURN (SELECT sum(price) FROM item WHERE shelf_id = $1.id)",
        "CREATE FUNCTION halve(shelf) RETURNS int LANGUAGE sql "
        "AS 'UPDATE item SET price = price / 2 RETURNING 1'",
        "CREATE FUNCTION priced(int) RETURNS int RETURN (SELECT price FROM item WHERE id = $1)",
    )
    store.later("DROP FUNCTION worth, halve, priced")
    around("SELECT s.worth FROM shelf s WHERE id = 1", "UPDATE item SET price = 8")
    around("SELECT price FROM item WHERE id = 1", "SELECT shelf.halve FROM shelf")
    around("SELECT (1).priced", "UPDATE item SET price = 7")
    around("SELECT i.to_jsonb FROM item i WHERE id = 1", "UPDATE item SET price = 6 WHERE id = 1")


@on("django-mysql")
def test_mysqls_function_with_the_name_of_another_databases_built_in_one(store, around):
    store.outside(
        "CREATE FUNCTION strpos(n int) RETURNS int RETURN (SELECT price FROM item WHERE id = n)"
    )
    store.later("DROP FUNCTION strpos")
    around("SELECT strpos(1)", "UPDATE item SET price = 1")


@on("django-mysql")
def test_a_function_that_writes_in_a_set(store, around):
    body = "BEGIN UPDATE item SET price = 1; RETURN 1; END"
    store.outside(f"CREATE FUNCTION reprice() RETURNS int DETERMINISTIC {body}")
    store.later("DROP FUNCTION reprice")
    around("SELECT price FROM item WHERE id = 1", "SET @done = reprice()")


@on("django-sqlite")
def test_a_temporary_trigger(store, around):
    price = "SELECT price FROM item WHERE id = 1"
    store.sql("UPDATE shelf SET sale = 2")
    store.sql("CREATE TEMP TRIGGER t AFTER UPDATE ON shelf BEGIN UPDATE item SET price = 1; END")
    elsewhere(store.sql, "UPDATE shelf SET sale = 3")  # This connection does not have it.
    around(price, "UPDATE shelf SET sale = 4")
    store.sql("CREATE TEMP TABLE inbox (n int)")
    store.sql("INSERT INTO inbox VALUES (1)")
    store.sql("CREATE TRIGGER u AFTER INSERT ON inbox BEGIN UPDATE item SET price = NEW.n; END")
    around(price, "INSERT INTO inbox VALUES (2)")


@on("django-postgres")
def test_a_write_through_a_temporary_view(store, around):
    store.sql("CREATE TEMP VIEW prices AS SELECT id, price FROM item")
    around("SELECT price FROM item WHERE id = 1", "UPDATE prices SET price = 1")
    store.sql("DROP VIEW prices")  # The server would drop it only some time after the close.


@on("sqlalchemy-postgres", "django-sqlite")
def test_a_cast_changes_the_value(around):
    by_sku = "SELECT id FROM item WHERE sku = '{}'"
    around(by_sku.format(7), "UPDATE item SET sku = CAST('007' AS integer) WHERE id = 1")
    write = "INSERT INTO item (id, sku) VALUES (3, CAST(:sku AS integer))"
    around(by_sku.format(8), write, {"sku": "008"})


@pytest.mark.parametrize(
    ("store", "query"),
    [
        ("sqlalchemy-sqlite", "SELECT date() FROM item"),
        ("sqlalchemy-postgres", "SELECT user FROM item"),
    ],
    indirect=["store"],
)
def test_other_names_for_today_and_the_current_user(store, fleet, query):
    store.watch(fleet.here).cache_queries(store.everything)
    store.sql(query)
    store.sql('SELECT sku AS "user" FROM item')
    assert fleet.here.namespace("sql.item").stats().loads == 1
