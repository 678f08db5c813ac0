"""`track(Model)`: a load follows the tables and rows that it reads."""

import asyncio
import contextlib
import pickle
import uuid
from datetime import UTC, datetime
from decimal import Decimal
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import alchemy_shop
import pytest
from django.db.models import Count, Prefetch
from django.utils.functional import SimpleLazyObject
from sql_fleet import elsewhere
from sqlalchemy import (
    Column,
    DateTime,
    MetaData,
    Numeric,
    Table,
    Uuid,
    create_engine,
    select,
    update,
)
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session, selectinload
from stores import Item, each_database, each_orm, on

from tiered import ConfigError
from tiered.contrib.sqlalchemy import Invalidator


class Loads:
    """Named loaders, and which of them a write has made load again."""

    def __init__(self, namespace, **loaders):
        self._namespace, self._loaders = namespace, loaders
        self.warm()

    def warm(self):
        """Under a router, the first loads show which models it is to be asked about."""
        self.again()
        self.again()

    def again(self):
        loaded = set()
        for name, loader in self._loaders.items():
            value = self._namespace.get_or_load(name, lambda key: loaded.add(key) or [loader()])  # noqa: B023
            assert value == [loader()], name
        return loaded


@pytest.fixture
def rules(store, fleet):
    rules = store.watch(fleet.here)
    rules.track(store.everything)
    return rules


def test_lists_joins_and_rows(store, rules, fleet):
    def sql(text, **parameters):
        return lambda: store.sql(text, parameters or None)

    loads = Loads(
        fleet.products,
        kettle=lambda: store.price(1),
        absent=lambda: store.price(7),
        raw_teapot=sql("SELECT price FROM item i WHERE i.id = :id AND price > 0", id=2),
        both=sql("SELECT price FROM item WHERE id IN (1, 2) ORDER BY id"),
        either=sql("SELECT price FROM item WHERE id = 1 OR price = 5 ORDER BY id"),
        list=lambda: store.prices(tenant="south"),
        count=sql("SELECT count(*) FROM item"),
        join=sql("SELECT sale FROM item JOIN shelf ON shelf.id = shelf_id WHERE item.id = 1"),
        subquery=sql("SELECT id FROM shelf WHERE id = 1 AND sale < (SELECT max(price) FROM item)"),
        shelf=sql("SELECT sale AS item FROM shelf WHERE id = 2"),
        nothing=sql("SELECT 1"),
    )
    prices, rows = {"either", "list", "subquery"}, {"kettle", "absent", "raw_teapot", "both"}
    assert loads.again() == set()
    store.sql("UPDATE item SET price = 11 WHERE id = 1")
    assert loads.again() == prices | {"kettle", "both"}
    store.update({"tenant": "south"}, price=5)
    assert loads.again() == prices | rows
    store.save(7, sku="pot")
    assert loads.again() == prices | {"count", "absent"}
    store.sql("UPDATE shelf SET sale = 5 WHERE id = 2")
    assert loads.again() == {"join", "shelf"}
    store.delete(store.Shelf, id=1)
    assert loads.again() == prices | rows | {"count", "join"}


@each_orm
def test_another_node_and_an_outer_value_follow_too(store, rules, fleet):
    price = fleet.products.cached(lambda id: store.price(id))
    label = fleet.slugs.cached(lambda id: f"{price(id)} EUR")
    assert (price(1), label(1), label(2)) == (10, "10 EUR", "10 EUR")
    labels = fleet.there.namespace("slugs")
    assert labels.get_many([1, 2]) == {1: "10 EUR", 2: "10 EUR"}
    store.save(1, price=11)
    assert fleet.there.catch_up()
    assert labels.get_many([1, 2]) == {2: "10 EUR"}


@each_orm
def test_a_transaction_reads_its_own_write(store, rules, fleet):
    total = fleet.products.cached(lambda: sum(store.prices()))
    assert total() == 20
    with store.transaction():
        store.update({"id": 1}, price=11)
        assert (total(), elsewhere(total)) == (21, 20)
    assert total() == 21


