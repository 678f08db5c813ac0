"""When SQLAlchemy's invalidations are sent."""

import asyncio
import gc

import probe
import pytest
from alchemy_shop import Product, async_twin, connect, price_in, stock
from sql_fleet import Fleet, elsewhere
from sqlalchemy import event, insert, text, update
from sqlalchemy.exc import IntegrityError, OperationalError
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session
from support import eventually

from tiered.contrib.sqlalchemy import Invalidator

only_sqlite = pytest.mark.parametrize("engine", ["sqlite"], indirect=True)


def reprice(session, id, price=11):
    session.execute(update(Product).where(Product.id == id).values(price=price))


def test_rollbacks_and_savepoints(invalidator, fleet, engine):
    with Session(engine) as session:
        reprice(session, 1)
        session.rollback()
        assert fleet.sent() == set()
        session.add(Product(id=3))
        with session.begin_nested():
            reprice(session, 1)
        assert fleet.sent() == set()
        with pytest.raises(IntegrityError), session.begin_nested():
            reprice(session, 1)
            reprice(session, 2)
            session.execute(insert(Product).values(id=1))
        session.commit()
    assert fleet.sent() == {"products:1", "products:3"}


@only_sqlite
def test_sqlite_commits_when_a_savepoint_with_nothing_around_it_ends(invalidator, fleet, engine):
    with Session(engine) as session:
        with session.begin_nested():
            reprice(session, 1)
        session.rollback()
        assert price_in(session, 1) == 11
    assert fleet.sent() == {"products:1"}


def test_a_session_inside_anothers_transaction_waits_for_that_commit(invalidator, fleet, engine):
    with engine.begin() as connection:
        with Session(connection) as session:
            reprice(session, 1)
            session.commit()
        assert fleet.sent() == set()
    assert fleet.sent() == {"products:1"}


def test_autocommit_sends_after_each_statement(invalidator, fleet, engine):
    with Session(engine.execution_options(isolation_level="AUTOCOMMIT")) as session:
        session.add(Product())
        session.flush()
        assert fleet.sent() == {"products:3"}
        session.execute(text("UPDATE product SET price = 1"))
        assert fleet.sent() == {"products:1", "products:2", "products:3"}
        assert fleet.products.invalidate(1)
        invalidator.announce(session, Product, {"id": 2})
        assert fleet.sent() == {"products:1", "products:2"}


def test_calls_on_the_cache_wait_for_the_commit(invalidator, fleet, engine):
    with Session(engine) as session:
        fleet.products.invalidate(7)
        session.begin()
        fleet.products.invalidate(1)
        assert fleet.sent() == {"products:7", "products:1"}
        session.execute(text("UPDATE product SET price = 1"))
        assert not fleet.products.set(2, 1)
        assert fleet.sent() == set()
        session.commit()
        assert fleet.sent() == {"products:1", "products:2"}
        assert fleet.stored(2) == 1


def test_a_set_of_an_unflushed_value_is_dropped_with_it(invalidator, fleet, engine):
    with Session(engine) as session:
        session.add(Product(id=3))
        fleet.products.set(3, 10)
        assert (fleet.products.get(3), fleet.stored(3)) == (10, None)
    assert (fleet.products.get(3), fleet.sent()) == (None, set())


@pytest.mark.parametrize("flushed", [False, True])
def test_a_dropped_session_holds_nothing_back(invalidator, fleet, engine, flushed):
    session = Session(engine)
    session.add(Product(id=3))
    if flushed:
        session.flush()
    assert not fleet.products.invalidate(7)
    del session
    gc.collect()
    assert fleet.sent() == {"products:7"}
    assert fleet.products.invalidate(8)


@only_sqlite
def test_sessions_and_databases_commit_apart(invalidator, fleet, engine, urls):
    other = connect(urls["postgres"])
    stock(other)
    invalidator.watch(other)
    with Session(engine) as first, Session(other) as second, Session(other) as third:
        reprice(first, 1)
        reprice(second, 2)
        third.add(Product(id=9))
        third.commit()
        assert fleet.sent() == {"products:9"}
        second.rollback()
        first.commit()
        assert fleet.sent() == {"products:1"}
    other.dispose()


