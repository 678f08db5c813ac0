"""A call that chooses no tenant stores nothing that a tenant's call would get."""

import contextvars

import django_shop
import pytest
from django.db import connections, router
from sql_fleet import elsewhere
from sqlalchemy import MetaData, create_engine, event, text
from sqlalchemy.orm import Session
from sqlalchemy.pool import NullPool
from stores import Shelf, on

from tiered.contrib import django, sqlalchemy
from tiered.contrib.django._interceptor import database_of

TENANT = contextvars.ContextVar("tenant", default=None)
USUAL, ACME = 1, 7


def for_each(read, tenants=(None, "acme") * 3):
    return [contextvars.Context().run(lambda t=t: TENANT.set(t) and read()) for t in tenants]


def choice(store, schema):
    if store.vendor == "mysql":
        return f"USE {schema or store._other.url.database}"
    return f"SET search_path = {schema or 'public'}"


@pytest.fixture
def acme(store):
    store.outside(
        "CREATE SCHEMA acme", f"CREATE TABLE acme.shelf AS SELECT 1 AS id, {ACME} AS sale"
    )
    store.later("DROP TABLE acme.shelf", "DROP SCHEMA acme")


@on("postgres", "sqlalchemy-mysql")
@pytest.mark.parametrize("sql", ["SELECT sale FROM shelf WHERE id = 1", "SELECT first_sale()"])
def test_a_schema_that_the_loader_sets(store, fleet, acme, caplog, sql):
    kind = "READS SQL DATA" if store.vendor == "mysql" else "STABLE"
    for schema in ("acme.", ""):
        body = f"RETURN (SELECT sale FROM {schema}shelf WHERE id = 1)"
        store.outside(f"CREATE FUNCTION {schema}first_sale() RETURNS integer {kind} {body}")
        store.later(f"DROP FUNCTION {schema}first_sale")
    store.watch(fleet.here).track(store.everything)

    @fleet.products.cached
    def read():
        with store.transaction():
            if not TENANT.get():
                return store.sql(sql)[0][0]
            store.sql(choice(store, TENANT.get()))
            sale = store.sql(sql)[0][0]
            store.sql(choice(store, None))
            return sale

    assert for_each(read) == [USUAL, ACME] * 3
    assert caplog.text.count("give the namespace a vary_by") == 1


@on("django-postgres")
def test_a_loader_that_sets_what_its_connection_has_already(store, fleet, acme):
    store.watch(fleet.here).track(store.everything)
    read = fleet.products.cached(lambda: store.sql(choice(store, TENANT.get())) or store.sale(1))
    assert for_each(read, ["acme", "acme", "acme", None]) == [ACME] * 3 + [USUAL]


@on("sqlalchemy-postgres", "sqlalchemy-mysql")
@pytest.mark.parametrize("cached", ["function", "queries"])
def test_a_schema_that_a_pools_listener_sets(store, fleet, acme, cached, caplog):
    @event.listens_for(store.engine, "checkout")
    def choose(driver, record, proxy):
        driver.cursor().execute(choice(store, TENANT.get()))

    store.watch(fleet.here).cache_queries(store.everything)
    read = fleet.products.cached if cached == "function" else lambda function: function
    assert for_each(read(lambda: store.sale(1))) == [USUAL, ACME] * 3
    assert caplog.text.count("the table shelf is in both") == 1


@on("django-postgres")
def test_a_schema_that_is_set_on_the_drivers_cursor(store, fleet, acme):
    store.watch(fleet.here).track(store.everything)
    cached = fleet.products.cached(lambda: store.sale(1))

    def read():
        connections[store.alias].ensure_connection()
        connections[store.alias].connection.execute(choice(store, TENANT.get()))
        return cached()

    assert [TENANT.set(each) and read() for each in (None, None, "acme")] == [USUAL, USUAL, ACME]


