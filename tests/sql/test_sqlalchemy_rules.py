"""Which keys and tags each kind of SQLAlchemy write invalidates."""

import sys

import pytest
from alchemy_shop import Book, Category, Label, Product, Review, labelled, stock
from sql_fleet import elsewhere, in_background, just_before, wait_for_a_lock
from sqlalchemy import (
    Column,
    ForeignKey,
    MetaData,
    Table,
    bindparam,
    delete,
    event,
    insert,
    lambda_stmt,
    select,
    text,
    update,
)
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.orm import Session, with_loader_criteria

from tiered import ConfigError
from tiered.contrib.sqlalchemy import Invalidator

KETTLE = {"products:1", "slugs:kettle", "tag:category:1"}
TEAPOT = {"products:2", "slugs:teapot", "tag:category:2"}
NEW = {"products:3", "slugs:a", "products:4", "slugs:b"}
CLEARED = {"products:*", "slugs:*", "tag:category:1", "tag:category:2"}
NAMESPACES = {"products:*", "slugs:*"}
with_returning = pytest.mark.parametrize("engine", ["sqlite", "postgres"], indirect=True)
only_postgres = pytest.mark.parametrize("engine", ["postgres"], indirect=True)
only_sqlite = pytest.mark.parametrize("engine", ["sqlite"], indirect=True)


@pytest.fixture
def session(invalidator, fleet, engine):
    def tags(category_id):
        return category_id and f"category:{category_id}"

    invalidator.track(Product, fleet.slugs, key="slug", tags=tags)
    with Session(engine) as session:
        yield session


def change(id, /, **values):
    def run(session):
        product = session.get(Product, id)
        for name, value in values.items():
            setattr(product, name, value)

    return run


def execute(statement, *parameters):
    return lambda session: session.execute(statement, *parameters)


table = Product.__table__
AB = [{"slug": "a"}, {"slug": "b"}]
WRITES = {
    "a column": (change(1, price=11), KETTLE),
    "nothing": (change(1, price=10), set()),
    "a key column": (
        change(1, slug="pot", category_id=2),
        KETTLE | {"slugs:pot", "tag:category:2"},
    ),
    "an expression": (change(1, slug=Product.slug + "s"), KETTLE | {"slugs:kettles"}),
    "the primary key": (change(1, id=9), KETTLE | {"products:9"}),
    "generated keys": (lambda s: s.add_all([Product(slug="a"), Product(slug="b")]), NEW),
    "a server default": (lambda s: s.add(Product()), {"products:3", "slugs:unnamed"}),
    "a delete": (lambda s: s.delete(s.get(Product, 1)), KETTLE),
    "a cascade in the database": (lambda s: s.delete(s.get(Category, 1)), KETTLE | TEAPOT),
    "a bulk update": (
        execute(update(Product).where(Product.price < 20).values(slug="x")),
        KETTLE | TEAPOT | {"slugs:x"},
    ),
    "a bulk update by key": (
        execute(update(Product), [{"id": 1, "slug": "a"}, {"id": 2, "slug": "b"}]),
        KETTLE | TEAPOT | {"slugs:a", "slugs:b"},
    ),
    "a computed primary key": (
        execute(update(Product).where(Product.id == 1).values(id=Product.id + 8)),
        KETTLE | CLEARED,
    ),
    "a bulk delete": (execute(delete(Product).where(Product.slug.like("t%"))), TEAPOT),
    "a delete of all": (execute(delete(table)), KETTLE | TEAPOT),
    "a bulk insert": (execute(insert(Product), AB), NEW),
    "an insert with returning": (execute(insert(Product).returning(Product), AB), NEW),
    "a Core insert": (execute(table.insert(), [{"url_slug": "a"}, {"url_slug": "b"}]), NEW),
    "an insert of values": (
        execute(insert(Product).values([{"id": 3, "slug": "a"}, {"id": 4, "slug": "b"}])),
        NEW,
    ),
    "legacy bulk calls": (lambda s: s.bulk_insert_mappings(Product, AB), NEW),
    "a query's update": (lambda s: s.query(Product).filter_by(id=1).update({"price": 1}), KETTLE),
    "an update with returning": (
        execute(update(Product).where(Product.id == 1).values(slug="x").returning(Product)),
        KETTLE | {"slugs:x"},
    ),
    "from_statement": (
        execute(
            select(Product).from_statement(
                update(Product).where(Product.id == 1).values(price=1).returning(Product)
            )
        ),
        KETTLE,
    ),
    "a lambda": (
        execute(lambda_stmt(lambda: table.update().where(table.c.id == 1).values(price=1))),
        KETTLE,
    ),
    "many conditions": (
        execute(
            table.update().where(table.c.url_slug.like(bindparam("like"))),
            [{"like": "k%", "price": 1}, {"like": "t%", "price": 2}],
        ),
        CLEARED,
    ),
    "an insert from a select": (
        execute(insert(table).from_select(["price"], select(table.c.price))),
        CLEARED,
    ),
    "loader criteria": (
        execute(delete(Product).options(with_loader_criteria(Product, Product.id == 1))),
        KETTLE,
    ),
    "a subquery with a limit": (
        execute(delete(table).where(table.c.id.in_(select(table.c.id).limit(1)))),
        CLEARED,
    ),
    "a key given as text": (lambda s: s.add(Product(id="07", slug="a")), {"products:7", "slugs:a"}),
    "raw SQL": (execute(text("UPDATE product SET price = 1")), KETTLE | TEAPOT),
}
# It has no RETURNING, and no LIMIT in such a subquery.
NOT_ON_MYSQL = ("returning", "from_statement", "a limit")
UNKNOWN_KEYS = ("a bulk insert", "a Core insert", "legacy bulk calls")