@each_orm
def test_a_write_during_the_load(store, rules, fleet):
    def overtaken(id):
        price = store.price(id)
        store.update({"id": id}, price=11)
        return price

    assert fleet.products.get_or_load(1, overtaken) == 10
    assert fleet.stored(1) is None


@on("postgres")
def test_a_loader_may_recover_from_an_error_by_a_savepoint(store, rules, fleet):
    def load(id):
        with store.transaction():
            with contextlib.suppress(Exception), store.transaction():
                store.sql("SELECT 1 / 0")
            return store.price(id)

    assert fleet.products.get_or_load(1, load) == 10


@each_orm
@pytest.mark.parametrize("tracked_too", [False, True])
def test_a_rule_narrows_what_it_names_and_other_readers_stay_right(store, fleet, tracked_too):
    rules = store.watch(fleet.here)
    rules.track(store.Item, tags=lambda tenant: tenant)
    if tracked_too:
        rules.track(store.everything)
    many = f"SELECT sum(price) FROM item WHERE id IN ({', '.join(map(str, range(2, 400)))})"
    loads = Loads(
        fleet.products,
        north=lambda: store.prices(tenant="north"),
        south=lambda: store.prices(tenant="south"),
        every=store.prices,
        many=lambda: store.sql(many),
    )
    store.update({"sku": "kettle"}, price=11)
    assert loads.again() == {"north", "every", "many"}


@each_database
def test_views_and_stored_functions(store, rules, fleet):
    store.outside(
        "CREATE VIEW cheap AS SELECT min(price) AS price FROM item",
        "CREATE VIEW cheaper AS SELECT price - 1 AS price FROM cheap",
    )
    store.later("DROP VIEW cheaper", "DROP VIEW cheap")
    loaders = {"view": lambda: store.sql("SELECT * FROM cheaper")}
    if store.vendor != "sqlite":
        body = {"postgres": "LANGUAGE sql", "mysql": "READS SQL DATA"}[store.vendor]
        store.outside(f"CREATE FUNCTION low() RETURNS int {body} RETURN (SELECT * FROM cheap)")
        store.later("DROP FUNCTION low")
        loaders["function"] = lambda: store.sql("SELECT low()")
    loads = Loads(fleet.products, **loaders)
    store.sql("UPDATE shelf SET sale = 3")
    assert loads.again() == set()
    store.save(1, price=5)
    assert loads.again() == set(loaders)
    rules.describe("cheaper", reads=[store.Shelf, "item"])
    fleet.products.clear()
    loads.warm()
    store.sql("UPDATE shelf SET sale = 4")
    assert loads.again() == {"view"}


@each_database
def test_a_view_that_is_made_anew(store, rules, fleet):
    store.outside("CREATE VIEW cheap AS SELECT min(price) AS price FROM item")
    store.later("DROP VIEW cheap")
    loads = Loads(fleet.products, view=lambda: store.sql("SELECT * FROM cheap"), list=store.prices)
    store.sql("DROP VIEW cheap")
    store.sql("CREATE VIEW cheap AS SELECT min(price) - 1 AS price FROM item")
    assert loads.again() == {"view"}


@on("postgres")
def test_a_materialized_view_goes_with_its_refresh(store, rules, fleet):
    store.outside("CREATE MATERIALIZED VIEW total AS SELECT sum(price) FROM item")
    store.later("DROP MATERIALIZED VIEW total")
    loads = Loads(fleet.products, total=lambda: store.sql("SELECT * FROM total"))
    store.save(1, price=5)
    assert loads.again() == set()
    store.sql("REFRESH MATERIALIZED VIEW public.total")
    assert loads.again() == {"total"}


