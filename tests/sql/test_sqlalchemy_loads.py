"""Neither an uncommitted row nor one from an old snapshot or identity map is cached."""

import asyncio
from types import SimpleNamespace

import pytest
from alchemy_shop import Product, async_twin, price_in
from sql_fleet import Fleet, elsewhere
from sqlalchemy import select, text
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from tiered.contrib.sqlalchemy import Invalidator

only_snapshot = pytest.mark.parametrize("engine", ["snapshot"], indirect=True)
pytestmark = pytest.mark.usefixtures("invalidator")


def read(fleet, session, id=1):
    return fleet.products.get_or_load(id, lambda id: price_in(session, id))


def another_node_reprices(fleet, engine):
    def write():
        with engine.begin() as connection:
            connection.execute(text("UPDATE product SET price = 11 WHERE id = 1"))
        assert fleet.remote.invalidate(1)

    elsewhere(write)


def test_loads_are_stored_until_the_first_write(fleet, engine):
    with Session(engine) as session:
        assert read(fleet, session) == fleet.stored(1) == 10
        session.get(Product, 1).price = 11
        session.flush()
        assert (read(fleet, session), fleet.stored(1)) == (11, 10)
        assert (read(fleet, session, 2), fleet.stored(2)) == (10, None)
        session.commit()
        assert read(fleet, session) == fleet.stored(1) == 11


@pytest.mark.parametrize(
    "sql", ["UPDATE product SET price = 1", "WITH x AS (SELECT 1) UPDATE product SET price = 1"]
)
@pytest.mark.parametrize("engine", ["postgres"], indirect=True)
def test_a_raw_write_stays_out(fleet, engine, sql):
    with Session(engine) as session:
        session.connection().exec_driver_sql(sql)
        assert read(fleet, session) == 1
    assert fleet.stored(1) is None


def test_an_unflushed_change_stays_out(fleet, engine):
    with Session(engine) as session:
        kettle = session.get(Product, 1)
        kettle.price = 1
        assert read(fleet, session) == 1
    assert fleet.stored(1) is None


def test_a_write_that_the_loader_makes_and_undoes_stays_out(fleet, engine):
    def loader(id):
        with Session(engine) as session:
            session.execute(text("UPDATE product SET price = 1"))
            return price_in(session, id)

    assert fleet.products.get_or_load(1, loader) == 1
    assert fleet.stored(1) is None


def test_a_loader_that_commits_a_write_of_its_own_is_stored(fleet, engine):
    def loader(id):
        with Session(engine) as session, session.begin():
            session.execute(text("DELETE FROM review"))
            return price_in(session, id)

    assert fleet.products.get_or_load(1, loader) == fleet.remote.get(1) == 10


@only_snapshot
def test_an_old_snapshot_stays_out(fleet, engine):
    with Session(engine) as session:
        session.execute(text("SELECT 1"))
        another_node_reprices(fleet, engine)
        assert (read(fleet, session), fleet.stored(1)) == (10, None)
        assert read(fleet, session, 2) == fleet.stored(2) == 10
        session.rollback()
        assert read(fleet, session) == fleet.stored(1) == 11


@only_snapshot
def test_an_old_snapshot_stays_out_before_its_invalidation_is_heard(node, server, proxy, engine):
    fleet = Fleet(node, server.url, proxy.url, coherence_window=60)
    with Invalidator(fleet.here, engine), engine.connect() as connection:
        connection.execute(text("SELECT 1"))
        proxy.mute(only="subscribers")
        another_node_reprices(fleet, engine)
        query = select(Product.price).where(Product.id == 1)
        assert fleet.products.get_or_load(1, lambda _: connection.scalar(query)) == 10
    assert fleet.stored(1) is None


@only_snapshot
def test_an_old_snapshot_stays_out_of_a_tagged_list(fleet, engine):
    @fleet.slugs.cached(ignore=["session"], tags="catalogue")
    def prices(session):
        return list(session.scalars(select(Product.price).order_by(Product.id)))

    with Session(engine) as session:
        session.execute(text("SELECT 1"))
        another_node_reprices(fleet, engine)
        fleet.there.invalidate_tags("catalogue")
        assert prices(session) == [10, 10]
    with Session(engine) as session:
        assert prices(session) == [11, 10]


