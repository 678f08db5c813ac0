"""Many writers and readers at once, large transactions, and forks."""

import asyncio
import contextlib
import gc
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from alchemy_shop import Base, Product, async_twin
from sqlalchemy import select, text, update
from sqlalchemy.exc import OperationalError
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session
from support import eventually

from tiered.contrib._sql import relay
from tiered.contrib._sql.outbox import Outbox
from tiered.contrib.sqlalchemy import Invalidator

SLUGS = ["kettle", "teapot", "mug"]


def prices(session, slug):
    query = select(Product).filter_by(slug=slug).order_by(Product.id)
    return [product.price for product in session.scalars(query)]


@pytest.mark.parametrize("engine", ["sqlite", "postgres", "snapshot"], indirect=True)
def test_the_cache_agrees_with_the_database_after_each_burst(fleet, engine):
    def work(seed):
        chance = random.Random(seed)
        slugs = chance.choice([fleet.here, fleet.there]).namespace("slugs")
        with Session(engine, expire_on_commit=False) as session:
            for _ in range(4):
                with contextlib.suppress(OperationalError):  # It could not be serialised.
                    product = session.get(Product, chance.choice([1, 2]))
                    if chance.random() < 0.4:
                        product.slug, product.price = chance.choice(SLUGS), chance.randrange(10**6)
                    slugs.get_or_load(chance.choice(SLUGS), lambda slug: prices(session, slug))
                    chance.choice([session.commit, session.commit, session.rollback])()
                    continue
                session.rollback()

    with Invalidator(fleet.here, engine) as one, Invalidator(fleet.there, engine):
        one.track(Product, fleet.slugs, key="slug")
        with ThreadPoolExecutor(4) as threads:
            for burst in range(8):
                list(threads.map(work, range(burst * 4, burst * 4 + 4)))
                fleet.sent()
                with Session(engine) as session:
                    for cache in (fleet.here, fleet.there):
                        cached = cache.namespace("slugs").get_many(SLUGS)
                        assert cached == {slug: prices(session, slug) for slug in cached}


@pytest.mark.parametrize("engine", ["postgres"], indirect=True)
def test_a_large_flush_reads_its_rows_in_batches(invalidator, fleet, engine, monkeypatch):
    invalidator.track(Product, fleet.slugs, key="slug")
    statements, execute = [], psycopg.Cursor.execute
    monkeypatch.setattr(
        psycopg.Cursor, "execute", lambda *given: statements.append(given[1]) or execute(*given)
    )
    with Session(engine) as session:
        products = [Product(slug=f"old{n}") for n in range(1000)]
        session.add_all(products)
        session.flush()
        for n, product in enumerate(products):
            product.slug = f"new{n}"
        session.commit()
    assert len(fleet.sent()) == 3000
    assert sum("FROM product" in sql for sql in statements) == 3 * 4


@pytest.mark.filterwarnings("ignore:The garbage collector")
@pytest.mark.parametrize("engine", ["sqlite", "postgres"], indirect=True)
def test_a_dropped_async_session_holds_nothing_back(invalidator, fleet, engine):
    twin = async_twin(engine)
    invalidator.watch(twin)

    async def main():
        session = AsyncSession(twin)
        await session.execute(update(Product).values(price=1))
        driver = (await (await session.connection()).get_raw_connection()).driver_connection
        assert not await fleet.products.ainvalidate(7)
        del session
        gc.collect()
        assert await fleet.products.ainvalidate(8)
        # SQLAlchemy has stopped aiosqlite's thread, which a second close could wait for in vain.
        if engine.dialect.name != "sqlite":
            await driver.close()

    asyncio.run(main())
    assert fleet.sent() == {"products:7", "products:8"}


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("engine", ["sqlite", "postgres"], indirect=True)
def test_a_child_that_is_forked_during_a_round_runs_a_relay(fleet, engine, monkeypatch):
    """The parent's relay holds SQLite's lock on the file, and a lock such as drivers have."""

    def stamps():
        with engine.connect() as connection:
            return connection.scalars(text("SELECT epoch FROM tiered_outbox")).all()

    def stamp_slowly(outbox, *arguments):
        with drivers_lock, contextlib.closing(outbox.db.cursor()) as cursor:
            if not in_a_round.is_set():
                cursor.execute("SELECT 1 FROM product")
                in_a_round.set()
                forking.wait(30)
        stamp(outbox, *arguments)

    stamp, drivers_lock = Outbox.stamp, threading.Lock()
    in_a_round, forking = threading.Event(), threading.Event()
    monkeypatch.setattr(Outbox, "stamp", stamp_slowly)
    with Invalidator(fleet.here, engine, outbox=Base.metadata, relay_every="20ms") as invalidator:
        invalidator.track(Product, fleet.products, key="id")
        in_a_round.set()
        with engine.begin() as connection:
            connection.execute(update(Product).values(price=1))
        eventually(lambda: all(stamps()))
        in_a_round.clear()
        assert in_a_round.wait(30)
        os.register_at_fork(before=forking.set)
        wait, release = os.pipe()
        if (child := os.fork()) == 0:
            try:
                gc.disable()  # A full collection would copy all of the test run's memory.
                os.close(release)
                fleet.here.catch_up()
                os.read(wait, 1)
            finally:
                os._exit(0)
    try:
        with engine.begin() as connection:
            connection.execute(text("UPDATE tiered_outbox SET epoch = 'lost'"))
        eventually(lambda: stamps() != ["lost"])
    finally:
        os.close(release)
        os.close(wait)
        os.waitpid(child, 0)


@pytest.mark.parametrize("engine", ["sqlite"], indirect=True)
def test_a_fork_waits_for_no_overdue_round_and_no_closed_relay(fleet, engine, monkeypatch):
    stuck, released = threading.Event(), threading.Event()
    monkeypatch.setattr(relay, "_FORK_WAIT", 0)
    monkeypatch.setattr(relay.Relay, "_round", lambda *_: stuck.set() or released.wait(60))
    with Invalidator(fleet.here, engine, outbox=Base.metadata, relay_every="20ms") as invalidator:
        (own,) = invalidator._outboxes()
        fleet.here.catch_up()
        assert stuck.wait(30)
        monkeypatch.setattr(relay, "_FORK_WAIT", 20)
        began = time.monotonic()
        relay._before_fork()
        relay._after_fork()
        released.set()
        assert time.monotonic() - began < 20
    assert own not in relay._RELAYS  # A child would inherit its lock, held for good.