@on("sqlalchemy-postgres")
def test_postgresqls_policies_and_rules(store, rules, fleet):
    store.outside(
        "CREATE POLICY on_sale ON item USING (shelf_id IN (SELECT id FROM shelf WHERE sale > 0))",
        "CREATE TABLE wish (price int)",
        "CREATE RULE grant_it AS ON INSERT TO wish DO UPDATE item SET price = NEW.price",
    )
    store.later("DROP TABLE wish")
    loads = Loads(fleet.products, kettle=lambda: store.price(1), shelf=lambda: store.sale(2))
    store.sql("UPDATE shelf SET sale = 0 WHERE id = 1")
    assert loads.again() == {"kettle"}
    store.sql("INSERT INTO wish VALUES (5)")
    assert loads.again() == {"kettle"}


@on("django-postgres")
@pytest.mark.parametrize(
    "sql",
    [
        "EXECUTE kettle",
        "INSERT INTO item (sku) VALUES ('kettle') ON CONFLICT (sku) DO UPDATE SET tenant = 'north' "
        "RETURNING price",
    ],
)
def test_rows_that_no_select_gives(store, rules, fleet, sql):
    store.sql("PREPARE kettle AS SELECT price FROM item WHERE id = 1")
    price = fleet.products.cached(lambda: store.sql(sql))
    assert price() == price() == [(10,)]
    store.save(1, price=5)
    assert price() == [(5,)]


def from_the_cache(fleet, value):
    fleet.slugs.set("copy", value)
    return elsewhere(fleet.there.namespace("slugs").get, "copy")


@on("sqlite")
@pytest.mark.parametrize("source", ["database", "cache", "nowhere", "pickle"])
def test_unsaved_changes_stay_out(store, rules, fleet, source):
    price = fleet.products.cached(key=lambda item: item.id)(lambda item: item.price)
    draft = store.Item(id=1) if source == "nowhere" else store.instance(1)
    draft = from_the_cache(fleet, draft) if source == "cache" else draft
    draft.price = 99
    draft = pickle.loads(pickle.dumps(draft)) if source == "pickle" else draft
    assert fleet.slugs.get_or_load(1, lambda _: draft).price == price(draft) == 99
    assert (fleet.slugs.get(1), fleet.stored(1)) == (None, None)
    assert price(store.instance(1)) == fleet.stored(1) == 10


@pytest.mark.parametrize("alias", ["default"], indirect=True)
def test_what_counts_as_a_change_of_a_django_instance(fleet, shop, tracker):
    tracker.track("django_shop")
    shop.Product.objects.update(specs={"sizes": [1]}, manual="kettle.pdf")
    products = shop.Product.objects.select_related("category")

    def is_stored(change, products=products):
        product = products.get(id=1)
        change(product)
        fleet.slugs.clear()
        for _ in range(2):
            fleet.slugs.get_or_load("price", lambda _: product.price)
        return fleet.slugs.get("price") is not None

    assert is_stored(lambda product: (product.manual.name, setattr(product, "note", "mine")))
    assert is_stored(lambda product: (setattr(product, "price", 5), product.refresh_from_db()))
    assert not is_stored(lambda product: product.specs["sizes"].append(2))
    assert not is_stored(lambda product: setattr(product.category, "id", 2))
    assert is_stored(lambda product: None, shop.Product.objects.defer("label"))
    assert not is_stored(lambda p: setattr(p, "label", None), shop.Product.objects.defer("label"))


@on("django-sqlite")
@pytest.mark.parametrize(
    "how", ["queryset", "prefetch", "prefetch cached", "to_attr", "annotation"]
)
def test_rows_fetched_before_an_insert_stay_out(store, rules, fleet, how):
    shelves, items = store.Shelf.objects.filter(id=1), store.Item.objects.filter(shelf=1)
    fetch, count = {
        "queryset": (lambda: (rows := items.all(), len(rows))[0], len),
        "prefetch": (shelves.prefetch_related("item_set").get, lambda s: s.item_set.count()),
        "to_attr": (
            shelves.prefetch_related(Prefetch("item_set", to_attr="all")).get,
            lambda shelf: len(shelf.all),
        ),
        "annotation": (shelves.annotate(size=Count("item")).get, lambda shelf: shelf.size),
    }[how.split()[0]]
    size = fleet.products.cached(key=lambda given: 1)(count)
    old = from_the_cache(fleet, fetch()) if "cached" in how else fetch()
    assert size(old) == fleet.stored(1) == 1
    store.save(7, sku="pot", shelf_id=1)
    assert (fleet.stored(1), size(old), fleet.stored(1)) == (None, 1, None)
    assert size(fetch()) == fleet.stored(1) == 2