def test_an_identity_map_that_outlives_its_transaction_stays_out(fleet, engine):
    with Session(engine, expire_on_commit=False) as session:
        kettle = session.get(Product, 1)
        session.commit()
        another_node_reprices(fleet, engine)
        for _ in range(2):
            assert (read(fleet, session), fleet.stored(1)) == (10, None)
            session.commit()
        session.expire(kettle)
        assert read(fleet, session) == fleet.stored(1) == 11


def test_a_long_lived_session_that_holds_nothing_old_goes_on_storing(fleet, engine):
    with Session(engine) as session:
        kettle = session.get(Product, 1)
        session.commit()
        another_node_reprices(fleet, engine)
        assert fleet.here.catch_up()  # Or else it could overtake the load.
        assert read(fleet, session) == fleet.stored(1) == kettle.price == 11


@pytest.mark.parametrize("merge", [False, True])
def test_an_object_from_an_earlier_session_stays_out(fleet, engine, merge):
    with Session(engine) as session:
        kettle = session.get(Product, 1)
    another_node_reprices(fleet, engine)
    assert fleet.here.catch_up()
    with Session(engine) as session:
        kettle = session.merge(kettle, load=False) if merge else session.add(kettle) or kettle
        assert (read(fleet, session), fleet.stored(1)) == (10, None)


@pytest.mark.parametrize("way", ["query", "identity map", "argument"])
@only_snapshot
def test_a_session_opened_in_another_context(fleet, engine, way):
    """As with FastAPI's dependencies. `request` hides the session from all but its own events."""
    with Session(engine) as session:
        request = SimpleNamespace(session=session)
        kettle = elsewhere(session.get, Product, 1)
        another_node_reprices(fleet, engine)
        loader = {
            "query": lambda _: request.session.scalar(select(Product.price).filter_by(id=1)),
            "identity map": lambda id: price_in(request.session, id),
            "argument": lambda _: kettle.price,
        }[way]
        assert elsewhere(fleet.products.get_or_load, 1, loader) == 10
        assert fleet.stored(1) is None


def test_a_write_made_in_another_context_is_read_back(fleet, engine):
    fleet.products.set(1, 10)
    with Session(engine) as session:
        elsewhere(lambda: (setattr(session.get(Product, 1), "price", 11), session.flush()))
        assert elsewhere(read, fleet, session) == 11
        assert fleet.stored(1) == 10


def test_an_async_loader_that_uses_a_session_in_another_context(fleet, engine):
    request = SimpleNamespace(session=Session(engine))
    elsewhere(request.session.execute, text("UPDATE product SET price = 1"))

    async def loader(id):
        return await asyncio.to_thread(price_in, request.session, id)

    assert asyncio.run(fleet.products.aget_or_load(1, loader)) == 1
    request.session.close()
    assert fleet.stored(1) is None


def test_async_sessions_in_tasks_of_one_loop(fleet, engine, invalidator):
    twin = async_twin(engine)
    invalidator.watch(twin)

    @fleet.products.cached(ignore=["session"])
    async def price(session, id):
        return await session.run_sync(price_in, id)

    async def main():
        async with AsyncSession(twin) as writer, AsyncSession(twin) as reader:
            await asyncio.create_task(writer.execute(text("UPDATE product SET price = 1")))
            assert await asyncio.create_task(price(writer, 1)) == 1
            assert await asyncio.create_task(price(reader, 2)) == 10
        await twin.dispose()

    asyncio.run(main())
    assert (fleet.stored(1), fleet.stored(2)) == (None, 10)


def test_the_first_load_of_a_new_node_is_stored(node, fleet, engine, lasting_server):
    cache = node(lasting_server.url, connect=False)
    with Invalidator(cache, engine), Session(engine) as session:
        session.execute(text("SELECT 1"))
        cache.namespace("products").get_or_load(1, lambda id: price_in(session, id))
    assert fleet.stored(1) == 10