def test_each_kind_of_write_invalidates_its_old_and_new_rows(session, fleet, engine, subtests):
    for name, (write, expected) in WRITES.items():
        if engine.name == "mysql" and name.endswith(NOT_ON_MYSQL):
            continue
        if name in UNKNOWN_KEYS:
            expected = CLEARED - {"slugs:*"} | {"slugs:a", "slugs:b"}
        with subtests.test(name):
            session.close()
            stock(engine)
            fleet.sent()
            write(session)
            session.flush()
            assert fleet.sent() == set()
            session.commit()
            assert fleet.sent() == expected


@with_returning
def test_a_returning_result_stays_whole_for_its_caller(session, fleet):
    rows = [{"url_slug": "a"}, {"url_slug": "b"}]
    result = session.execute(table.insert().returning(table.c.url_slug, table.c.id), rows)
    assert sorted(result.all()) == [("a", 3), ("b", 4)]
    assert session.scalar(insert(Product).values(slug="c").returning(Product)).slug == "c"
    session.commit()
    assert fleet.sent() == NEW | {"products:5", "slugs:c"}


@only_postgres
def test_a_lambda_statement_is_read_with_this_calls_values(invalidator, fleet, engine):
    def reprice(id):
        return lambda_stmt(lambda: table.update().where(table.c.id == id).values(price=1))

    for id in (1, 2):
        with engine.begin() as connection:
            connection.execute(reprice(id))
        assert fleet.sent() == {f"products:{id}"}


@with_returning
def test_upserts(session, fleet, engine, caplog):
    statement = (sqlite if engine.name == "sqlite" else postgresql).insert(table)
    session.execute(statement.on_conflict_do_nothing(), {"id": 3, "url_slug": "a"})
    session.commit()
    assert fleet.sent() == {"products:3", "slugs:a"}
    session.execute(statement.on_conflict_do_nothing(), {"id": 3, "url_slug": "b"})
    session.commit()
    assert not fleet.sent() & NAMESPACES
    upsert = statement.on_conflict_do_update(index_elements=["id"], set_={"url_slug": "x"})
    session.execute(upsert, {"id": 1})
    session.commit()
    assert fleet.sent() == KETTLE | {"slugs:x"}
    source = select(table.c.id).where(table.c.id == 2)
    session.execute(upsert.from_select(["id"], source).returning(table.c.id))
    session.commit()
    assert fleet.sent() == CLEARED
    assert "invalidates all of namespace 'slugs': an upsert" in caplog.text


def test_the_old_values_are_those_of_the_database_not_of_the_object(session, fleet, engine):
    session.expire_on_commit = False
    kettle = session.get(Product, 1)
    session.commit()
    with engine.begin() as connection:
        connection.execute(text("UPDATE product SET url_slug = 'renamed' WHERE id = 1"))
    kettle.price = 11
    session.commit()
    assert "slugs:renamed" in fleet.sent()