@pytest.mark.parametrize("engine", ["sqlite"], indirect=True)
def test_a_relationship_loaded_before_an_insert_stays_out(fleet, engine):
    Product = alchemy_shop.Product
    reviews = fleet.products.cached(key=lambda product: 1)(lambda product: len(product.reviews))
    with Invalidator(fleet.here, engine) as rules:
        rules.track(alchemy_shop.Base)
        with Session(engine) as session:
            old = session.get(Product, 1, options=[selectinload(Product.reviews)])
        assert reviews(old) == fleet.remote.get(1) == 0
        with engine.begin() as connection:
            connection.execute(alchemy_shop.Review.__table__.insert().values(product_id=1))
        assert (reviews(old), fleet.products.get(1)) == (0, None)


@each_orm
def test_mistakes_are_named(store, rules):
    with pytest.raises(ConfigError, match=r"cannot track 'nothing'|expected a mapped class"):
        rules.track("nothing")
    with pytest.raises(ConfigError, match="describe takes the name that SQL uses"):
        rules.describe(store.Item)


@on("sqlalchemy-postgres")
def test_an_async_session_on_asyncpg(store, fleet):
    engine = create_async_engine(store.engine.url.set(drivername="postgresql+asyncpg"))

    @fleet.products.cached(ignore=["session"])
    async def price(session, id):
        return (await session.get(Item, id)).price

    async def main():
        async with AsyncSession(engine) as session:
            assert [await price(session, id) for id in (1, 2)] == [10, 10]
            connection = await session.connection()
            await connection.exec_driver_sql("UPDATE item SET price = $2 WHERE id = $1", (1, 5))
            await session.commit()
            assert (fleet.stored(1), fleet.stored(2), await price(session, 1)) == (None, 10, 5)
        await engine.dispose()

    with Invalidator(fleet.here, engine) as rules:
        rules.track(Item)
        asyncio.run(main())


@pytest.mark.parametrize("engine", ["sqlite"], indirect=True)
@pytest.mark.parametrize("by_query", [False, True])
def test_what_an_identity_map_answers_is_followed(fleet, engine, by_query):
    Product, Review = alchemy_shop.Product, alchemy_shop.Review
    with Invalidator(fleet.here, engine) as rules, Session(engine) as session:
        rules.track(alchemy_shop.Base.metadata)

        def summary(id):
            query = select(Product).filter_by(id=id)
            product = session.scalar(query) if by_query else session.get(Product, id)
            return product.price, len(product.reviews)

        for write in (
            update(Product).values(price=1),
            Review.__table__.insert().values(product_id=1),
        ):
            kept = session.get(Product, 1)
            assert kept.reviews == []
            assert fleet.products.get_or_load(1, summary) == fleet.stored(1)
            session.execute(write)
            session.commit()
            assert fleet.stored(1) is None


@pytest.mark.parametrize("alias", ["default"], indirect=True)
def test_djangos_inheritance_links_and_async_calls(fleet, shop, tracker):
    tracker.track(shop.Product)
    book = shop.Book.objects.create(isbn="978")
    loads = Loads(
        fleet.slugs,
        book=lambda: tuple(shop.Book.objects.values_list("isbn", "price").get(pk=book.pk)),
        labels=lambda: shop.Product(id=1).labels.count(),
    )
    shop.Product.objects.get(id=2).save()
    assert loads.again() == set()
    shop.Product.objects.filter(id=book.pk).update(price=1)
    assert loads.again() == {"book"}
    shop.Product(id=1).labels.add(1)
    assert loads.again() == {"labels"}

    async def count(_):
        return await shop.Product.objects.acount()

    assert asyncio.run(fleet.products.aget_or_load("count", count)) == 3
    assert fleet.products.get("count") == 3
    book.delete()
    assert fleet.products.get("count") is None


