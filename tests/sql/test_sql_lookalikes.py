"""Statements that look plainer than they are: no value outlives them."""

import pytest
from stores import on


@pytest.fixture
def around(store, fleet):
    """A query's cached rows before and after a write. They must be the database's."""
    store.watch(fleet.here).track(store.Item)
    cached = fleet.products.cached(lambda query: store.sql(query))

    def around(query, write):
        before = cached(query)
        store.sql(write)
        assert before != store.sql(query) == cached(query)

    return around


@on("sqlalchemy-postgres")
def test_a_schemas_function_with_the_name_of_a_built_in_one(store, around):
    store.outside(
        "CREATE FUNCTION rank(int) RETURNS int RETURN (SELECT price FROM item WHERE id = $1)",
        "CREATE FUNCTION reverse(int) RETURNS void LANGUAGE sql AS 'UPDATE item SET price = $1'",
    )
    store.later("DROP FUNCTION public.rank, public.reverse")
    around("SELECT public.rank(1)", "UPDATE item SET price = 1")
    around("SELECT price FROM item WHERE id = 1", "SELECT public.reverse(2)")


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