@only_postgres
def test_a_rename_that_commits_while_the_update_waits_is_seen(session, fleet, engine, postgres):
    with engine.connect() as other:
        other.execute(text("UPDATE product SET url_slug = 'renamed' WHERE id = 1"))
        writer = in_background(lambda: (change(1, slug="mine")(session), session.commit()))
        wait_for_a_lock(postgres)
        other.commit()
    writer.join()
    assert {"slugs:renamed", "slugs:mine"} <= fleet.sent()


@only_postgres
def test_a_row_that_slips_in_ahead_of_a_bulk_update_is_covered(session, fleet, engine, monkeypatch):
    def slip_in():
        with engine.begin() as other:
            other.execute(text("INSERT INTO product (price, kind) VALUES (5, 'product')"))

    just_before(monkeypatch, "UPDATE", lambda: elsewhere(slip_in))
    session.execute(update(Product).where(Product.price < 20).values(price=1))
    session.commit()
    assert fleet.sent() >= CLEARED


def test_too_many_rows_clear_instead(session, fleet, monkeypatch):
    monkeypatch.setattr("tiered.contrib._sql.rows.row_reader.MAX_ROWS", 1)
    session.execute(update(Product).values(price=1))
    session.commit()
    assert fleet.sent() == NAMESPACES


def test_many_to_many_orphans_and_set_null(invalidator, fleet, engine):
    invalidator.track(Product.labels, tags=lambda product_id, label_id: f"{product_id}-{label_id}")
    invalidator.track(Review, fleet.slugs, key=("product_id", "id"))
    with Session(engine) as session:
        kettle = session.get(Product, 1)
        kettle.labels = [session.get(Label, 1), session.get(Label, 2)]
        kettle.reviews = [Review(id=7), Review(id=8)]
        session.commit()
        assert fleet.sent() == {"tag:1-1", "tag:1-2", "slugs:(1,7)", "slugs:(1,8)"}
        kettle.labels.remove(session.get(Label, 1))
        kettle.reviews.remove(session.get(Review, 7))
        session.get(Product, 2).label_id = 2
        session.commit()
        assert fleet.sent() == {"tag:1-1", "slugs:(1,7)", "products:2"}
        invalidator.track(Product, tags=lambda label_id: f"label-{label_id}")
        session.delete(session.get(Label, 2))
        session.commit()
        assert fleet.sent() == {"tag:1-2", "products:2", "tag:label-2", "tag:label-None"}
        assert session.execute(labelled.select()).all() == []


def test_joined_inheritance(session, invalidator, fleet):
    invalidator.track(Book, fleet.here.namespace("isbn"), key="isbn")
    book = Book(slug="tea", isbn="978")
    session.add(book)
    session.commit()
    expected = {"products:3", "slugs:tea", "isbn:978"}
    assert fleet.sent() == expected
    book.price = 1
    session.commit()
    assert fleet.sent() == expected
    book.isbn = "979"
    session.commit()
    assert fleet.sent() == expected | {"isbn:979"}
    change(1, price=2)(session)
    session.execute(update(Product).where(Product.slug == "teapot").values(price=2))
    session.commit()
    assert fleet.sent() == KETTLE | TEAPOT
    session.delete(book)
    session.commit()
    assert fleet.sent() == {"products:3", "slugs:tea", "isbn:979"}


@with_returning
@pytest.mark.filterwarnings("error")
def test_bulk_statements_under_joined_inheritance(session, invalidator, fleet):
    invalidator.track(Book, fleet.here.namespace("isbn"), key="isbn")
    rows = [{"slug": "a", "isbn": "1"}, {"slug": "b", "isbn": "2"}]
    books = session.scalars(insert(Book).returning(Book), rows)
    assert sorted(book.isbn for book in books) == ["1", "2"]
    session.commit()
    assert fleet.sent() == NEW | {"isbn:1", "isbn:2"}
    session.execute(update(Book), [{"id": 3, "slug": "c", "isbn": "3"}])
    session.commit()
    assert fleet.sent() == {"products:3", "slugs:a", "slugs:c", "isbn:1", "isbn:3"}


@only_postgres
def test_an_insert_that_does_nothing_invalidates_nothing(session, fleet):
    session.execute(text("CREATE UNIQUE INDEX once ON product (url_slug)"))
    session.execute(postgresql.insert(table).values(url_slug="kettle").on_conflict_do_nothing())
    session.execute(text("DROP INDEX once"))
    session.commit()
    assert fleet.sent() == set()