@on("sqlalchemy-postgres")
def test_a_schema_map_that_the_loader_chooses(store, fleet, acme):
    store.watch(fleet.here).track(store.everything)

    @fleet.products.cached(ignore=["session"])
    def sale(session):
        if TENANT.get():
            session.connection(execution_options={"schema_translate_map": {None: TENANT.get()}})
        return session.get(store.Shelf, 1).sale

    def read():
        with Session(store.engine) as session:
            return sale(session)

    assert for_each(read) == [USUAL, ACME] * 3


@on("sqlalchemy-postgres")
@pytest.mark.parametrize("by", ["its schema", "a policy"])
def test_a_role_that_the_loader_takes(store, fleet, acme, by):
    store.outside("CREATE ROLE acme", "GRANT USAGE ON SCHEMA acme TO acme")
    store.outside("GRANT SELECT ON acme.shelf, item TO acme")
    store.outside("ALTER TABLE item ENABLE ROW LEVEL SECURITY")
    store.later("DROP OWNED BY acme", "DROP ROLE acme")
    store.watch(fleet.here).track(store.everything)

    @fleet.products.cached
    def count():
        if TENANT.get():
            store.sql("SET LOCAL ROLE acme")
        return store.sale(1) if by == "its schema" else len(store.prices())

    def read():
        with store.transaction():
            store.sql("SET LOCAL TIME ZONE 'Asia/Tokyo'")  # It chooses no tenant.
            return count()

    assert for_each(read) == ([USUAL, ACME] if by == "its schema" else [2, 0]) * 3


@pytest.mark.parametrize("alias", ["default"], indirect=True)
@pytest.mark.parametrize("by_router", [False, True])
def test_a_database_that_the_loader_picks(fleet, shop, monkeypatch, by_router, caplog):
    shop.Product.objects.using("postgres").update_or_create(id=1, defaults={"price": 20})
    monkeypatch.setattr(django_shop.Router, "alias", None)
    if not by_router:
        monkeypatch.setattr(router, "routers", [])

    @fleet.products.cached
    def read():
        django_shop.Router.alias = alias = TENANT.get() and "postgres"
        price = shop.Product.objects.using(None if by_router else alias).get(id=1).price
        django_shop.Router.alias = None
        return price

    with django.Invalidator(fleet.here, using=["default", "postgres"]) as invalidator:
        invalidator.track("django_shop")
        assert for_each(read, [None, None, "acme"]) == [10, 10, 20]
    assert "the database 'postgres' may have its tables too" in caplog.text


@pytest.mark.parametrize("alias", ["default"], indirect=True)
def test_an_alias_that_the_loader_holds_and_the_key_lacks(fleet, shop, monkeypatch):
    shop.Product.objects.using("postgres").update_or_create(id=1, defaults={"price": 20})
    monkeypatch.setattr(router, "routers", [])

    def read(using):
        return fleet.products.lookup(1, lambda id: shop.Product.objects.using(using).get(id=id))

    with django.Invalidator(fleet.here, using=["default", "postgres"]) as invalidator:
        invalidator.track("django_shop")
        results = [read(using) for using in ["default", "postgres"] * 2]
        assert [each.value.price for each in results] == [10, 20] * 2
        assert [each.source for each in results[2:]] == ["local"] * 2
        fleet.products.invalidate(1)
        assert read("postgres").source == "origin"


@on("sqlalchemy-postgres")
def test_a_session_that_the_loader_opens_for_a_value_that_is_cached(store, fleet, postgres):
    other = create_engine(store.engine.url.set(database=postgres.create_database()))
    with other.begin() as connection:
        connection.exec_driver_sql(f"CREATE TABLE shelf AS SELECT 1 AS id, {ACME} AS sale")
    invalidator = store.watch(fleet.here)
    invalidator.watch(other)
    sale = fleet.slugs.cached(ignore=["session"])(lambda session: session.get(store.Shelf, 1).sale)

    def load():
        with Session(other if TENANT.get() else store.engine) as session:
            return sale(session)

    assert for_each(load) == for_each(fleet.products.cached(load)) == [USUAL, ACME] * 3
    other.dispose()