@each_orm
@pytest.mark.parametrize("copied", [False, True])
def test_an_instance_from_before_its_rows_last_write_stays_out(store, fleet, copied):
    store.watch(fleet.here).track(store.Item, fleet.products, key="id")
    label = fleet.products.cached(key=lambda item: item.id)(lambda item: item.price)
    kettle, teapot = items = [store.instance(1), store.instance(2)]
    if copied:
        kettle, teapot = from_the_cache(fleet, items)
    store.update({"id": 1}, price=9)
    assert (label(kettle), fleet.stored(1)) == (10, None)
    assert label(teapot) == fleet.stored(2) == 10
    assert label(store.instance(1)) == fleet.stored(1) == 9


@each_orm
def test_a_load_follows_the_instance_that_it_was_given(store, rules, fleet):
    @fleet.products.cached(key=lambda item: item.id)
    def offer(item):
        return item.price - store.sale(1)

    assert offer(store.instance(1)) == 9
    assert fleet.products.get(1) == 9
    store.save(1, price=5)
    assert offer(store.instance(1)) == 4


@on("sqlite")
@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda item: item, lambda item: item),
        (lambda item: [item] * 50, lambda items: items[0]),
        (lambda item: {"title": "Sale", "item": item}, lambda page: page["item"]),
        (lambda item: SimpleNamespace(items=[item]), lambda cart: cart.items[0]),
        (lambda item: SimpleLazyObject(lambda: item), lambda item: item),
    ],
    ids=["alone", "list", "dict", "attribute", "lazy"],
)
def test_a_load_with_no_query_follows_its_instances(store, rules, fleet, pack, unpack):
    price = fleet.products.cached(key=lambda given: unpack(given).id)(lambda g: unpack(g).price)
    old = store.instance(1)
    assert price(pack(old)) == 10
    store.save(2, price=7)
    assert fleet.stored(1) == 10
    store.save(1, price=5)
    assert fleet.stored(1) is None
    assert (price(pack(old)), fleet.stored(1)) == (10, None)
    assert price(pack(store.instance(1))) == fleet.stored(1) == 5


@on("sqlalchemy-sqlite")
def test_a_list_of_an_older_sessions_objects_stays_out(store, rules, fleet):
    total = fleet.products.cached(key=lambda items: "all")(lambda i: sum(e.price for e in i))
    with Session(store.engine, expire_on_commit=False) as session:
        items = elsewhere(lambda: (session.scalars(select(Item)).all(), session.commit())[0])
        elsewhere(lambda: store.save(1, price=5))
        assert (elsewhere(total, items), fleet.stored("all")) == (20, None)


@on("django-sqlite")
def test_a_rules_key_reaches_a_function_with_optional_parameters_on_another_node(store, fleet):
    store.watch(fleet.here).track(store.Item, fleet.products, key="id")
    loaded = []

    @fleet.remote.cached(ignore=["log"])
    def price(id, currency="EUR", log=loaded.append):
        log(id)
        return store.price(id)

    for expected in (10, 5):
        assert [price(1), price(1, "USD"), price(2)] == [expected, expected, 10]
        store.save(1, price=5)
        assert fleet.there.catch_up()
    assert loaded == [1, 1, 2, 1, 1]


@on("sqlalchemy-sqlite")
def test_a_rules_key_reaches_a_function_that_has_gained_a_parameter(store, fleet):
    store.watch(fleet.here).track(store.Item, fleet.products, key="id")
    price = fleet.remote.cached(lambda id, currency: store.price(id))
    assert price(1, "EUR") == 10
    store.save(1, price=5)
    assert fleet.there.catch_up()
    assert price(1, "EUR") == 5