@only_sqlite
def test_an_update_that_replaces_widens(session, fleet):
    session.execute(table.update().prefix_with("OR REPLACE").where(table.c.id == 1).values(id=2))
    session.commit()
    assert fleet.sent() == CLEARED


@only_sqlite
def test_a_foreign_key_to_a_table_with_no_model_breaks_no_write(session, invalidator, fleet):
    notes = Table("notes", MetaData(), Column("id", ForeignKey("other.id", ondelete="CASCADE")))
    invalidator.track(notes, tags="notes")
    change(1, price=11)(session)
    session.commit()
    assert fleet.sent() == KETTLE


@only_sqlite
def test_closed_invalidators_do_not_pile_up_on_an_engine(fleet, engine):
    for _ in range(sys.getrecursionlimit()):
        Invalidator(fleet.here, engine).close()
    with Invalidator(fleet.here, engine) as last, engine.begin() as connection:
        last.track(Product, fleet.products, key="id")
        connection.execute(table.delete())
    assert fleet.sent() == {"products:1", "products:2"}


def test_a_rule_on_the_primary_key_costs_no_query(invalidator, engine):
    statements = []
    with Session(engine) as session:
        kettle = session.get(Product, 1)
        event.listen(engine, "before_cursor_execute", lambda *given: statements.append(given[2]))
        kettle.price = 11
        session.add(Product(slug="a"))
        session.commit()
    assert sorted(sql.split()[0] for sql in statements) == ["INSERT", "UPDATE"]


def test_raw_writes_are_announced(session, invalidator, fleet):
    invalidator.announce(session, Product, {"id": 1, "slug": "kettle", "category_id": 1})
    session.execute(text("SELECT 1"))
    with invalidator.untracked():
        session.execute(update(Product).values(price=1))
    assert fleet.sent() == set()
    session.commit()
    assert fleet.sent() == KETTLE
    invalidator.announce(session, Product, {"id": 2})
    session.commit()
    assert fleet.sent() == {"products:2", "slugs:*"}
    invalidator.announce(session, Product)
    session.commit()
    assert fleet.sent() == NAMESPACES


@only_postgres
def test_a_rule_that_raises_lets_the_write_through_and_clears(invalidator, fleet, engine, caplog):
    invalidator.track(Product, fleet.slugs, key=lambda slug: slug.no_such_method())
    invalidator.track(Product, fleet.here.namespace("lists"), tags="catalogue")
    with Session(engine) as session, session.begin():
        change(1, price=11)(session)
    assert fleet.sent() == {"products:1", "slugs:*", "lists:*", "tag:catalogue"}
    assert "its function raised AttributeError" in caplog.text


@only_postgres
def test_a_tenants_schema_is_read_where_it_is_written(session, fleet, engine):
    session.execute(text("CREATE SCHEMA acme"))
    session.execute(text("CREATE TABLE acme.product AS SELECT * FROM product"))
    session.execute(text("UPDATE acme.product SET url_slug = 'theirs'"))
    options = {"schema_translate_map": {None: "acme"}}
    statement = update(Product).where(Product.id == 1).values(price=1)
    session.execute(statement, execution_options=options)
    session.execute(text("DROP SCHEMA acme CASCADE"))
    session.commit()
    assert "slugs:theirs" in fleet.sent()


@only_sqlite
def test_mistakes_are_named(invalidator, fleet, engine):
    track, products = invalidator.track, fleet.products
    for message, mistake in {
        "no column 'product'.*id, slug": lambda: track(Product, products, key=lambda product: 1),
        "no column 'url_slug'": lambda: track(Product, products, key="url_slug"),
        "needs its namespace": lambda: track(Product, key="id"),
        "belongs to another cache": lambda: track(Product, fleet.remote, key="id"),
        "not a str: pass what cache.namespace": lambda: track(Product, "products", key="id"),
        "a tuple of names": lambda: track(Product, products, key=["id"]),
        "many-to-many relationship, not Product.reviews": lambda: track(Product.reviews, products),
        "expected an Engine": lambda: Invalidator(fleet.here, Session()),
        "Base.metadata": lambda: Invalidator(fleet.here, engine, outbox=True),
        "has no outbox": invalidator.relay,
        "Label is not tracked": lambda: invalidator.announce(session, Label),
    }.items():
        with Session(engine) as session, pytest.raises(ConfigError, match=message):
            mistake()