@on("sqlalchemy-postgres", "django-mysql")
@pytest.mark.parametrize("how", ["vary_by", "promised", "chosen", "elsewhere"])
def test_what_is_still_cached(store, fleet, acme, how):
    store.watch(fleet.here, strict_tenants=how != "promised").track(store.everything)
    table = "item" if how == "elsewhere" else "shelf"
    namespace = fleet.here.namespace("sales", vary_by=TENANT.get if how == "vary_by" else None)
    with store.transaction():
        store.sql(choice(store, "acme") if how == "chosen" else "SELECT 1")
        results = [namespace.lookup(f"SELECT id FROM {table}", store.sql) for _ in range(3)]
    assert results[-1].source == "local"


@pytest.mark.parametrize("alias", ["postgres"], indirect=True)
def test_two_aliases_of_one_database_are_no_choice(fleet, shop, monkeypatch):
    monkeypatch.setattr(router, "routers", [])
    monkeypatch.setattr(database_of("snapshot"), "address", "by another route")
    with django.Invalidator(fleet.here, using=["postgres", "snapshot"]) as invalidator:
        invalidator.track("django_shop")
        fleet.products.get_or_load(1, lambda _: shop.Product.objects.using("postgres").count())
    assert fleet.stored(1) == 2


@pytest.mark.parametrize("alias", ["default"], indirect=True)
@pytest.mark.parametrize("has_a_router", [False, True])
def test_an_empty_copy_that_migrate_has_made(fleet, shop, monkeypatch, has_a_router):
    shop.Stock.objects.using("postgres").all().delete()
    monkeypatch.setattr(django_shop.Router, "alias", None)
    monkeypatch.setattr(router, "routers", router.routers * has_a_router)
    with django.Invalidator(fleet.here, using=["default", "postgres"]) as invalidator:
        invalidator.track("django_shop")
        results = [fleet.products.lookup(1, lambda _: shop.Stock.objects.count()) for _ in range(3)]
    assert results[-1].source == ("origin" if has_a_router else "local")


@on("sqlalchemy-mysql")
def test_another_database_of_the_same_mysql_that_lacks_the_table(store, fleet, mysql):
    other = create_engine(mysql.url(mysql.create_database()))
    invalidator = store.watch(fleet.here)
    invalidator.watch(other)
    invalidator.track(store.everything)
    unseen = [store]  # So that the call chooses no engine.
    assert fleet.products.get_or_load(1, lambda id: unseen[0].price(id)) == 10
    assert fleet.stored(1) == 10


def is_cached(fleet, loader):
    return [fleet.products.lookup(1, loader) for _ in range(3)][-1].source == "local"


@on("sqlalchemy-postgres")
def test_an_extensions_table_is_no_tenants(store, fleet, acme):
    store.outside("ALTER EXTENSION plpgsql ADD TABLE acme.shelf")
    store.later("ALTER EXTENSION plpgsql DROP TABLE acme.shelf")
    store.watch(fleet.here).track(store.everything)
    assert is_cached(fleet, store.sale)


@on("sqlalchemy-postgres")
@pytest.mark.parametrize("has_roles", [False, True])
def test_a_schema_that_is_closed_to_the_login(store, fleet, acme, has_roles):
    store.outside("CREATE ROLE shop LOGIN NOINHERIT PASSWORD 'shop'", "GRANT ALL ON shelf TO shop")
    store.outside("CREATE ROLE acme" + " ROLE shop" * has_roles)
    store.later("DROP OWNED BY shop", "DROP ROLE shop, acme")
    url = store.engine.url.set(username="shop", password="shop")
    engine = create_engine(url, poolclass=NullPool)

    def load(_):
        with engine.connect() as connection:
            return connection.scalar(text("SELECT min(sale) FROM shelf"))

    with sqlalchemy.Invalidator(fleet.here, engine) as invalidator:
        invalidator.track(store.everything)
        assert is_cached(fleet, load) != has_roles


