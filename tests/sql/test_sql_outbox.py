"""The transactional outbox, through both integrations."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import alchemy_shop
import probe
import pytest
from django.db import DatabaseError, connections, transaction
from django.test.utils import setup_test_environment, teardown_test_environment
from sql_fleet import Fleet, in_background
from sqlalchemy import create_engine, text, update
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session
from support import eventually

from tiered.contrib import django, sqlalchemy
from tiered.contrib._sql import outbox, relay

NEVER = "1h"


class Alchemy:
    name = "sqlalchemy"

    def __init__(self, engine):
        self.engine = engine
        self.database = engine.url.render_as_string(hide_password=False)

    def invalidator(self, cache, relay_every):
        options = {"outbox": alchemy_shop.Base.metadata, "relay_every": relay_every}
        invalidator = sqlalchemy.Invalidator(cache, self.engine, **options)
        invalidator.track(alchemy_shop.Product, cache.namespace("products"), key="id")
        return invalidator

    def reprice(self, id=1, then=lambda: None):
        with Session(self.engine) as session, session.begin():
            session.execute(update(alchemy_shop.Product).filter_by(id=id).values(price=11))
            then()

    def sql(self, sql):
        with self.engine.begin() as connection:
            result = connection.execute(text(sql))
            return result.scalars().all() if result.returns_rows else None

    def price(self):
        return self.sql("SELECT price FROM product WHERE id = 1")[0]


class Django:
    name = "django"

    def __init__(self, alias, settings):
        from django_shop.models import Product

        self.alias, self.model = alias, Product
        self.database = json.dumps(settings)

    def invalidator(self, cache, relay_every):
        invalidator = django.Invalidator(cache, outbox=self.alias, relay_every=relay_every)
        invalidator.track(self.model, cache.namespace("products"), key="id")
        return invalidator

    def reprice(self, id=1, then=lambda: None):
        with transaction.atomic(self.alias):
            self.model.objects.filter(id=id).update(price=11)
            then()

    def sql(self, sql):
        with connections[self.alias].cursor() as cursor:
            cursor.execute(sql)
            return [row[0] for row in cursor.fetchall()] if cursor.description else None

    def price(self):
        return self.model.objects.get(id=1).price


@pytest.fixture
def db(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def through_sqlalchemy(engine):
    return Alchemy(engine)


@pytest.fixture
def through_django(alias, databases):
    return Django(alias, databases[alias])


def on(*pairs):
    """Each pair is an ORM and a database."""

    def decorate(test):
        cases = [
            pytest.param(f"through_{orm}", engine, engine.replace("sqlite", "default"), id=pair)
            for pair in pairs
            for orm, engine in [pair.split("-")]
        ]
        test = pytest.mark.usefixtures("engine", "alias")(test)
        return pytest.mark.parametrize(("db", "engine", "alias"), cases, indirect=True)(test)

    return decorate


everywhere = on(
    "sqlalchemy-sqlite", "sqlalchemy-snapshot", "django-sqlite", "django-snapshot", "django-mysql"
)
on_postgres = on("sqlalchemy-snapshot", "django-snapshot")
crosswise = on("sqlalchemy-sqlite", "django-postgres")


def stamps(db):
    return db.sql("SELECT epoch FROM tiered_outbox")


@contextlib.contextmanager
def writer(db, url):
    """A real process, which gets SIGKILL at the end of the block."""
    command = [sys.executable, Path(__file__).with_name("outbox_writer.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*command, db.name, db.database, url], **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def leave_a_row(db, node, proxy, id=1):
    """As a writer does that dies before it reaches Redis."""
    proxy.refuse()
    with node(proxy.url, connect=False) as cache, db.invalidator(cache, NEVER):
        db.reprice(id)


@on("sqlalchemy-postgres", "django-sqlite")
def test_kill_9_between_the_commit_and_the_invalidation(db, node, server, proxy):
    fleet = Fleet(node, server.url)
    fleet.remote.set(1, 10)
    hold = proxy.hold_request(b"products:1")
    with writer(db, proxy.url):
        hold.wait(60)
    hold.drop()
    assert (db.price(), fleet.stored(1)) == (11, 10)
    with db.invalidator(fleet.here, "20ms"):
        eventually(lambda: fleet.stored(1) is None)


@crosswise
def test_kill_9_during_an_outage(db, node, server, proxy):
    fleet = Fleet(node, proxy.url)
    fleet.remote.set(1, 10)
    with db.invalidator(fleet.here, NEVER) as invalidator:
        proxy.refuse()
        with writer(db, proxy.url) as process:
            assert process.stdout.readline() == b"committed\n"
        assert (invalidator.relay(), stamps(db)) == (0, [""])
        proxy.heal()
        eventually(fleet.there.catch_up)
        assert eventually(invalidator.relay) == 1
        assert fleet.stored(1) is None


@crosswise
@pytest.mark.parametrize("writer_is_cut_off", [True, False])
def test_a_node_without_redis_reads_the_outbox(db, node, server, proxy, writer_is_cut_off):
    cache = node(proxy.url)
    prices = cache.namespace("products", outage_refresh_rate=0)
    with db.invalidator(cache, "20ms"):
        prices.set_many({1: 10, 2: 10})
        proxy.refuse()
        eventually(lambda: cache.health().state == "outage")
        with writer(db, proxy.url if writer_is_cut_off else server.url) as process:
            assert process.stdout.readline() == b"committed\n"
            eventually(lambda: prices.get_or_load(1, lambda _: 11) == 11)
        assert prices.get_or_load(2, lambda _: 11) == 10


@crosswise
def test_a_writer_that_exits_cleanly_marks_its_row(db, fleet, lasting_server):
    with writer(db, lasting_server.url) as process:
        assert process.communicate(timeout=60)[0] == b"committed\n"
    assert stamps(db) == [probe.epoch(fleet.here).hex()]


@everywhere
def test_a_writer_that_lives_sends_once_and_its_row_goes(db, fleet, monkeypatch):
    monkeypatch.setattr(relay, "_GRACE", 1000)
    with db.invalidator(fleet.here, "20ms"):
        with contextlib.suppress(ZeroDivisionError):
            db.reprice(2, then=lambda: 1 / 0)
        db.reprice(then=lambda: fleet.slugs.invalidate("kettle"))
        assert fleet.sent() == {"products:1", "slugs:kettle"}
        eventually(lambda: stamps(db) == [probe.epoch(fleet.here).hex()])
        probe.tune(monkeypatch, resend_seconds=0)
        eventually(lambda: stamps(db) == [])
    assert fleet.sent() == set()


@everywhere
def test_a_row_is_sent_again_when_redis_has_lost_it(db, node, server):
    fleet = Fleet(node, server.url)
    with node(server.url) as cache, db.invalidator(cache, NEVER) as sender:
        before = server.snapshot()
        db.reprice()
        assert sender.relay() == 0
    with db.invalidator(fleet.here, NEVER) as survivor:
        assert (survivor.relay(), fleet.sent()) == (0, {"products:1"})
        server.restart(before)
        assert eventually(survivor.relay) == 1
        eventually(fleet.there.catch_up)
        assert (survivor.relay(), fleet.sent()) == (0, {"products:1"})


@crosswise
def test_a_row_stays_until_redis_has_acknowledged_it(db, node, server, proxy, monkeypatch):
    probe.tune(monkeypatch, resend_seconds=-1)
    leave_a_row(db, node, proxy)
    proxy.heal()
    with db.invalidator(node(proxy.url), NEVER) as invalidator:
        hold = proxy.hold_reply(to=b"products:1")
        in_background(lambda: (hold.wait(), proxy.refuse(), hold.drop()))
        assert (invalidator.relay(), stamps(db)) == (0, [""])
        proxy.heal()
        eventually(invalidator.relay)
        assert stamps(db) == []


@on_postgres
def test_two_relays_share_the_rows(db, node, server, proxy, monkeypatch):
    monkeypatch.setattr(outbox, "ROWS_A_BATCH", 1)
    leave_a_row(db, node, proxy)
    proxy.heal()
    fleet = Fleet(node, server.url, proxy.url)
    with db.invalidator(fleet.here, NEVER) as first, db.invalidator(fleet.there, NEVER) as second:
        with proxy.hold_request(b"products:1") as hold:
            slow = in_background(lambda: (first.relay(), connections.close_all()))
            hold.wait()
            assert second.relay() == 0
            hold.release()
        slow.join()
        assert (second.relay(), fleet.sent()) == (0, {"products:1"})


@crosswise
def test_rows_of_other_caches_and_versions_are_left_alone(db, fleet, node, proxy, caplog):
    leave_a_row(db, node, proxy)
    with db.invalidator(fleet.here, NEVER) as invalidator:
        for change in ("version = 2", "version = 1, prefix = 'other'"):
            db.sql(f"UPDATE tiered_outbox SET {change}")
            assert (invalidator.relay(), stamps(db)) == (0, [""])
        db.sql("UPDATE tiered_outbox SET prefix = 'tiered', payload = substr(payload, 1, 3)")
        assert invalidator.relay() == 1
    assert fleet.sent() == {"products:*", "slugs:*", "tag:*"}
    assert "cannot be read" in caplog.text


@everywhere
def test_without_its_table_nothing_commits(db, fleet, caplog):
    db.sql("ALTER TABLE tiered_outbox RENAME TO away")
    try:
        with db.invalidator(fleet.here, "20ms"):
            with pytest.raises((DBAPIError, DatabaseError), match="tiered_outbox"):
                db.reprice()
            eventually(lambda: "has it the table tiered_outbox?" in caplog.text)
    finally:
        db.sql("ALTER TABLE away RENAME TO tiered_outbox")
    assert (db.price(), fleet.sent()) == (10, set())


@on("sqlalchemy-sqlite", "sqlalchemy-postgres")
def test_the_relay_of_an_async_engine_needs_no_loop(db, fleet, node, proxy):
    leave_a_row(db, node, proxy)
    # The writer's clock is a day ahead.
    db.sql("UPDATE tiered_outbox SET created = created + 86400")
    with Alchemy(alchemy_shop.async_twin(db.engine)).invalidator(fleet.here, "20ms"):
        assert eventually(fleet.sent) == {"products:1"}


@on("sqlalchemy-sqlite", "sqlalchemy-postgres")
def test_a_large_transaction_and_autocommit(db, fleet, node, proxy, monkeypatch):
    monkeypatch.setattr(relay, "TARGETS_A_ROW", 2)
    proxy.refuse()
    engine = db.engine.execution_options(isolation_level="AUTOCOMMIT")
    with node(proxy.url, connect=False) as cache, db.invalidator(cache, NEVER):
        rows = [{"id": id} for id in range(10, 311)]
        with engine.connect() as connection:
            connection.execute(alchemy_shop.Product.__table__.insert(), rows)
    with db.invalidator(fleet.here, NEVER) as invalidator:
        assert invalidator.relay() > 150
    assert fleet.sent() == {f"products:{id}" for id in range(10, 311)}


@on_postgres
def test_the_relay_outlives_its_connection(db, fleet, engine, postgres):
    with db.invalidator(fleet.here, "20ms"):
        db.reprice(2)
        eventually(lambda: all(stamps(db)))
        with postgres.connect(autocommit=True) as connection:
            others = "FROM pg_stat_activity WHERE datname = %s"
            name = db.sql("SELECT current_database()")
            connection.execute(f"SELECT pg_terminate_backend(pid, 5000) {others}", name)
        connections.close_all()
        connections["pooled"].close_pool()  # An earlier test may have filled it.
        engine.dispose()
        db.sql("UPDATE tiered_outbox SET epoch = 'lost'")
        eventually(lambda: stamps(db) != ["lost"])


def rests(invalidator, monkeypatch):
    """Whether the relay's thread passes its turn, twice, with no look at the database."""
    (kind,), turns = {type(each) for each in invalidator._databases()}, []
    is_open = kind.is_open_to_threads
    monkeypatch.setattr(kind, "is_open_to_threads", lambda it: turns.append("turn") or is_open(it))
    monkeypatch.setattr(relay.Relay, "_round", lambda *_: turns.append("round"))
    invalidator.cache.catch_up()
    eventually(lambda: turns.count("turn") > 2)
    return "round" not in turns


@on("django-sqlite")
def test_the_relay_keeps_out_of_a_django_test_run(db, fleet, monkeypatch):
    setup_test_environment()
    try:
        with db.invalidator(fleet.here, "1ms") as invalidator:
            assert rests(invalidator, monkeypatch)
    finally:
        teardown_test_environment()


def test_the_relay_keeps_out_of_an_in_memory_database(fleet, monkeypatch):
    with Alchemy(create_engine("sqlite://")).invalidator(fleet.here, "1ms") as invalidator:
        assert rests(invalidator, monkeypatch)