@only_sqlite
def test_the_applications_own_after_commit_sees_the_new_value(invalidator, fleet, engine):
    fleet.products.set(1, 10)
    seen = []
    with Session(engine) as session:
        event.listen(session, "after_commit", lambda _: seen.append(fleet.stored(1)), insert=True)
        reprice(session, 1)
        session.commit()
    assert seen == [None]


def test_a_commit_that_lands_after_its_caller_gave_up(fleet, engine, monkeypatch):
    monkeypatch.setattr("tiered.contrib._sql.transaction.IN_DOUBT_REPEATS", (3600,))
    late = []

    def lose_the_reply(connection):
        late.append(connection.dbapi_connection)
        raise engine.dialect.dbapi.OperationalError("no reply")

    monkeypatch.setattr(engine.dialect, "do_commit", lose_the_reply)
    with Invalidator(fleet.here, engine) as invalidator, Session(engine) as session:
        invalidator.track(Product, fleet.products, key="id")
        connection = session.connection()
        with pytest.raises(OperationalError), connection.get_transaction():
            reprice(connection, 1)
            monkeypatch.setattr(engine.dialect, "do_rollback", lambda _: None)
        assert fleet.sent() == {"products:1"}
        assert fleet.remote.get_or_load(1, lambda _: 10) == 10
        late[0].commit()
        probe.hasten_second_deletes(fleet.here)
        eventually(lambda: fleet.stored(1) is None)


@only_sqlite
def test_rows_written_before_a_batch_failed_are_covered(invalidator, fleet, engine):
    with engine.begin() as connection, pytest.raises(IntegrityError):
        connection.execute(insert(Product.__table__), [{"id": 3}, {"id": 1}])
    assert fleet.sent() == {"products:*"}


@only_sqlite
def test_a_closed_cache_or_invalidator_fails_no_commit(invalidator, fleet, engine, caplog):
    with Session(engine) as session:
        reprice(session, 1)
        fleet.here.close()
        session.commit()
        reprice(session, 2)
        session.commit()
        assert price_in(session, 2) == 11
    assert "invalidations were not sent: the cache is closed" in caplog.text


def test_an_async_commit_lets_the_loop_run_while_redis_is_slow(node, server, proxy, engine):
    fleet = Fleet(node, server.url, proxy.url)
    twin = async_twin(engine)

    async def main():
        async with AsyncSession(twin) as session:
            (await session.get(Product, 1)).price = 11
            await invalidator.aannounce(session, Product, {"id": 2})
            with proxy.hold_request(b"products:1") as hold:
                commit = asyncio.create_task(session.commit())
                await asyncio.to_thread(hold.wait)
                assert not commit.done()
                hold.release()
            await commit
            assert fleet.here.health().pending == 0
        await twin.dispose()

    with Invalidator(fleet.here, twin) as invalidator:
        invalidator.track(Product, fleet.products, key="id")
        asyncio.run(main())
    assert fleet.sent() == {"products:1", "products:2"}


def test_a_task_cancelled_between_commit_and_redis_loses_nothing(node, server, proxy, engine):
    fleet = Fleet(node, server.url, proxy.url)
    twin = async_twin(engine)

    async def write():
        async with AsyncSession(twin) as session:
            await session.run_sync(reprice, 1)
            await session.commit()

    async def main():
        hold = proxy.hold_request(b"products:1")
        task = asyncio.create_task(write())
        await asyncio.to_thread(hold.wait)
        task.cancel()
        await asyncio.wait([task])
        hold.drop()
        await twin.dispose()

    with Invalidator(fleet.here, twin) as invalidator:
        invalidator.track(Product, fleet.products, key="id")
        asyncio.run(main())
    assert fleet.sent() == {"products:1"}
    with Session(engine) as session:
        assert elsewhere(price_in, session, 1) == 11


@pytest.mark.parametrize("engine", ["postgres", "mysql"], indirect=True)
@pytest.mark.parametrize("ending", ["commit", "rollback"])
def test_a_two_phase_session_sends_its_own_rows_at_the_commit(invalidator, fleet, engine, ending):
    with Session(engine, twophase=True) as session:
        reprice(session, 1)
        session.prepare()
        assert fleet.sent() == set()
        getattr(session, ending)()
    assert fleet.sent() == ({"products:1"} if ending == "commit" else set())