@on("django-mysql")
@pytest.mark.parametrize("name", ["test_{}", "test_{}_2", "test_{}_gw0", "{}_2"])
def test_djangos_test_database_on_the_same_mysql(store, fleet, name):
    other = name.format(store.url.database)
    store.outside(f"CREATE DATABASE {other}", f"CREATE TABLE {other}.shelf LIKE shelf")
    store.later(f"DROP DATABASE {other}")
    store.watch(fleet.here).track(store.everything)
    assert is_cached(fleet, store.sale) == name.startswith("test_")


@on("sqlalchemy-mysql")
def test_watched_databases_of_one_mysql(store, fleet, acme):
    engines = {None: store.engine, "acme": create_engine(store.engine.url.set(database="acme"))}
    invalidator = store.watch(fleet.here)
    invalidator.watch(engines["acme"])
    invalidator.track(store.everything)

    def given():
        with Session(engines[TENANT.get()]) as session:
            return fleet.products.lookup(1, lambda id: session.get(Shelf, id).sale)

    @fleet.slugs.cached
    def picked():
        with Session(engines[TENANT.get()]) as session:
            return session.get(store.Shelf, 1).sale

    results = for_each(given)
    assert [each.value for each in results] == for_each(picked) == [USUAL, ACME] * 3
    assert [each.source for each in results[-2:]] == ["local"] * 2
    engines["acme"].dispose()


@on("sqlalchemy-postgres")
@pytest.mark.parametrize("name", ["after_begin", "begin"])
def test_the_promise_covers_a_listener(store, fleet, name):
    store.watch(fleet.here, strict_tenants=False).track(store.everything)
    session = Session(store.engine)
    event.listen(store.engine if name == "begin" else session, name, lambda *_: None)

    def load(id):
        with session:
            return session.get(Shelf, id).sale

    assert is_cached(fleet, load)


@on("sqlalchemy-postgres")
def test_sqlalchemys_own_listener_chooses_no_tenant(store, fleet):
    store.engine.update_execution_options(isolation_level="READ COMMITTED")
    store.watch(fleet.here).track(store.everything)
    assert is_cached(fleet, store.sale)


@on("sqlalchemy-postgres", "sqlalchemy-mysql")
def test_a_model_that_names_its_schema(store, fleet, acme):
    shelf = Shelf.__table__.to_metadata(MetaData(), schema="acme")
    store.watch(fleet.here).track(shelf)

    def load(_):
        with store.session() as session:
            return session.execute(shelf.select()).one().sale

    assert is_cached(fleet, load)


@on("sqlalchemy-postgres")
def test_a_setting_that_the_pool_hands_on_stops_only_one_load(store, fleet):
    store.watch(fleet.here).track(store.everything)
    store.sql("SET TIME ZONE 'Asia/Tokyo'")
    assert not is_cached(fleet, store.sale)
    store.engine.dispose()
    assert is_cached(fleet, store.sale)


@on("sqlalchemy-postgres")
def test_a_loader_that_tunes_the_planner(store, fleet):
    store.watch(fleet.here).track(store.everything)
    tuning = "SET LOCAL work_mem = '9MB'; SET LOCAL join_collapse_limit = 1"
    assert is_cached(fleet, lambda id: store.sql(tuning) or store.sale(id))


@on("sqlalchemy-postgres")
def test_an_applications_setting_that_is_named_like_a_harmless_one(store, fleet):
    store.watch(fleet.here).track(store.everything)
    read = fleet.products.cached(lambda: store.sql("SELECT current_setting('app.max_cost')")[0][0])
    for limit in "1122":
        with store.transaction():
            store.sql(f"SET LOCAL app.tenant = 'acme'; SET LOCAL app.max_cost = {limit}")
            assert read() == limit


@on("django-mysql")
def test_a_loader_that_opens_its_threads_first_connection(store, fleet, caplog):
    store.watch(fleet.here).track(store.everything)
    elsewhere(lambda: (fleet.products.get_or_load(1, store.sale), connections.close_all()))
    assert "is not cached" not in caplog.text