@on("django-postgres", "sqlalchemy-mysql", "django-sqlite")
def test_keys_that_the_database_takes_for_equal(store, fleet):
    if store.vendor == "sqlite":
        store.outside(
            "DROP TABLE item",
            "CREATE TABLE item (id INTEGER PRIMARY KEY, sku TEXT COLLATE NOCASE, tenant TEXT, "
            "price INTEGER, shelf_id INTEGER)",
        )
        store.restock()
    elif store.vendor == "postgres":
        store.outside("ALTER TABLE item ALTER sku TYPE CHAR(9)")
    spelling = {"sqlite": "KETTLE", "postgres": "kettle ", "mysql": "Këttle"}[store.vendor]
    rules = store.watch(fleet.here)
    rules.track(store.Item, fleet.products, key="id")
    rules.track(store.Item, fleet.slugs, key="sku")

    def read():
        by_id = fleet.products.get_or_load("01", lambda id: store.prices(id=int(id)))
        return by_id + fleet.slugs.get_or_load(spelling, lambda sku: store.prices(sku=sku))

    assert read() == [10, 10]
    store.update({"id": 2}, price=5)
    assert fleet.products.get("01") == fleet.slugs.get(spelling) == [10]
    store.update({"id": 1}, price=5)
    assert read() == [5, 5]


@each_orm
def test_a_tag_that_spells_a_number_otherwise(store, fleet):
    store.watch(fleet.here).track(store.Item, tags=lambda id: f"item:{id}")
    price = fleet.products.cached(tags=lambda id: f"item:{id}")(lambda id: store.price(int(id)))
    assert price("01") == price("01") == 10
    store.save(1, price=5)
    assert price("01") == 5


@pytest.mark.parametrize("engine", ["postgres"], indirect=True)
def test_a_decimal_key_as_text(fleet, engine):
    rate = Table("rate", MetaData(), Column("value", Numeric(5, 2), primary_key=True))

    def run(statement):
        with engine.begin() as connection:
            return connection.execute(statement).rowcount

    count = fleet.products.cached(lambda text: run(rate.select().filter_by(value=Decimal(text))))
    rate.create(engine)
    with Invalidator(fleet.here, engine) as rules:
        rules.track(rate, fleet.products, key="value")
        assert [count(text) for text in ("9.90", "9.9", "5.5")] == [0, 0, 0]
        run(rate.insert().values(value=Decimal("9.9")))
        assert [count(text) for text in ("9.90", "9.9", "5.5")] == [1, 1, 0]
    rate.drop(engine)


@pytest.mark.parametrize("engine", ["postgres"], indirect=True)
def test_times_in_other_zones_and_uuids_as_text(fleet, engine):
    slot = Table(
        "slot", MetaData(), Column("id", Uuid, primary_key=True), Column("start", DateTime(True))
    )
    engine = create_engine(engine.url, connect_args={"options": "-c timezone=Asia/Tokyo"})
    id, start = uuid.UUID(int=0xABC), datetime(2027, 3, 1, 9, tzinfo=UTC)
    paris = start.astimezone(ZoneInfo("Europe/Paris"))
    with Invalidator(fleet.here, engine) as rules, engine.connect() as connection:
        rules.track(slot, fleet.products, key="id")
        rules.track(slot, fleet.slugs, key="start")

        def read():
            def count(condition):
                with engine.connect() as reader:
                    return len(reader.execute(slot.select().where(condition)).all())

            times = [
                fleet.slugs.get_or_load(t, lambda t: count(slot.c.start == t))
                for t in (start, paris)
            ]
            by_id = fleet.products.get_or_load(id.hex, lambda id: count(slot.c.id == uuid.UUID(id)))
            return [*times, by_id]

        slot.create(engine)
        assert read() == [0, 0, 0]
        connection.execute(slot.insert().values(id=id, start=start))
        connection.commit()
        assert read() == [1, 1, 1]
        slot.drop(engine)
    engine.dispose()
